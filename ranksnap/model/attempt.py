"""An attempt at an operation, and the terms on which it was admitted."""

from collections.abc import Mapping

from ranksnap.model.errors import Refused
from ranksnap.model.job import Job
from ranksnap.model.operation import Checkpoint
from ranksnap.model.record import Record
from ranksnap.model.release import Release
from ranksnap.model.replica import Replica
from ranksnap.model.wording import first_few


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
    store_key: str | None = None
    """The id of the key that the store is encrypted with, which every node must have."""

    def demand_encryption(self, able: Mapping[str, bool]) -> None:
        """Of each node. An earlier release would write the job's memory to the store as it is."""
        if self.store_key and (unable := [node for node in able if not able[node]]):
            raise Refused(
                f"the store is encrypted, and the agent on {first_few(unable, 3)} is of a release that "
                "cannot use it. Upgrade ranksnap there: see docs/install.md."
            )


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
    """Of the request in the ledger, plus what a recovery has added. Later operations have higher ones."""
    number: int = 0
    limits: Limits
    max_pause_seconds: float | None = None
    files_only: bool = False
    replica: Replica | None = None
    """Set for the restore that makes a replica."""
    includes: tuple[str, ...] = ()
    """What `checkpoint --include` adds to the paths that the job was started with."""
    visitor_groups: tuple[int, ...] | None = None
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
