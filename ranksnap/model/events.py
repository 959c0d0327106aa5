"""The events of the ledger. Each job is one stream."""

import secrets
from datetime import UTC, datetime
from typing import TYPE_CHECKING, Annotated, Literal, Self, get_args

from pydantic import Field

from ranksnap.model.access import Role, Scope
from ranksnap.model.bandwidth import Bandwidth
from ranksnap.model.job import Departure, Member
from ranksnap.model.operation import Checkpoint, OperationRequest, Outcome
from ranksnap.model.record import Record
from ranksnap.model.retention import Origin, Policy

ACCESS_STREAM = "@access"
"""The stream of the events that belong to no job. No job can have this name."""


class NodeJoined(Record):
    type: Literal["node_joined"] = "node_joined"
    member: Member
    size: int
    program: str
    """The command's name alone: arguments can hold secrets."""


class NodeLeft(Record):
    """May be reported twice, and before the member is known. The first report stands."""

    type: Literal["node_left"] = "node_left"
    node: str
    keeper: str
    reason: Departure
    exit_code: int | None = None
    paused: tuple[str, ...] = ()
    """The ranks that were being held for a checkpoint, if the job failed in the midst of one."""


class OperationRequested(Record):
    type: Literal["operation_requested"] = "operation_requested"
    request: OperationRequest


class CancellationRequested(Record):
    """Through the API. The operation's last event says whether it came in time."""

    type: Literal["cancellation_requested"] = "cancellation_requested"


class StepEnded(Record):
    """A step, or its undo, ended on one node."""

    type: Literal["step_completed", "step_skipped", "step_failed", "step_undone", "step_undo_failed"]
    step: str
    node: str | None
    started: datetime
    seconds: float
    note: str = ""
    gpus: tuple[str, ...] = ()
    """The UUIDs of the GPUs that it acted on."""


class CheckpointCommitted(Record):
    type: Literal["checkpoint_committed"] = "checkpoint_committed"
    checkpoint: Checkpoint
    origin: Origin | None = None
    owner: str = ""
    """With an origin: whose job it is, since the ledger may never have seen the job run."""


class CheckpointVerified(Record):
    """All of it was read from the store, on nodes that fit it."""

    type: Literal["checkpoint_verified"] = "checkpoint_verified"
    checkpoint: str
    nodes: tuple[str, ...]
    rehearsed: bool
    """Each of those nodes also restored its image on trial."""


class CheckpointRemoved(Record):
    type: Literal["checkpoint_removed"] = "checkpoint_removed"
    checkpoint: str
    policy: Policy | None = None
    """The one that no longer kept it, unless somebody asked for its removal."""

    @property
    def key(self) -> str:
        return f"{self.checkpoint}/removed"


class CheckpointPinned(Record):
    type: Literal["checkpoint_pinned"] = "checkpoint_pinned"
    checkpoint: str
    label: str = ""


class CheckpointUnpinned(Record):
    type: Literal["checkpoint_unpinned"] = "checkpoint_unpinned"
    checkpoint: str


class RetentionSet(Record):
    """In the stream that belongs to no job, it sets the default."""

    type: Literal["retention_set"] = "retention_set"
    policy: Policy | None
    """None takes the stream's policy away."""


class JobRestored(Record):
    type: Literal["job_restored"] = "job_restored"
    checkpoint: str
    members: tuple[Member, ...]
    replica_of: str | None = None
    """The job whose checkpoint it is, if this job begins here, as a replica."""


class BandwidthMeasured(Record):
    type: Literal["bandwidth_measured"] = "bandwidth_measured"
    bandwidth: Bandwidth


class OperationFinished(Record):
    type: Literal["operation_finished"] = "operation_finished"
    outcome: Outcome
    error: str | None = None
    warnings: tuple[str, ...] = ()
    pause_seconds: float | None = None
    dry_run: bool = False


class TokenCreated(Scope):
    type: Literal["token_created"] = "token_created"
    name: str
    role: Role
    digest: str = ""
    """Of the secret. Audit queries leave it out."""


class TokenRevoked(Record):
    type: Literal["token_revoked"] = "token_revoked"
    name: str


class RequestDenied(Record):
    """The API turned a request away before it became an operation."""

    type: Literal["request_denied"] = "request_denied"
    method: str
    path: str
    status: int
    reason: str
    client: str | None = None


class RecoveryBegun(Record):
    """The events that the store's copy of the log had, and this log lacked, now stand before this one."""

    type: Literal["recovery_begun"] = "recovery_begun"
    events: int = 0
    moved: int = 0
    """The events that were recorded after the loss. They have new positions and digests."""
    former_head: str | None = None
    """The log's head until then, if any were moved."""
    trusted: tuple[str, ...] = ()
    ignored: tuple[str, ...] = ()
    """What `recover` was told to take without a signature, and what to leave in the store unheeded."""


class RecoveryFinished(Record):
    type: Literal["recovery_finished"] = "recovery_finished"
    checkpoints: int = 0
    jobs: int = 0
    """The running ones that were found on their nodes."""
    fence: int
    """From here on it is added to a request's position, since keepers may have seen positions now lost."""


EventBody = Annotated[
    NodeJoined
    | NodeLeft
    | OperationRequested
    | CancellationRequested
    | StepEnded
    | CheckpointCommitted
    | CheckpointVerified
    | CheckpointRemoved
    | CheckpointPinned
    | CheckpointUnpinned
    | RetentionSet
    | JobRestored
    | BandwidthMeasured
    | OperationFinished
    | TokenCreated
    | TokenRevoked
    | RequestDenied
    | RecoveryBegun
    | RecoveryFinished,
    Field(discriminator="type"),
]
if TYPE_CHECKING:
    EventType = str
else:
    EventType = Literal[tuple(body.__annotations__["type"] for body in get_args(get_args(EventBody)[0]))]


class NewEvent(Record):
    """An event on its way into the ledger."""

    key: str
    """Unique to the fact, so that a retry appends nothing twice."""
    job: str
    operation: str | None = None
    time: datetime
    """When it happened, which is earlier than when it is recorded."""
    actor: str
    trace_id: str | None = None
    body: EventBody
    may_rename: bool = False
    """For a join: the agent will take `NAME@OWNER` if the name is another owner's. It is not recorded."""

    @classmethod
    def now(cls, job: str, body: EventBody, actor: str, trace_id: str | None = None) -> Self:
        """Of something that a caller asked for. A repeat is a new fact, unless it is a removal."""
        key = body.key if isinstance(body, CheckpointRemoved) else secrets.token_hex(16)
        return cls(key=key, job=job, time=datetime.now(UTC), actor=actor, trace_id=trace_id, body=body)


class Event(Record):
    """An event in the ledger."""

    position: int
    """Counts all events from 1, with no gap, in the order in which they were committed."""
    job: str
    version: int
    """Counts the job's events from 1."""
    type: str
    schema_version: int
    operation: str | None
    time: datetime
    recorded: datetime
    actor: str
    trace_id: str | None
    digest: str
    """Of this event and all before it."""
    body: EventBody
