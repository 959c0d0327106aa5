"""The activities on the server's task queue: those that need the ledger, or the store as a whole."""

from typing import TYPE_CHECKING

from temporalio import activity

from ranksnap.activities import visibility
from ranksnap.activities.durable import durable
from ranksnap.model.errors import NotFound
from ranksnap.model.events import NewEvent, NodeJoined, OperationRequested
from ranksnap.model.job import Job
from ranksnap.model.manifest import Manifest
from ranksnap.model.operation import Checkpoint
from ranksnap.model.steps import Admission, Limits
from ranksnap.settings import Settings
from ranksnap.storage import Store

if TYPE_CHECKING:  # agents import this module too, and SQLAlchemy would be a third of their start-up
    from ranksnap.ledger import Ledger


class Server:
    def __init__(self, settings: Settings, store: Store, ledger: "Ledger") -> None:
        self._limits = Limits.model_validate(settings, from_attributes=True)
        self._store = store
        self._ledger = ledger

    @durable
    async def admit(self, event: NewEvent) -> Admission:
        assert isinstance(event.body, OperationRequested)
        request = event.body.request
        position = await self._ledger.admit(event)
        job = await self._ledger.job(request.job)
        checkpoint = await self._choose(job, request.checkpoint) if request.kind == "restore" else None
        indexed = await visibility.attributes_usable(activity.client())
        return Admission(
            position=position, limits=self._limits, job=job, checkpoint=checkpoint, indexed=indexed
        )

    async def _choose(self, job: Job, asked: str | None) -> Checkpoint:
        if not (chosen := asked or job.checkpoint):
            raise NotFound(
                f"job {job.name} has no checkpoint. Take one with `ranksnap checkpoint {job.name}`."
            )
        checkpoint = await self._ledger.checkpoint(chosen)
        if checkpoint.job != job.name:
            raise NotFound(f"{chosen} is a checkpoint of job {checkpoint.job}, not of {job.name}.")
        return checkpoint

    @durable
    async def record(self, events: list[NewEvent]) -> None:
        await self._ledger.append(events)

    @durable
    async def record_report(self, event: NewEvent) -> None:
        if isinstance(event.body, NodeJoined):
            await self._ledger.join(event)
        else:
            await self._ledger.append([event])

    @durable
    async def record_removal(self, event: NewEvent) -> None:
        await self._ledger.remove_checkpoint(event)

    @durable
    async def commit(self, manifest: Manifest) -> str:
        return await self._store.commit(manifest)

    @durable
    async def read_manifest(self, checkpoint: Checkpoint) -> Manifest:
        return await self._store.manifest(checkpoint.id, checkpoint.digest)

    @durable
    async def drop(self, checkpoint: str) -> None:
        await self._store.drop(checkpoint)
        await self._store.collect()
