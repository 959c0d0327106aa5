"""The options that CRIU does not save, and datagram sockets that lead to a service of the node."""

import socket
import struct
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cache, partial

from ranksnap.node import processes, tcp
from ranksnap.node.criu_folder import CriuFolder, Holder
from ranksnap.node.dropped.notes import Held, Repair, SocketOption
from ranksnap.node.tracing import Puppet

_EXTERNAL = 1
_LONGEST = 16
_SOL_NETLINK = 270
# Python has no names for most of these. Each row's comment gives them in order.
_ANY = {
    socket.SOL_SOCKET: (29, 35, 37, 42, 46, 47)
}  # TIMESTAMP, ~NS, ~ING, PEEK_OFF, BUSY_POLL, MAX_PACING_RATE
_IPV4 = {socket.IPPROTO_IP: (10, 11, 12, 13, 19, 20, 24)}
"""MTU_DISCOVER, RECVERR, RECVTTL, RECVTOS, TRANSPARENT, RECVORIGDSTADDR, BIND_ADDRESS_NO_PORT."""
_IPV6 = {socket.IPPROTO_IPV6: (16, 23, 25, 51, 62, 66, 67)}
"""UNICAST_HOPS, MTU_DISCOVER, RECVERR, RECVHOPLIMIT, DONTFRAG, RECVTCLASS, TCLASS."""
_TCP = {socket.IPPROTO_TCP: (7, 8, 9, 13, 18, 23, 25, 36)}
"""SYNCNT, LINGER2, DEFER_ACCEPT, CONGESTION, USER_TIMEOUT, FASTOPEN, NOTSENT_LOWAT, INQ."""
_DATAGRAMS = {socket.IPPROTO_UDP: (103, 104), socket.IPPROTO_IP: (32, 33, 34), socket.IPPROTO_IPV6: (18, 19)}
"""SEGMENT, GRO; MULTICAST_IF, MULTICAST_TTL, MULTICAST_LOOP; MULTICAST_HOPS, MULTICAST_LOOP."""
_NETLINK = {_SOL_NETLINK: (3, 4, 5, 10, 11, 12)}
"""PKTINFO, BROADCAST_ERROR, NO_ENOBUFS, CAP_ACK, EXT_ACK, GET_STRICT_CHK."""


def options(held: Held) -> Iterator[SocketOption]:
    """Those in which a socket differs from a new one."""
    for rank, fd in {link: (rank, fd) for rank, fd, link in held if link.startswith("socket:")}.values():
        with processes.borrowed_socket(rank.pid, fd) as sock:
            for (level, name), default in _defaults(sock.family, sock.type == socket.SOCK_STREAM).items():
                if (value := _get(sock, level, name)) and value != default:
                    yield SocketOption(pid=rank.job_pid, fd=fd, level=level, name=name, value=value.hex())


@cache
def _defaults(family: int, stream: bool) -> dict[tuple[int, int], bytes]:
    internet = family in (socket.AF_INET, socket.AF_INET6)
    tables = [_ANY, *((_IPV4, _IPV6, _TCP if stream else _DATAGRAMS) if internet else (_NETLINK,))]
    wanted = [(level, name) for table in tables for level, names in table.items() for name in names]
    with socket.socket(family, socket.SOCK_STREAM if stream else socket.SOCK_DGRAM) as new:
        return {option: value for option in wanted if (value := _get(new, *option))}


def _get(sock: socket.socket, level: int, name: int) -> bytes | None:
    try:
        return sock.getsockopt(level, name, _LONGEST)
    except OSError:  # it is not for this kind of socket
        return None


def set_options(noted: Sequence[SocketOption]) -> Repair:
    def repair(pids: Mapping[int, int]) -> None:
        for option in noted:
            # This node may lack a congestion control or an address, and that is not worth the job.
            with suppress(OSError), processes.borrowed_socket(pids[option.pid], option.fd) as sock:
                sock.setsockopt(option.level, option.name, bytes.fromhex(option.value))

    return repair


def put_off_outside_peers(images: CriuFolder) -> Iterator[Repair]:
    """Such as syslog's. CRIU would connect as root, and give up where the service is missing."""
    sockets = [entry.usk for entry in images.of_kind("usk")]
    outside = {sock.ino: sock for sock in sockets if sock.uflags & _EXTERNAL}
    for sock in sockets:
        if sock.peer in outside:
            for holder in images.holders[sock.id][:1]:
                yield partial(_connect, holder, outside[sock.peer].name)
            sock.peer, sock.state = 0, tcp.CLOSE
    gone = {sock.id for sock in outside.values()}
    images.files[:] = [entry for entry in images.files if entry.id not in gone]


def _connect(holder: Holder, name: bytes, pids: Mapping[int, int]) -> None:
    """If nothing listens there, the job's next send fails, as when the service has been restarted."""
    address = struct.pack("H", socket.AF_UNIX) + name
    with Puppet.of(pids[holder.pid]) as process, process.holding(address) as copy, suppress(OSError):
        process.call("connect", holder.fd, copy, len(address))
