"""Questions to the ledger, and their answers."""

from datetime import UTC, datetime
from typing import Annotated, Generic, Literal, TypeVar

from pydantic import AwareDatetime, Field

from ranksnap.model.bandwidth import Verdict
from ranksnap.model.events import EventType
from ranksnap.model.operation import Outcome
from ranksnap.model.record import Record

_Item = TypeVar("_Item")
_Term = Annotated[str, Field(max_length=256)]
Moment = Annotated[
    AwareDatetime, Field(ge=datetime(1000, 1, 1, tzinfo=UTC), lt=datetime(9999, 1, 1, tzinfo=UTC))
]
"""Far enough from the calendar's ends to be valid in every zone."""


class Page(Record, Generic[_Item]):
    items: tuple[_Item, ...]
    next: str | None = None
    """The cursor of the next page, if there is one."""


class EventFilter(Record):
    """An event must meet every condition that is set."""

    job: _Term | None = None
    operation: _Term | None = None
    checkpoint: _Term | None = None
    node: _Term | None = None
    gpu: _Term | None = None
    actor: _Term | None = None
    type: EventType | None = None
    outcome: Outcome | None = None
    since: Moment | None = None
    until: Moment | None = None


class GpuLock(Record):
    """The time for which one operation held a job's GPUs on one node."""

    job: str
    operation: str | None
    node: str
    gpus: tuple[str, ...]
    locked: datetime
    released: datetime | None
    seconds: float | None


class Descent(Record):
    """One link in a job's lineage."""

    time: datetime
    kind: Literal["start", "checkpoint", "restore"]
    operation: str | None
    """For a checkpoint, this is its id."""
    parent: str | None
    """The checkpoint that was restored; or the last one in the past of the copy that was saved."""
    actor: str
    nodes: tuple[str, ...]
    replica_of: str | None = None
    """For the restore with which a replica began: the job that `parent` belongs to."""


class Verification(Record):
    intact: bool
    events: int
    head: str | None
    """The newest event's digest. Kept elsewhere, it shows later that nothing up to it was rewritten."""
    faults: tuple[str, ...] = ()


class Rebuilt(Record):
    streams: int
    events: int


class LiveJob(Record):
    name: str
    state: str
    unsaved_since: datetime | None
    """The latest of its start, restore and newest checkpoint. None for a pod with warm starts."""
    gpus_locked: int
    gpus_locked_since: datetime | None
    bandwidth_ratio: float | None
    bandwidth_verdict: Verdict
    """The latest that was measured on this copy."""


class Overview(Record):
    jobs: tuple[LiveJob, ...]
    running_operations: int
    checkpoints: int
    checkpoint_bytes: int
