"""Keeps the kernel from giving up on a paused job's TCP connections.

Their peers are silent while TCP is locked. Keepalive probes, or a limit on data that waits to be sent,
would take that for death: with Dask's options, after 30 seconds. So both are off for the pause, and in the
image, whose notes turn them on again once a restore has unlocked TCP.
"""

import socket
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import NamedTuple

from ranksnap.model.process import Process
from ranksnap.node.criu.dropped import options
from ranksnap.node.criu.dropped.notes import SocketOption
from ranksnap.node.linux import processes, tcp

_OPTIONS = ((socket.SOL_SOCKET, socket.SO_KEEPALIVE), (socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT))
_OFF = bytes(4)


class Timeout(NamedTuple):
    pid: int
    """The rank's, on the node."""
    link: str
    option: SocketOption


def find(frozen: Sequence[Process]) -> list[Timeout]:
    holders = {
        inode: (rank, fd) for rank in frozen for inode, fd in processes.socket_inodes(rank.pid).items()
    }
    connections = (e.inode for e in (tcp.table() if holders else ()) if e.state != tcp.LISTEN)
    return [found for inode in holders.keys() & connections for found in _of(inode, *holders[inode])]


def _of(inode: int, rank: Process, fd: int) -> Iterator[Timeout]:
    with suppress(OSError), processes.borrowed_socket(rank.pid, fd) as sock:  # the dump reports a dead rank
        for level, name in _OPTIONS:
            if (value := sock.getsockopt(level, name, len(_OFF))) != _OFF:
                option = SocketOption(pid=rank.job_pid, fd=fd, level=level, name=name, value=value.hex())
                yield Timeout(rank.pid, f"socket:[{inode}]", option)


def suspend(timeouts: Sequence[Timeout]) -> None:
    for pid, link, option in timeouts:
        options.set_on(pid, link, option.replace(value=_OFF.hex()))


def resume(timeouts: Sequence[Timeout]) -> None:
    for timeout in timeouts:
        options.set_on(*timeout)
