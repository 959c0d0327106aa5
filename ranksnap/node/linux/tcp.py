"""The TCP sockets of this thread's network namespace, and which of them are a job's."""

import errno
import socket
import struct
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from ipaddress import IPv6Address, ip_address
from pathlib import Path
from typing import NamedTuple

from ranksnap.model.errors import StepError
from ranksnap.model.host import Endpoint, TcpSocket
from ranksnap.node.linux import processes

ESTABLISHED, SYN_SENT, SYN_RECV, FIN_WAIT1 = 1, 2, 3, 4
CLOSE, CLOSE_WAIT, LAST_ACK, LISTEN, CLOSING = 7, 8, 9, 10, 11
_LINGER_SECONDS = 65


class Entry(NamedTuple):
    """A row of the kernel's table. The inode is 0 for a connection that no process holds."""

    local: str
    peer: str
    state: int
    unread: int
    inode: int

    @property
    def port(self) -> int:
        return int(self.local.rpartition(":")[2], 16)

    def socket(self) -> TcpSocket:
        return describe(_endpoint(self.local), _endpoint(self.peer), self.state)


def describe(local: Endpoint, peer: Endpoint, state: int) -> TcpSocket:
    return TcpSocket(
        local=local,
        peer=None if state == LISTEN else peer,
        connecting=state == SYN_SENT,
        peer_closed=state in (CLOSE, CLOSE_WAIT, LAST_ACK, CLOSING),
    )


def ip_of(words: Sequence[int]) -> str:
    """The kernel's tables and CRIU's images both hold an address as 32-bit words in host order."""
    address = ip_address(struct.pack(f"={len(words)}I", *words))
    return str(address.ipv4_mapped or address if isinstance(address, IPv6Address) else address)


def _endpoint(text: str) -> Endpoint:
    address, port = text.split(":")
    words = [int(address[at : at + 8], 16) for at in range(0, len(address), 8)]
    return Endpoint(ip=ip_of(words), port=int(port, 16))


def table(protocol: str = "tcp") -> Iterator[Entry]:
    """UDP's has the same columns."""
    for path in (Path(f"/proc/thread-self/net/{protocol}{version}") for version in ("", "6")):
        for line in path.read_text().splitlines()[1:] if path.exists() else ():
            row = line.split()
            yield Entry(row[1], row[2], int(row[3], 16), int(row[4].partition(":")[2], 16), int(row[9]))


def held_by(pids: Iterable[int]) -> list[Entry]:
    inodes = {inode for pid in pids for inode in processes.socket_inodes(pid)}
    return [entry for entry in table() if entry.inode in inodes] if inodes else []


def unaccepted(held: Sequence[Entry]) -> list[Endpoint]:
    """The listeners with a connection that has not been accepted, which an image would lose."""
    listeners = {entry.inode: entry.port for entry in held if entry.state == LISTEN}
    if not listeners:
        return []
    return [
        _endpoint(entry.local)
        for entry in table()
        if (entry.inode in listeners and entry.unread)
        or (entry.state == SYN_RECV and entry.port in listeners.values())
    ]


def closing() -> tuple[TcpSocket, ...]:
    """Connections that their process has closed, and whose last data the kernel has yet to deliver."""
    return tuple(e.socket() for e in table() if not e.inode and e.state in (FIN_WAIT1, LAST_ACK, CLOSING))


def wait_until_free(listeners: Iterable[Endpoint]) -> None:
    """Closed connections can hold a port for a minute after their job has exited."""
    deadline = time.monotonic() + _LINGER_SECONDS
    for listener in listeners:
        with socket.socket(socket.AF_INET6 if ":" in listener.ip else socket.AF_INET) as trial:
            trial.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            while True:
                try:
                    trial.bind((listener.ip, listener.port))
                    break
                except OSError as error:
                    if error.errno != errno.EADDRINUSE or time.monotonic() > deadline:
                        raise StepError(f"the job cannot listen at {listener}: {error.strerror}") from None
                time.sleep(0.2)


def abort_on_close(pids: Iterable[int]) -> None:
    """Makes these processes' connections vanish when they die.

    A connection that closes politely outlives its process. It would keep its ports from a restore,
    and its FIN could reach the restored peer.
    """
    for pid in pids:
        for fd in processes.socket_inodes(pid).values():
            with suppress(OSError), processes.borrowed_socket(pid, fd) as sock:
                sock.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
