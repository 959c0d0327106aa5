"""What `ranksnap recover` is told and tells, and the pieces in which the store holds the log."""

from datetime import datetime
from typing import Annotated, Literal, NamedTuple

from pydantic import ConfigDict, Field

from ranksnap.model.events import NewEvent
from ranksnap.model.job import Member
from ranksnap.model.record import Record

_Names = Annotated[tuple[Annotated[str, Field(pattern=r"^[\w.-]{1,200}$")], ...], Field(max_length=10_000)]


class Mark(NamedTuple):
    """A place in one history of the log. The digest stands for all that came before."""

    position: int
    digest: str


class LogRow(Record):
    """An event as its table holds it."""

    position: int
    stream: str
    version: int
    key: str
    type: str
    schema_version: int
    operation: str | None
    time: datetime
    recorded: datetime
    horizon: datetime
    actor: str
    trace_id: str | None
    body: str
    digest: str


class Piece(Record):
    """Events that follow each other."""

    previous: str
    """The digest of the event before the first."""
    rows: Annotated[tuple[LogRow, ...], Field(min_length=1)]

    @property
    def start(self) -> Mark:
        return Mark(self.rows[0].position - 1, self.previous)

    @property
    def end(self) -> Mark:
        return Mark(self.rows[-1].position, self.rows[-1].digest)


class RecoveryOrder(Record):
    model_config = ConfigDict(extra="forbid", defer_build=False)

    trust: _Names = ()
    """Checkpoints, and copies of the log, to take though this server's key has not signed them."""
    ignore: _Names = ()
    """Checkpoints, and damaged pieces of the log, to leave in the store and heed no longer."""
    keep_tokens: bool = False


class FoundCheckpoint(Record):
    id: str
    job: str
    owner: str
    created: datetime
    size: int
    pinned: bool = False
    vouched_by: Literal["log", "signature", "trust"]


class FoundJob(Record):
    name: str
    owner: str
    nodes: tuple[str, ...]


class Refusal(Record):
    name: str
    """What `trust` or `ignore` would name."""
    reason: str


class Recovery(Record):
    """What the ledger lacks. If `done`, all of it has been brought back, but for what was refused."""

    done: bool
    events: int = 0
    last_event: datetime | None = None
    """When the newest of those was recorded."""
    checkpoints: tuple[FoundCheckpoint, ...] = ()
    removed: tuple[str, ...] = ()
    """Checkpoints that the ledger has, and that were removed from the store."""
    jobs: tuple[FoundJob, ...] = ()
    """Those that run on their nodes."""
    ended: tuple[str, ...] = ()
    """Jobs that the ledger takes to be running, and that have ended on a node."""
    schedules: tuple[str, ...] = ()
    """Running jobs whose `--every` Temporal has lost."""
    tokens: tuple[str, ...] = ()
    """Those among the events. They are revoked, unless the order says to keep them."""
    refused: tuple[Refusal, ...] = ()
    warnings: tuple[str, ...] = ()


class FoundStay(Record):
    job: str
    member: Member
    size: int
    arrival: NewEvent | None = None
    """None if a restore began it."""


class Roll(Record):
    """A node's answer when it is asked which jobs it has."""

    running: tuple[FoundStay, ...] = ()
    departures: tuple[NewEvent, ...] = ()
    error: str | None = None


class RollCall(Record):
    node: str
    expected: tuple[tuple[str, Member], ...] = ()
    """The members that the ledger has there, each with its job."""
