"""The activities of retention, on the server's task queue."""

from collections.abc import Iterable
from typing import TYPE_CHECKING

from ranksnap.activities.durable import durable
from ranksnap.model.errors import NotFound, Refused, StepError
from ranksnap.model.operation import Checkpoint
from ranksnap.model.retention import Expiry, Plan, Reason
from ranksnap.storage import Store

if TYPE_CHECKING:
    from ranksnap.ledger import Ledger


class Retention:
    def __init__(self, store: Store, ledger: "Ledger") -> None:
        self._store = store
        self._ledger = ledger

    @durable
    async def plan_retention(self, job: str) -> Plan:
        return await checked_plan(self._ledger, self._store, job)

    @durable
    async def expire_checkpoints(self, expiry: Expiry) -> None:
        await self._ledger.retention.expire(expiry)
        for checkpoint in expiry.checkpoints:
            await self._store.drop(checkpoint)

    @durable
    async def free_chunks(self, _job: str) -> int:
        return await self._store.collect()


async def checked_plan(ledger: "Ledger", store: Store, job: str) -> Plan:
    """The policy's plan, changed so that the newest that is whole in the store stays.

    So does the newest that is whole and was rehearsed.
    """
    plan, checkpoints = await ledger.retention.plan(job)
    if not plan.due:
        return plan
    newest_first = [checkpoints[fate.checkpoint] for fate in plan.fates]
    inspection = Inspection(store)
    survivor = await inspection.first_whole(newest_first)
    proven = await inspection.first_whole(checkpoint for checkpoint in newest_first if checkpoint.rehearsed)

    def spared(id: str) -> Reason | None:
        if survivor is None:  # More likely than all being damaged is a server that looks at the wrong store.
            return "none restorable"
        return "last restorable" if id == survivor else "last rehearsed" if id == proven else None

    fates = tuple(
        fate.model_copy(
            update={
                "kept": fate.kept or spared(fate.checkpoint),
                "fault": inspection.faults.get(fate.checkpoint),
            }
        )
        for fate in plan.fates
    )
    return plan.model_copy(update={"fates": fates, "survivor": survivor, "rehearsed_survivor": proven})


class Inspection:
    """Looks for checkpoints in the store, at each no more than once."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self.faults: dict[str, str | None] = {}

    async def first_whole(self, checkpoints: Iterable[Checkpoint]) -> str | None:
        for checkpoint in checkpoints:
            if checkpoint.id not in self.faults:
                self.faults[checkpoint.id] = await _fault(self._store, checkpoint)
            if self.faults[checkpoint.id] is None:
                return checkpoint.id
        return None


async def _fault(store: Store, checkpoint: Checkpoint) -> str | None:
    try:
        await store.check(await store.manifest(checkpoint.id, checkpoint.digest))
    except (NotFound, Refused, StepError) as error:
        return str(error)
    return None
