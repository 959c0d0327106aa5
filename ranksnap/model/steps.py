"""What the workflows send to a node's steps, and what comes back."""

from typing import Literal

from ranksnap.model.bandwidth import ProbeAddress, Samples
from ranksnap.model.cut import CutReport
from ranksnap.model.events import NewEvent
from ranksnap.model.host import Footprint, Host, TcpSocket
from ranksnap.model.job import Job
from ranksnap.model.manifest import NodeImage
from ranksnap.model.operation import Checkpoint
from ranksnap.model.rdma import DrainReport, IdTable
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

    @property
    def fence(self) -> tuple[int, int]:
        return self.position, self.number


class Call(Record):
    """The first argument of every step."""

    attempt: Attempt
    keeper: str


class Nothing(Record):
    """The second argument of a step that needs none."""


class Done(Record):
    """What every step reports for the ledger."""

    note: str = ""
    skipped: bool = False
    gpus: tuple[str, ...] = ()
    warnings: tuple[str, ...] = ()


class Surveyed(Done):
    footprint: Footprint
    rehearses: bool = False
    """The node's agent knows the step `rehearse`."""


class CutRound(Record):
    number: int = 0
    peers: tuple[CutReport, ...] = ()
    agreed: bool = False


class Quiesced(Done):
    cut: CutReport
    locked: bool


class Drained(Done):
    report: DrainReport


class DrainReports(Record):
    reports: tuple[DrainReport, ...]
    seal_only: bool = False


class IdTables(Record):
    tables: tuple[IdTable, ...] = ()
    wanted: bool = False
    """In a rollback: the nodes will exchange tables, so each must report its own."""


class Revived(Done):
    """From a step or an undo that gives a node's ranks back something that was taken from them."""

    table: IdTable | None = None
    """The new RDMA ids, where peers need them."""
    lost: bool = False
    """A rank could not be resumed, as the note says. That came too late to spoil the node's dump."""
    pause_seconds: float | None = None


class UploadOrder(Record):
    paused: bool
    """The job stays paused, so the upload counts only if its lease holds to the end."""


class Uploaded(Done):
    image: NodeImage
    closing: tuple[TcpSocket, ...] = ()


class Dismissal(Record):
    reason: Literal["stopped", "killed"]


class Presence(Done):
    departure: NewEvent | None
    """None while the job is still on the node."""
    pause_seconds: float | None = None


class Target(Record):
    footprint: Footprint
    gpu_map: dict[str, str]
    replaces: str | None = None
    """In a migration: the job's keeper on this node, whose ports will be free by then."""
    trial: bool = False
    """For a verify: the job may run on this node, and is then taken to be gone before a restore."""


class TargetChecked(Done):
    host: Host
    gpu_map: dict[str, str]


class Placement(Record):
    """One node's image, and how it must change to run on its target."""

    image: NodeImage
    size: int
    """The number of the job's nodes."""
    addresses: dict[str, str]
    """Old address to new, for all of the job's nodes."""
    outside: tuple[TcpSocket, ...]
    """Connections whose other end is not in the checkpoint."""
    gpu_map: dict[str, str]
    attended: bool = False
    """A `run --restore` waits on the target."""
    remote: bool = False
    """A user on another node asked for it, with `mpirun --restore`."""


class Rehearsal(Record):
    """Restores a node's image where it can reach nothing, and ends it before it runs.

    The step is skipped, with the reason as its note, where it cannot be tried.
    """

    placement: Placement | None = None
    """By default, the image is the one that the node has just dumped."""
    paused: bool = False
    """As for an upload."""


class WatchOrder(Record):
    serve_probe: bool


class Watched(Done):
    traffic: Samples
    probe: ProbeAddress | None


class Probed(Done):
    samples: Samples


class LaunchOrder(Record):
    """A command for another node. It waits in the store, since its environment holds secrets."""

    node: str
    blob: str
    sha256: str


class LogOrder(Record):
    keeper: str
    blob: str
    """Where in the store to put it: a job's output does not belong in a workflow's history."""
