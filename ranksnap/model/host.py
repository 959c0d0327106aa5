"""What a restore depends on: a node's hardware, and the job's ties to what is outside its processes."""

from typing import Literal

from ranksnap.model.gpu import GpuUse
from ranksnap.model.rdma import RdmaDevice, RdmaUse
from ranksnap.model.record import Record


class Address(Record):
    interface: str
    ip: str


class Host(Record):
    node: str
    kernel: str
    machine: str
    cpu: str
    cpu_features: tuple[str, ...]
    criu: str
    address: str
    """The one at which other nodes reach it."""
    addresses: tuple[Address, ...]
    gpu: GpuUse
    rdma: tuple[RdmaDevice, ...]


class Endpoint(Record):
    ip: str
    """An IPv4 address that is mapped into IPv6 is written as IPv4."""
    port: int

    def __str__(self) -> str:
        return f"[{self.ip}]:{self.port}" if ":" in self.ip else f"{self.ip}:{self.port}"


class TcpSocket(Record):
    local: Endpoint
    peer: Endpoint | None = None
    """None for a listener."""
    connecting: bool = False
    peer_closed: bool = False
    """All that the peer will send has arrived, so it can be read to its end without the peer."""


class OpenFile(Record):
    path: str
    size: int
    use: Literal["mapped", "read", "written", "folder"]
    sample: str | None = None
    """For a file that is only read: a digest of its two ends, which tells growth from change."""


class Footprint(Record):
    """What a job uses on one node."""

    host: Host
    user: str
    gpu: GpuUse
    rdma: RdmaUse
    memory_bytes: int
    sockets: tuple[TcpSocket, ...] = ()
    files: tuple[OpenFile, ...] = ()
    container: bool = False
    """The job ran in a container, so `files` are that container's."""
    files_only: bool = False
    """Only its --include files were saved, and a restore starts its command afresh."""
