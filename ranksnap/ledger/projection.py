"""What events mean for jobs, operations, checkpoints, policies and tokens. No I/O.

Appending, rebuilding and looking into the past all go through `Projection.apply`, so they agree.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from ranksnap.ledger.storable import term
from ranksnap.model import events as ev
from ranksnap.model.access import Token
from ranksnap.model.job import Departure, Job, Member
from ranksnap.model.operation import Kind, Operation, OperationRequest
from ranksnap.model.places import machine_of
from ranksnap.model.replica import Source
from ranksnap.model.retention import Pin, Policy, StoredCheckpoint

Fact = ev.NewEvent | ev.Event

# When members left for different reasons, the first of these is the job's state.
_DEPARTURES: tuple[Departure, ...] = ("stopped", "killed", "lost", "exited")


@dataclass
class Tracked:
    """An operation without its steps, and what the ledger alone needs to know of it."""

    operation: Operation
    request: OperationRequest
    admitted: bool
    position: int = 0

    @property
    def open(self) -> bool:
        return self.admitted and self.operation.state == "running"

    def needs(self, checkpoint: str) -> bool:
        """Whether it may be reading the checkpoint, or is still making it."""
        if self.request.kind == "verify":
            return self.operation.checkpoint == checkpoint
        reads = self.request.kind in ("restore", "migrate") and self.request.checkpoint in (None, checkpoint)
        return reads or self.request.id == checkpoint

    def change(self, **fields: Any) -> None:
        self.operation = self.operation.replace(**fields)


@dataclass
class Projection:
    """As much of the state as the events at hand can touch."""

    jobs: dict[str, Job] = field(default_factory=dict)
    operations: dict[str, Tracked] = field(default_factory=dict)
    checkpoints: dict[str, StoredCheckpoint] = field(default_factory=dict)
    """Oldest first."""
    departures: dict[tuple[str, str], ev.NodeLeft] = field(default_factory=dict)
    tokens: dict[str, tuple[Token, str]] = field(default_factory=dict)
    policies: dict[str, Policy] = field(default_factory=dict)
    """By stream."""
    replicas: list[Job] = field(default_factory=list)
    """The live ones of these checkpoints. They are other streams', so they are only read."""

    def policy(self, job: str) -> Policy:
        return self.policies.get(job) or self.policies.get(ev.ACCESS_STREAM) or Policy()

    def open_operation(self, job: str) -> Tracked | None:
        """The one that has the job. A verify never does, so that it cannot hold up a checkpoint."""
        return next((t for t in self._open(job) if t.request.kind != "verify"), None)

    def rival(self, job: str, kind: Kind) -> Tracked | None:
        """What keeps an operation of that kind from being admitted."""
        return next((t for t in self._open(job) if (t.request.kind == "verify") == (kind == "verify")), None)

    def user_of(self, job: str, checkpoint: str) -> Operation | None:
        replicating = (t for t in self.operations.values() if t.open and t.request.replica)
        return next((t.operation for t in (*self._open(job), *replicating) if t.needs(checkpoint)), None)

    def replicated(self) -> dict[str, str]:
        """The checkpoints that a live replica could only be started again from, each with such a replica."""
        return {job.source.checkpoint: job.name for job in self.replicas if job.source and not job.checkpoint}

    def newest_first(self, job: str) -> list[StoredCheckpoint]:
        """A checkpoint that was found in the store may be older than those recorded before it."""
        found: list[StoredCheckpoint] = []
        for checkpoint in (c for c in self.checkpoints.values() if c.job == job):
            place = len(found)
            while place and checkpoint.origin == "recovery" and found[place - 1].created > checkpoint.created:
                place -= 1
            found.insert(place, checkpoint)
        return found[::-1]

    def _open(self, job: str) -> Iterator[Tracked]:
        return (t for t in self.operations.values() if t.open and t.operation.job == job)

    def has_member(self, job: str, keeper: str) -> bool:
        found = self.jobs.get(job)
        return found is not None and any(m.keeper == keeper for m in found.members + found.earlier)

    def is_news(self, event: Fact) -> bool:
        """False where an earlier event has settled the matter: the first one stands."""
        match body := event.body:
            case ev.NodeJoined():
                return not self.has_member(event.job, body.member.keeper)
            case ev.NodeLeft():
                return (event.job, term(body.keeper)) not in self.departures
            case ev.OperationRequested():
                return body.request.id not in self.operations
            case ev.OperationFinished():
                tracked = self._tracked(event)
                return tracked is not None and tracked.operation.state == "running"
        return True

    def apply(self, event: Fact) -> None:
        if self.is_news(event):
            self._apply_to_operation(event)
            self._apply_to_job(event)
            self._apply_to_tokens(event)
            self._apply_to_retention(event)

    def _tracked(self, event: Fact) -> Tracked | None:
        tracked = self.operations.get(event.operation or "")
        return tracked if tracked and tracked.operation.job == event.job else None

    def _apply_to_operation(self, event: Fact) -> None:
        body = event.body
        if isinstance(body, ev.OperationRequested):
            request, job = body.request, self.jobs.get(event.job)
            # Newer checkpoints can be committed while a verify runs, so what it reads is settled here.
            newest = job.checkpoint if job and request.kind == "verify" else None
            operation = Operation(
                id=request.id,
                kind=request.kind,
                job=event.job,
                actor=event.actor,
                trace_id=event.trace_id or request.trace_id,
                state="running",
                requested=event.time,
                checkpoint=request.checkpoint or newest,
                replica_of=request.replica.source.job if request.replica else None,
                dry_run=request.only_checks,
                busy=bool(self.rival(event.job, request.kind)),
            )
            self.operations[request.id] = Tracked(operation, request, not operation.busy)
        if (tracked := self._tracked(event)) is None:
            return
        match body:
            case ev.CheckpointCommitted():
                made = body.checkpoint
                tracked.change(checkpoint=made.id, stored_bytes=made.stored_bytes, rehearsed=made.rehearsed)
            case ev.CheckpointVerified():
                tracked.change(checkpoint=body.checkpoint, rehearsed=body.rehearsed)
            case ev.JobRestored():
                tracked.change(checkpoint=body.checkpoint)
            case ev.BandwidthMeasured():
                tracked.change(bandwidth=body.bandwidth)
            case ev.OperationFinished():
                tracked.change(
                    state=body.outcome,
                    finished=event.time,
                    error=body.error,
                    warnings=body.warnings,
                    pause_seconds=body.pause_seconds,
                )

    def _apply_to_job(self, event: Fact) -> None:
        job = self.jobs.get(event.job)
        blank = Job(name=event.job, state="joining", size=0, members=(), updated=event.time)
        change: dict[str, Any] = {}
        match body := event.body:
            case ev.NodeJoined() if job and job.state == "joining":
                change = {"members": (*job.members, body.member)}
            case ev.NodeJoined():
                job = job or blank
                change = {"members": (body.member,), "earlier": (), "size": body.size, "source": None}
            case ev.JobRestored():
                job = job or blank
                change = {"members": body.members, "earlier": job.earlier + job.members}
                change["size"] = len(body.members)
                if body.replica_of:
                    change |= {
                        "earlier": (),
                        "source": Source(job=body.replica_of, checkpoint=body.checkpoint),
                    }
            case ev.NodeLeft():
                self.departures[event.job, term(body.keeper)] = body
            case ev.CheckpointCommitted():
                made = body.checkpoint
                warm = tracked.request.warm if (tracked := self._tracked(event)) else None
                self.checkpoints[made.id] = StoredCheckpoint(
                    **dict(made) | {"origin": body.origin, "warm": warm}
                )
                change = {"checkpoint": self.newest_first(event.job)[0].id if body.origin else made.id}
                if body.origin and not (job and job.members and job.members[0].user == body.owner):
                    job = job or blank
                    saved = (Member(node=n, keeper="", user=body.owner, left="stopped") for n in made.nodes)
                    change |= {"members": tuple(saved), "earlier": (), "size": len(made.nodes)}
            case ev.CheckpointRemoved():
                self.checkpoints.pop(body.checkpoint, None)
                change = {"checkpoint": next((c.id for c in self.newest_first(event.job)), None)}
            case ev.OperationRequested() if body.request.replica and not job:
                # So that the name, and with it the operation, is its owner's from the start.
                job, owner = blank, body.request.replica.owner
                change = {"members": (Member(node="", keeper="", user=owner, left="stopped"),)}
            case ev.OperationRequested() | ev.OperationFinished():
                pass
            case _:
                return
        if job is not None:
            self.jobs[event.job] = self._settled(job.replace(**change), event)

    def _settled(self, job: Job, event: Fact) -> Job:
        members = tuple(self._with_departure(job.name, member) for member in job.members)
        reasons = {member.left for member in members}
        if None in reasons:
            state = "running" if len(members) >= job.size else "joining"
        else:
            state = next((reason for reason in _DEPARTURES if reason in reasons), "exited")
        tracked = self.open_operation(job.name)
        return job.replace(
            state=state,
            members=members,
            earlier=tuple(self._with_departure(job.name, member) for member in job.earlier),
            operation=tracked.operation.id if tracked else None,
            updated=max(job.updated, event.time),
        )

    def _with_departure(self, job: str, member: Member) -> Member:
        if member.left is None and (report := self.departures.get((job, term(member.keeper)))):
            return member.replace(left=report.reason, exit_code=report.exit_code)
        return member

    def _apply_to_tokens(self, event: Fact) -> None:
        match body := event.body:
            case ev.TokenCreated():
                self.tokens[body.name] = (
                    Token(name=body.name, role=body.role, created=event.time, **body.scope()),
                    body.digest,
                )
            case ev.TokenRevoked():
                self.tokens.pop(body.name, None)

    def _apply_to_retention(self, event: Fact) -> None:
        match body := event.body:
            case ev.RetentionSet(policy=Policy() as policy):
                self.policies[event.job] = policy
            case ev.RetentionSet():
                self.policies.pop(event.job, None)
            case ev.CheckpointPinned() if stored := self.checkpoints.get(body.checkpoint):
                pin = Pin(label=body.label, actor=event.actor, time=event.time)
                self.checkpoints[stored.id] = stored.replace(pin=pin)
            case ev.CheckpointUnpinned() if stored := self.checkpoints.get(body.checkpoint):
                self.checkpoints[stored.id] = stored.replace(pin=None)
            case ev.CheckpointVerified(rehearsed=True) if stored := self.checkpoints.get(body.checkpoint):
                self.checkpoints[stored.id] = stored.replace(rehearsed=True)


def subjects(event: Fact) -> set[tuple[str, str]]:
    """The kinds and values by which audit queries find the event."""
    named = {(kind, value) for kind, value in _named(event.body) if value}
    named |= {(kind, machine_of(value)) for kind, value in named if kind == "node"}
    return {(kind, term(value)) for kind, value in named}


def _named(body: ev.EventBody) -> Iterator[tuple[str, str | None]]:
    match body:
        case ev.NodeJoined():
            yield "node", body.member.node
        case ev.NodeLeft():
            yield "node", body.node
        case ev.OperationRequested():
            yield "checkpoint", body.request.checkpoint
            yield "warm", body.request.warm.key if body.request.warm else None
            yield from (("node", node) for pair in body.request.node_map.items() for node in pair)
            yield from (("gpu", gpu) for pair in body.request.gpu_map.items() for gpu in pair)
        case ev.StepEnded():
            yield "node", body.node
            yield from (("gpu", gpu) for gpu in body.gpus)
        case ev.CheckpointCommitted():
            yield "checkpoint", body.checkpoint.id
            yield from (("node", node) for node in body.checkpoint.nodes)
        case ev.CheckpointVerified():
            yield "checkpoint", body.checkpoint
            yield from (("node", node) for node in body.nodes)
        case ev.CheckpointRemoved() | ev.CheckpointPinned() | ev.CheckpointUnpinned():
            yield "checkpoint", body.checkpoint
        case ev.JobRestored():
            yield "checkpoint", body.checkpoint
            yield from (("node", member.node) for member in body.members)
        case ev.OperationFinished():
            yield "outcome", body.outcome
        case ev.RequestDenied():
            yield "outcome", "refused"
