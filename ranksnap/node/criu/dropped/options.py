"""The socket options that CRIU does not save."""

import os
import socket
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cache

from ranksnap.node.criu.dropped.notes import Held, SocketOption, distinct_sockets
from ranksnap.node.linux import processes

_LONGEST = 16
_SOL_NETLINK = 270
# Python has no names for most of these. Each row's comment gives them in order.
_ANY = {socket.SOL_SOCKET: (29, 35, 37, 42, 46, 47)}
"""TIMESTAMP, TIMESTAMPNS, TIMESTAMPING, PEEK_OFF, BUSY_POLL, MAX_PACING_RATE."""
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


def changed(held: Held) -> Iterator[SocketOption]:
    """Those in which a socket differs from a new one."""
    for rank, fd in distinct_sockets(held):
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


def set_options(noted: Sequence[SocketOption], pids: Mapping[int, int]) -> Callable[[], None]:
    """Returns the call that sets them, for when TCP is unlocked: before, a timeout would end a connection.

    A rank with a GPU runs by then, and may have put another socket in one's place.
    """
    sockets = [(option, os.readlink(f"/proc/{pids[option.pid]}/fd/{option.fd}")) for option in noted]

    def set_all() -> None:
        for option, link in sockets:
            set_on(pids[option.pid], link, option)

    return set_all


def set_on(pid: int, link: str, option: SocketOption) -> None:
    """Unless the descriptor no longer leads to that socket."""
    # This node may lack a congestion control or an address, and that is not worth the job.
    with suppress(OSError), processes.borrowed_socket(pid, option.fd) as sock:
        if os.readlink(f"/proc/self/fd/{sock.fileno()}") == link:
            sock.setsockopt(option.level, option.name, bytes.fromhex(option.value))
