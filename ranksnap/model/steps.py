"""The table of steps, at the end of this file, and the records that they take and return.

The activities, the agent's and the keeper's dispatch, and the workflows' undos all derive from the table.
The order of the steps is the workflows' business.
"""

from collections.abc import Mapping
from typing import Any, Literal

from ranksnap.model.bandwidth import ProbeAddress, Samples
from ranksnap.model.cut import CutReport
from ranksnap.model.events import NewEvent
from ranksnap.model.host import Footprint, Host, TcpSocket
from ranksnap.model.manifest import NodeImage, Tree
from ranksnap.model.rdma import DrainReport, IdTable
from ranksnap.model.record import Record
from ranksnap.model.replica import Replica
from ranksnap.model.step import Entry, Step
from ranksnap.model.whereabouts import Relocation

PROTOCOL = 2
"""Raised when a release sends a step, or a field, that an earlier one does not know."""
OLDEST_PROTOCOL = 1
"""Raised when an earlier release would do harm by ignoring it. Otherwise the two go on working together."""


class Nothing(Record):
    """The argument of a step that needs none."""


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
    encrypts: bool = False
    """The node's agent can use an encrypted store."""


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
    replica: Replica | None = None
    """As in the attempt."""


class TargetChecked(Done):
    host: Host
    gpu_map: dict[str, str]
    translates: bool = False
    """The node can make addresses and ports follow the job."""
    cannot_translate: str = ""
    """Why it cannot, unless its operator has turned that off, or its release lacks it."""
    encrypts: bool = False
    """The node's agent can use an encrypted store."""
    replicates: bool = False
    """The node's release keeps a replica apart. An earlier one would put it in the place of its original."""
    vets: bool = False
    """It checks that an imported image has only its owner's rights."""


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
    relocation: Relocation | None = None
    """None unless all the targets translate addresses."""
    position: int = 0
    """Its place among the images."""


class Prepared(Done):
    relocation: Relocation | None = None
    """With the ports that the job gets on this node."""
    ports: Mapping[str, int] = {}
    """For a replica's `Member`."""


class Atlas(Record):
    members: tuple[Relocation, ...] = ()
    """In the order of the images. Empty unless all the targets translate addresses."""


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
    back: Samples = Samples()


class KeyRound(Record):
    """With neither field, a node only says how it stands."""

    marks: tuple[str, ...] = ()
    """Every node's, from the first round. Asks for the node's table."""
    tables: tuple[IdTable, ...] = ()
    """Every node's, from the second round, for the ranks to load."""


class KeyStanding(Done):
    mark: str | None = None
    """It changes whenever an operation drains the node. None if the job has left the node."""
    waiting: bool = False
    """Whether the node's ranks hold their sends until they are given the tables."""
    table: IdTable | None = None


# Undos. One that has no method of its own runs what its step gave to `Lease.will_undo`.
DROP_IMAGE = Step("drop-image", IdTables, Revived)
UNLOCK = Step("unlock", IdTables, Revived)
RELEASE_SENDS = Step("release-sends", IdTables, Revived)
CUDA_RESTORE = Step("cuda-restore", IdTables, Revived)
THAW = Step("thaw", IdTables, Revived)
DISCARD = Step("discard", IdTables, Revived)

# Checkpoint
PREFLIGHT = Step("preflight", Nothing, Surveyed, leased=False)
STAGE = Step("stage", Nothing, Done, undo=DROP_IMAGE, leased=False)
BASELINE = Entry("baseline")
QUIESCE = Step("quiesce", CutRound, Quiesced, undo=UNLOCK)
DRAIN = Step("drain", Nothing, Drained, undo=RELEASE_SENDS)
CUDA_CHECKPOINT = Step("cuda-checkpoint", DrainReports, Done, undo=CUDA_RESTORE)
DUMP = Step("dump", Nothing, Done, undo=THAW)
REREGISTER = Step("reregister", Nothing, Revived)
RESUME = Step("resume", IdTables, Revived, leased=False)
UPLOAD = Step("upload", UploadOrder, Uploaded, undo=DROP_IMAGE, transfer=True)
REHEARSE = Step("rehearse", Rehearsal, Done, transfer=True, since=2)
COMMIT = Entry("commit")
STOP = Step("stop", Dismissal, Presence, called="dismiss")
VERIFY_BANDWIDTH = Entry("verify-bandwidth")

# Restore and verify
CHECK_GONE = Step("check-gone", Nothing, Presence)
CHECK_TARGET = Step("check-target", Target, TargetChecked)
FETCH = Step("fetch", Placement, Prepared, undo=DISCARD, called="prepare", transfer=True)
RESTORE = Step("restore", Atlas, Revived)
CONNECT = Step("connect", IdTables, Done)
RELEASE = Step("release", Nothing, Done, leased=False)
READ_IMAGE = Step("read-image", Placement, Done, transfer=True, since=2)

# Those that the ledger does not list
SAMPLE_TRAFFIC = Step("sample-traffic", WatchOrder, Watched)
PROBE = Step("probe", ProbeAddress, Probed)
RETIRE_IMAGE = Step("retire-image", Tree, Done)
EXCHANGE_KEYS = Step("exchange-keys", KeyRound, KeyStanding, since=2)

BY_NAME: dict[str, Step[Any, Any]] = {row.name: row for row in vars().values() if isinstance(row, Step)}
