"""What has a port on this node, and whether that is in a job's way."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from ipaddress import ip_address

from ranksnap.model.whereabouts import Binding
from ranksnap.node.linux import processes, tcp


def table() -> dict[int, Binding]:
    """TCP's listeners, and UDP's sockets that take datagrams from anyone, by inode."""
    found = {entry.inode: ("tcp", entry) for entry in tcp.table() if entry.state == tcp.LISTEN}
    found |= {entry.inode: ("udp", entry) for entry in tcp.table("udp") if entry.state == tcp.CLOSE}
    return {
        inode: Binding(protocol=protocol, ip=entry.socket().local.ip, port=entry.port)
        for inode, (protocol, entry) in found.items()
    }


def of_others(pids: Iterable[int]) -> list[Binding]:
    """One that the processes open or close meanwhile must not pass for another's, so it is read twice."""
    before = table()
    own = {inode for pid in pids for inode in processes.socket_inodes(pid)}
    return [binding for inode, binding in table().items() if inode in before and inode not in own]


def in_the_way(
    wanted: Sequence[Binding], moves: Mapping[str, str], leaving: Iterable[int]
) -> Iterator[Binding]:
    """Those of the `wanted` that another process has, which is not among the `leaving`."""
    taken: dict[tuple[str, int], list[str]] = {}
    for other in of_others(leaving) if wanted else ():
        taken.setdefault((other.protocol, other.port), []).append(other.ip)
    for binding in wanted:
        ip = moves.get(binding.ip, binding.ip)
        others = taken.get((binding.protocol, binding.port), ())
        if any(other == ip or any(ip_address(x).is_unspecified for x in (ip, other)) for other in others):
            yield binding
