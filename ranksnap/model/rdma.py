"""What nodes tell each other about a job's RDMA state. `docs/rdma.md` explains the exchange.

An *address* is a GID as 32 hex digits, or a LID in decimal. A *virtual* id is the one that the
application first saw. Every node receives every node's records, so long lists of numbers are packed
into strings by `ranksnap.node.ranks.rdma.packing`.
"""

from collections.abc import Iterable, Iterator, Mapping
from typing import Literal, Self

from pydantic import Field

from ranksnap.model.record import Record


class RdmaDevice(Record):
    name: str
    port: int = 1
    gid_index: int = 0
    netdev: str | None = None


class RdmaNeed(Record):
    """What a port must have, to stand in for one of the job's."""

    kind: Literal["port", "gid", "partition"]
    port: int
    value: str
    """The link layer; the GID's type and family; the partition's key."""

    @classmethod
    def partition(cls, port: int, key: int) -> Self:
        return cls(kind="partition", port=port, value=f"{key:#06x}")

    def __str__(self) -> str:
        what = {"port": "an active {} link", "gid": "a GID for {}", "partition": "the partition key {}"}
        return f"{what[self.kind].format(self.value)} on port {self.port}"


class RdmaUse(Record):
    devices: tuple[RdmaDevice, ...] = ()
    problems: tuple[str, ...] = ()
    """Reasons to refuse a checkpoint."""
    warnings: tuple[str, ...] = ()
    gpu_memory: bool = False
    needs: dict[str, tuple[RdmaNeed, ...]] = Field(default_factory=dict)
    """For each device that the job has open, by the job's name for it."""
    lids: dict[str, int] = Field(default_factory=dict)
    """Of the ports that it has connections on, as the job knows them."""


def shared_lids(ports: Iterable[tuple[str, int]]) -> Iterator[str]:
    """A LID is all that a connection says of its peer, and separate fabrics give out the same ones."""
    first: dict[int, str] = {}
    for port, lid in ports:
        if lid in first:
            yield f"{first[lid]} and {port} both have the LID {lid}"
        first.setdefault(lid, port)


def lid_problem(uses: Mapping[str, RdmaUse]) -> str | None:
    """`uses` are by node."""
    ports = ((f"{port} on {node}", lid) for node, use in uses.items() for port, lid in use.lids.items())
    if not (shared := next(shared_lids(ports), None)):
        return None
    return (
        f"{shared}, so the job's connections to them cannot be told apart. Keep the job on one InfiniBand "
        "fabric (NCCL_IB_HCA, UCX_NET_DEVICES), or give each fabric its own range of LIDs."
    )


class DrainReport(Record):
    ranks: int = 0
    """How many of the node's processes use verbs."""
    gpu_memory: bool = False
    """If any node has it, all must `connect` before they `release`, in a rollback too."""
    sent: tuple[tuple[str, str], ...] = ()
    """For each peer's virtual address, packed rows: its QP, our QP, messages that took a receive."""


class AdapterIds(Record):
    """The ids of one RDMA device. An id that is not listed is its own real value."""

    adapter: int
    """Names the device for as long as the job lives, wherever the job moves."""
    addresses: tuple[tuple[str, str], ...] = ()
    """Virtual, real."""
    qps: str = ""
    """Packed rows: virtual, real."""
    keys: str = ""
    """Packed rows: virtual, real."""
    rendezvous: str = ""
    """Packed rows: virtual QP number, the port at which its rdma_cm connection is made again.

    A row whose numbers have their top bit set is of a listener that has had to take another port.
    """
    lids_in_use: tuple[int, ...] = ()
    """Virtual."""


class IdTable(Record):
    adapters: tuple[AdapterIds, ...] = ()
    changed: bool = False
    """Whether peers need this table to reach the node."""
