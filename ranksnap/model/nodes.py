"""What the cluster's nodes say of themselves."""

from ranksnap.model.gpu import GpuUse
from ranksnap.model.record import Record
from ranksnap.model.release import Release


class NodeFacts(Record):
    release: Release
    machine: str
    kernel: str
    criu: str
    gpu: GpuUse
    rdma: tuple[str, ...]
    """The devices that have a port up."""


class NodeReport(Record):
    node: str
    facts: NodeFacts | None = None
    error: str | None = None
    """Why it can take no part in an operation."""
