"""What `ranksnap run` sets off by itself: restores at its start, and checkpoints on a signal or a timer."""

from ranksnap.model.job import Member
from ranksnap.model.operation import Checkpoint
from ranksnap.model.record import Record
from ranksnap.model.replica import Pattern, Replica


class Arrival(Record):
    """A `run --restore` that waits on its node. The agent vouches for the member's user."""

    job: str
    size: int
    member: Member
    index: int | None = None
    others: tuple[str, ...] = ()
    """For `mpirun`: the job's other nodes, on which no `run` waits."""
    pattern: Pattern | None = None
    resumes: bool = True
    """False for `--from` without `--restore`: the job's own checkpoints do not count."""


class Choice(Record):
    """What an arrival does: it resumes a checkpoint, it asks again, or else it starts afresh."""

    checkpoint: Checkpoint | None = None
    obstacle: str | None = None
    busy: bool = False
    """The obstacle is an operation, which ends by itself."""
    note: str | None = None
    """Why it starts afresh, though there is a checkpoint under its name."""
    replica: Replica | None = None
    """Set if the job is to become a replica of the checkpoint."""
    job: str = ""
    """The replica's name in the ledger."""


class Gathering(Record):
    checkpoint: Checkpoint
    wait_seconds: float
    replica: Replica | None = None
    job: str = ""
    """The replica's name."""


class Gathered(Record):
    keepers: tuple[str, ...]
    """Of the arrivals that this is the answer to."""
    error: str | None = None


class Subject(Record):
    """One copy of a job, known by one of its members. A later job of that name is not meant."""

    job: str
    keeper: str
