"""What a restore depends on: a node's hardware, and the job's ties to what is outside its processes."""

import os
from typing import Literal

from ranksnap.model.gpu import GpuUse
from ranksnap.model.pod import PodUse
from ranksnap.model.rdma import RdmaDevice, RdmaUse
from ranksnap.model.record import Record
from ranksnap.model.replica import Apart
from ranksnap.model.whereabouts import HostNames, NetworkUse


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
    names: tuple[HostNames, ...] = ()
    """Its own names, as it resolves them."""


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


class Owner(Record):
    """The rights with which a job's files are reached."""

    uid: int
    gid: int
    groups: tuple[int, ...] = ()
    capabilities: int = 0
    """As a mask. Only uid 0 has any."""
    container: bool = False


Use = Literal["mapped", "read", "written", "folder"]
Detail = Literal["closed", "peer", "watched", "named", "bound", "updated", "shared"]
Role = Use | Detail
"""What a job does with a path.

folder: it only has to be there, as a working folder does. watched: by inotify. written: as a log is.
updated: open to read and write in place. shared: mapped, and written by the job. bound: by a Unix socket.
named: the name that a connection, or a removed socket, still has. peer: a socket outside the job that it
sends to. closed: a temporary file that nothing holds.
"""


class OpenFile(Record):
    path: str
    size: int
    use: Use
    sample: str | None = None
    """A digest of its two ends, which tells growth from change."""
    detail: Detail | None = None
    raw: str | None = None
    """The path in hexadecimal, where it is not UTF-8. `path` is then only for people."""
    holes: int = 0
    """The bytes of `size` that take no room."""
    mode: int | None = None
    uid: int | None = None
    identity: str | None = None
    """Tells it from a copy."""
    modified: int = 0
    changed: int = 0
    """Its mtime and ctime, in nanoseconds."""
    digest: str | None = None
    """For a mapped file: of all its bytes."""
    spread: str | None = None
    """Where there was no time for `digest`: of blocks from all over it."""
    carried: Literal["made", "used"] | None = None
    """Set for a temporary file, which is in the image: whether the job made it or found it."""
    working: bool = False
    """It is carried only because the job's working folder is inside a temporary one."""

    @property
    def role(self) -> Role:
        return self.detail or self.use

    @property
    def name(self) -> str:
        """The path, for system calls."""
        return os.fsdecode(bytes.fromhex(self.raw) if self.raw else self.path.encode())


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
    owner: Owner | None = None
    """None where the job's keeper is of a release that did not record it."""
    imported: bool = False
    """It came from another cluster, so `user` is an admin's choice, which the image must be held to."""
    job: str = ""
    """Its name, by which its temporary files are known."""
    network: NetworkUse | None = None
    """None where the job's keeper is of a release that did not record it."""
    replica: Apart | None = None
    own_network: bool = False
    """It had a network namespace of its own, whose addresses and names are those in `host`."""
    pod: PodUse | None = None
    """Set where the node had verified its pod. The container's own files are then in the image."""

    @property
    def image_bytes(self) -> int:
        """About what its image takes on a node, without the GPU memory that ranksnap owns."""
        return self.memory_bytes + self.gpu.bytes + (self.pod.bytes if self.pod else 0)
