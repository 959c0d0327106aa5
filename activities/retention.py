"""The activities of retention, on the server's task queue."""

from ranksnap.activities.durable import durable
from ranksnap.ledger import Ledger
from ranksnap.model.errors import NotFound, Refused, StepError
from ranksnap.model.operation import Checkpoint
from ranksnap.model.retention import Expiry, Plan
from ranksnap.storage import Store


class Retention:
    def __init__(self, store: Store, ledger: Ledger) -> None:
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


async def checked_plan(ledger: Ledger, store: Store, job: str) -> Plan:
    """The policy's plan, changed so that the newest checkpoint that is whole in the store stays."""
    plan, checkpoints = await ledger.retention.plan(job)
    if not plan.due:
        return plan
    fates = list(plan.fates)
    for rank, fate in enumerate(fates):
        if fault := await _fault(store, checkpoints[fate.checkpoint]):
            fates[rank] = fate.model_copy(update={"fault": fault})
        else:
            fates[rank] = fate.model_copy(update={"kept": fate.kept or "last restorable"})
            return plan.model_copy(update={"fates": tuple(fates), "survivor": fate.checkpoint})
    # More likely than all being damaged is a server that looks at the wrong store.
    spared = (fate.model_copy(update={"kept": fate.kept or "none restorable"}) for fate in fates)
    return plan.model_copy(update={"fates": tuple(spared)})


async def _fault(store: Store, checkpoint: Checkpoint) -> str | None:
    try:
        await store.check(await store.manifest(checkpoint.id, checkpoint.digest))
    except (NotFound, Refused, StepError) as error:
        return str(error)
    return None
