"""An attempt at an operation, and the terms on which it was admitted."""

from ranksnap.model.job import Job
from ranksnap.model.operation import Checkpoint
from ranksnap.model.record import Record
from ranksnap.model.release import Release


class Limits(Record):
    """The server's settings, fixed for one operation when it is admitted."""

    lease_seconds: float
    gpu_lock_seconds: float
    drain_seconds: float
    step_seconds: float
    transfer_seconds: float
    degraded_below: float
    bandwidth_seconds: float = 0.6
    baseline_limit_seconds: float | None = None
    bandwidth_limit_seconds: float | None = None
    rehearse: bool = False
    temporary_mib: int = 1024
    server: Release | None = None
    """The release of the server that admitted it."""


class Admission(Record):
    """The job as the ledger knew it when it let the operation begin."""

    position: int
    limits: Limits
    job: Job
    checkpoint: Checkpoint | None
    """For a restore: what it restores."""
    indexed: bool = False
    """Whether Temporal knows ranksnap's search attributes."""


class Attempt(Record):
    """One try at an operation. A checkpoint whose ranks do not come to rest lets go and makes another."""

    job: str
    operation: str
    actor: str
    position: int
    """Of the request in the ledger, so later operations have higher ones."""
    number: int = 0
    limits: Limits
    max_pause_seconds: float | None = None
    files_only: bool = False
    includes: tuple[str, ...] = ()
    """What `checkpoint --include` adds to the paths that the job was started with."""
    part: str = ""
    """In a call to a node: which of the job's members there is meant, as `model/places.py` explains."""

    @property
    def fence(self) -> tuple[int, int]:
        return self.position, self.number


class Call(Record):
    """The first argument of every step."""

    attempt: Attempt
    keeper: str


class ExchangeOrder(Record):
    """For exchanging RDMA keys after the attempt has ended. Its fence then plays no part."""

    attempt: Attempt
    keepers: dict[str, str]
