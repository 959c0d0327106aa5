"""`doctor --trial`: what the built-in job is told, what it answers, and the table that comes of it."""

from typing import Annotated, Literal, get_args

from pydantic import Field

from ranksnap.model.host import Endpoint
from ranksnap.model.ids import Name
from ranksnap.model.nodes import NodeFacts
from ranksnap.model.rdma import RdmaDevice
from ranksnap.model.record import Record

MOST_NODES = 16
GPU_MIB = 256
HOST_MIB = 32
TrialName = Annotated[str, Field(pattern=r"^trial-[0-9a-f]{8}$")]
"""It is the name of its job too."""
GpuMib = Annotated[int, Field(ge=8, le=1 << 18)]

Stage = Literal["without", "running", "checkpoint", "restore", "swap"]
"""`without` runs the job's program with no part of ranksnap in it."""
STAGES: tuple[Stage, ...] = get_args(Stage)
Result = Literal["passed", "not tried", "failed"]
"""Where ranks differ, the later one stands."""
_UNTRIED: dict[Stage, Result] = dict.fromkeys(STAGES, "not tried")
Place = Literal["host", "peermem", "dma-buf"]
"""Where RDMA messages lie: in host memory, or in GPU memory that is registered in one of two ways."""
PLACES: tuple[Place, ...] = get_args(Place)

JOB, HOST_MEMORY, TCP, NEW_TCP = "the job runs", "host memory", "TCP", "TCP, new connection"


class TrialOrder(Record):
    name: TrialName
    nodes: tuple[Name, ...] = Field(min_length=1, max_length=MOST_NODES)
    gpu_mib: GpuMib = GPU_MIB
    actor: str
    secret: str
    """What a rank asks of whoever connects to it."""


class TrialNode(Record):
    node: str
    facts: NodeFacts
    address: str
    ports: tuple[RdmaDevice, ...]
    obstacles: dict[str, str] = Field(default_factory=dict)
    """Why a GPU must be left alone, by UUID."""


class TrialGpu(Record):
    label: str
    uuid: str
    mib: GpuMib

    @property
    def check(self) -> str:
        return f"{self.label} memory"


class TrialPort(Record):
    label: str
    """The same on all nodes, as a GPU's is."""
    device: RdmaDevice

    def check(self, place: Place, gpu: TrialGpu | None) -> str:
        where = f", {gpu.label} by {place}" if gpu and place != "host" else ""
        return f"RDMA {self.label}{where}"

    @property
    def new_check(self) -> str:
        return f"RDMA {self.label}, new connection"


class RankPlan(Record):
    part: int
    """The place in the trial of the node on which it starts."""
    address: str
    secret: str
    gpu: TrialGpu | None = None
    ports: tuple[TrialPort, ...] = ()


class Peer(Record):
    """The rank of the same number on the next node."""

    part: int
    listener: Endpoint


class RankOrder(Record):
    verb: Literal["prepare", "connect", "check", "rest", "measure"]
    plan: RankPlan | None = None
    peer: Peer | None = None
    leave_out: tuple[str, ...] = ()
    """The checks that it is not to make."""


class Outcome(Record):
    check: str
    result: Result
    detail: str = ""


class Speed(Record):
    check: str
    bytes_per_second: float
    latency_seconds: float
    stage: Stage = "without"


class RankAnswer(Record):
    peer: Peer | None = None
    """How others reach it."""
    outcomes: tuple[Outcome, ...] = ()
    speeds: tuple[Speed, ...] = ()
    error: str | None = None


class TrialStart(Record):
    """All that a node is told of what to start. The command is the node's own."""

    name: TrialName
    ranks: int = Field(ge=1, le=256)
    size: int = Field(ge=1, le=MOST_NODES)
    index: int = Field(ge=0)
    as_job: bool


class TrialOrders(Record):
    name: TrialName
    keeper: str | None
    """None for the run without ranksnap."""
    orders: tuple[RankOrder, ...]
    """One for each rank."""


class Row(Record):
    check: str
    results: dict[Stage, Result] = Field(default_factory=_UNTRIED.copy)
    causes: tuple[str, ...] = ()
    """Of its failures."""
    reason: str = ""
    """Why it is not tried."""

    @property
    def failed(self) -> bool:
        return "failed" in self.results.values()


class Trial(Record):
    name: str
    state: Literal["running", "passed", "failed", "cancelled"] = "running"
    stage: Stage | Literal["survey", "clean-up"] = "survey"
    """The one in progress, or the last."""
    nodes: tuple[TrialNode, ...] = ()
    rows: tuple[Row, ...] = ()
    speeds: tuple[Speed, ...] = ()
    error: str | None = None
    """Why it did not reach its end."""
    leftovers: tuple[str, ...] = ()
    """What could not be cleaned up, each with its remedy."""
