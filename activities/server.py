"""The activities on the server's task queue: those that need the ledger, or the store as a whole."""

import asyncio
from typing import TYPE_CHECKING

from temporalio import activity

from ranksnap import release
from ranksnap.activities import schedules, visibility
from ranksnap.activities.durable import durable
from ranksnap.model import restart
from ranksnap.model.attempt import Admission, Limits
from ranksnap.model.errors import NotFound
from ranksnap.model.events import NewEvent, NodeJoined, OperationRequested
from ranksnap.model.job import Job
from ranksnap.model.manifest import Manifest
from ranksnap.model.names import is_operation_id
from ranksnap.model.operation import Checkpoint, Kind
from ranksnap.model.replica import Pattern
from ranksnap.model.retention import Expiry, Plan
from ranksnap.model.triggers import Arrival, Choice, Subject
from ranksnap.recovery.guard import Guard
from ranksnap.retention import checked_plan
from ranksnap.settings import Settings
from ranksnap.storage import Store

if TYPE_CHECKING:  # agents import this module too, and SQLAlchemy would be a third of their start-up
    from ranksnap.ledger import Ledger


class Server:
    def __init__(self, settings: Settings, store: Store, ledger: "Ledger") -> None:
        limits = Limits.model_validate(settings, from_attributes=True)
        self._limits = limits.replace(server=release.RUNNING)
        self._store = store
        self._ledger = ledger
        self._guard = Guard(settings, store, ledger)

    @durable
    async def admit(self, event: NewEvent) -> Admission:
        assert isinstance(event.body, OperationRequested)
        request = event.body.request
        position = await self._ledger.admit(event)
        job = await self._ledger.job(request.job)
        checkpoint = None
        if request.warm:
            await self._ledger.warm.demand_first(job, request.warm, position)
        if request.replica:
            restart.demand_name(job, request.replica.owner)
            source = await self._ledger.job(request.replica.source.job)
            checkpoint = await self._ledger.checkpoint_for(source, request.kind, request.checkpoint)
        elif request.kind in ("restore", "verify"):
            asked = (await self._ledger.operation(request.id)).checkpoint
            checkpoint = await self._ledger.checkpoint_for(job, request.kind, asked)
        limits = self._limits.replace(store_key=await self._store_key(request.kind))
        if request.kind != "kill":  # which has no fence, and must not need the store
            position = await self._guard.fence(position, event.time)
        indexed = await visibility.attributes_usable(activity.client())
        return Admission(position=position, limits=limits, job=job, checkpoint=checkpoint, indexed=indexed)

    async def _store_key(self, kind: Kind) -> str | None:
        """It also refuses a checkpoint whose manifest the server could not write."""
        if kind in ("checkpoint", "migrate"):
            key, _ = await asyncio.gather(self._store.keys.for_nodes(), self._store.demand_room("the server"))
            return key
        return None if kind == "kill" else await self._store.keys.for_nodes()

    @durable
    async def record(self, events: list[NewEvent]) -> None:
        await self._ledger.append_surely(events)
        await schedules.follow(self._ledger, events)

    @durable
    async def record_report(self, event: NewEvent) -> str | None:
        """Returns the job's name, if that is not the one that the event had."""
        asked = event.job
        if isinstance(event.body, NodeJoined):
            user = event.body.member.user
            if event.may_rename:
                event = event.replace(job=await self._ledger.names.of(asked, user))
            await self._guard.demand_name(event.job, user)
            await self._ledger.join(event)
        else:
            await self._ledger.append([event])
        await schedules.follow(self._ledger, [event])
        return None if event.job == asked else event.job

    @durable
    async def record_removal(self, event: NewEvent) -> None:
        await self._guard.demand_for_removal(event.job)
        await self._ledger.remove_checkpoint(event)

    @durable
    async def read_job(self, name: str) -> Job:
        return await self._ledger.job(name)

    @durable
    async def choose(self, arrival: Arrival) -> Choice:
        """It depends on the ledger alone, and starting afresh does not change it, so all nodes agree."""
        await self._guard.demand(arrival.job, "The job has not started.")
        arrival = arrival.replace(job=await self._ledger.names.of(arrival.job, arrival.member.user))
        try:
            job = await self._ledger.job(arrival.job)
        except NotFound:
            job = None
        own = await self._own_choice(arrival, job) if job else Choice()
        if own.checkpoint or own.obstacle or (job and job.state == "joining"):
            return own
        if (warm := arrival.member.warm) and (saved := await self._ledger.warm.checkpoint(warm.key)):
            return await self._replica_choice(arrival, Pattern(name=saved.id))
        return await self._replica_choice(arrival, arrival.pattern) if arrival.pattern else own

    async def _replica_choice(self, arrival: Arrival, pattern: Pattern) -> Choice:
        await self._guard.demand(pattern.name, "The job has not started.")
        user = arrival.member.user
        try:
            if is_operation_id(pattern.name):
                checkpoint: Checkpoint = await self._ledger.checkpoint(pattern.name)
                source = await self._ledger.job(checkpoint.job)
            else:
                source = await self._ledger.job(await self._ledger.names.of(pattern.name, user))
                checkpoint = await self._ledger.checkpoint_for(source, "restore", None)
        except NotFound:
            return Choice(
                note=f"--from {pattern.name} names no checkpoint, so job {arrival.job} starts afresh."
            )
        return restart.as_replica(arrival, pattern, source, checkpoint).replace(job=arrival.job)

    async def _own_choice(self, arrival: Arrival, job: Job) -> Choice:
        if (choice := restart.by_state(arrival, job)) or not arrival.resumes:
            return choice or Choice()
        lineage = await self._ledger.audit.lineage(job.name)
        existing = await self._ledger.checkpoints(job.name, limit=len(lineage))
        return restart.by_past(arrival, job, lineage, existing.items)

    @durable
    async def met_another(self, operation: str) -> bool:
        """Whether an operation was turned away because another had the job."""
        return not await self._ledger.admitted(operation)

    @durable
    async def end_schedule(self, subject: Subject) -> None:
        await schedules.end(subject)

    @durable
    async def surplus(self, job: Job) -> list[str]:
        """What `run --keep` no longer keeps."""
        assert job.timekeeper and job.timekeeper.periodic and job.timekeeper.periodic.keep
        return (await checked_plan(self._ledger, self._store, job.name, job.timekeeper.periodic.keep)).due

    @durable
    async def plan_retention(self, job: str) -> Plan:
        return await checked_plan(self._ledger, self._store, job)

    @durable
    async def expire_checkpoints(self, expiry: Expiry) -> None:
        await self._guard.demand_for_removal(expiry.order.job)
        await self._ledger.retention.expire(expiry)
        for checkpoint in expiry.checkpoints:
            await self._store.drop(checkpoint)

    @durable
    async def free_chunks(self, _job: str) -> int:
        return 0 if await self._guard.is_behind() else await self._store.collect()

    @durable
    async def commit(self, manifest: Manifest) -> str:
        return await self._guard.signer.commit(self._store, manifest)

    @durable
    async def read_manifest(self, checkpoint: Checkpoint) -> Manifest:
        """Every restore comes by here. A ledger that is behind cannot tell whether the job runs elsewhere."""
        reading = self._store.manifest(checkpoint.id, checkpoint.digest, patient=True)
        manifest, whole = await asyncio.gather(reading, self._guard.is_known_whole())
        if not whole:  # or the store was away, and the read has waited for it
            await self._guard.demand_log(checkpoint.job)
        return manifest

    @durable
    async def drop(self, checkpoint: str) -> None:
        await self._store.drop(checkpoint)
        if not await self._guard.is_behind():
            await self._store.collect()
