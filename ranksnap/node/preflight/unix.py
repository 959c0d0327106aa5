"""Unix sockets, and what waits in them."""

import array
import os
import select
import socket
from collections.abc import Iterator

from ranksnap.node import processes, tcp
from ranksnap.node.preflight.look import CLOSE_IT, SEE_LIMITS, Descriptor, Faults, Look, examine

_SO_PEEK_OFF, _SCM_PIDFD = 42, 4
_LONGEST, _ROOM_FOR_FDS = 1 << 18, 2048
_PEEK = socket.MSG_PEEK | socket.MSG_DONTWAIT | socket.MSG_CMSG_CLOEXEC
_READ_IT = f"Read it, {SEE_LIMITS}"


class Queues:
    """Peeks at unread messages, and adds the descriptors in them to the look.

    In a running job only a socket's first message is seen, since more would disturb the job's own peeks.
    """

    def __init__(self, look: Look) -> None:
        self._look = look
        self.held: set[int] = set()
        """The inodes of the job's sockets."""
        self.all_seen = True

    def faults(self) -> Faults:
        for held in self._look.descriptors:  # which grows meanwhile
            if held.link.startswith("socket:") and held.inode not in self.held:
                self.held.add(held.inode)
                if (entry := self._look.unix.get(held.inode)) and entry.state != tcp.LISTEN:
                    yield from examine(held.rank, held, self._of(held))

    def _of(self, held: Descriptor) -> Iterator[str]:
        entry, events = self._look.unix[held.inode], held.events()
        if events & select.POLLPRI:
            yield f"has unread urgent data ({held}), which would be lost. {_READ_IT}"
        elif entry.unread or (events == select.POLLIN and not entry.shut_down):
            with processes.borrowed_socket(held.pid, held.fd) as sock:
                yield from self._messages(held, sock)

    def _messages(self, held: Descriptor, sock: socket.socket) -> Iterator[str]:
        look, offset = self._look, sock.getsockopt(socket.SOL_SOCKET, _SO_PEEK_OFF)
        before, passing = len(look.descriptors), int(held.field("scm_fds"))
        if look.frozen and (passing or sock.type != socket.SOCK_STREAM):
            sock.setsockopt(socket.SOL_SOCKET, _SO_PEEK_OFF, 0)
            try:
                while (faults := self._peek(held, sock)) is not None:
                    yield from faults
            finally:
                sock.setsockopt(socket.SOL_SOCKET, _SO_PEEK_OFF, offset)
        elif offset < 0:
            yield from self._peek(held, sock) or ()
        self.all_seen &= len(look.descriptors) - before >= passing

    def _peek(self, held: Descriptor, sock: socket.socket) -> list[str] | None:
        """The faults of the next message, or None if there is none."""
        look, found = self._look, []
        try:
            data, extras, _, sender = sock.recvmsg(_LONGEST, _ROOM_FOR_FDS, _PEEK)
        except BlockingIOError:
            return None
        if not data and (sock.type == socket.SOCK_STREAM or look.unix[held.inode].shut_down):
            return None
        for _, kind, extra in extras:
            if kind != socket.SCM_RIGHTS:
                found.append(
                    f"has an unread message with credentials ({held}), which cannot be saved. {_READ_IT}"
                )
            for fd in array.array("i", extra) if kind in (socket.SCM_RIGHTS, _SCM_PIDFD) else ():
                look.callback(os.close, fd)
                look.descriptors.append(
                    Descriptor(held.rank, os.getpid(), fd, os.readlink(f"/proc/self/fd/{fd}"))
                )
        if not data:
            found.append(f"has an unread empty message ({held}), which would be lost. {_READ_IT}")
        if (
            sender
            and sock.type == socket.SOCK_DGRAM
            and not self._only_sender(held.inode, os.fsencode(sender))
        ):
            found.append(
                f"has an unread datagram ({held}), which would lose its sender's address. {_READ_IT}"
            )
        return found

    def _only_sender(self, inode: int, name: bytes) -> bool:
        """CRIU sends them all again through one of the sockets that are connected to the receiver."""
        names = {other.name.rstrip(b"\0") for other in self._look.unix.values() if other.peer == inode}
        return names == {name.rstrip(b"\0")}


def faults(look: Look, queues: Queues, held: Descriptor, sock: socket.socket) -> Iterator[str]:
    def inside(inode: int) -> bool:
        return inode in queues.held or inode in look.keepers_sockets or not queues.all_seen

    outside = f"has a Unix connection ({held}) that leads outside the job. {CLOSE_IT}"
    if not (entry := look.unix.get(held.inode)):
        yield f"has a Unix socket ({held}) of another network namespace. {CLOSE_IT}"
    elif entry.state == tcp.LISTEN:
        clients = [look.unix.get(client) if inside(client) else None for client in entry.waiting]
        if any(not client or client.unsent for client in clients):
            yield (
                f"has a Unix listener ({held}) where a connection is waiting to be accepted, and would be "
                f"lost. Accept it, {SEE_LIMITS}"
            )
    elif entry.peer and not inside(entry.peer):
        # A datagram socket is connected again by its peer's name, as syslog needs.
        peer = look.unix.get(entry.peer)
        if sock.type != socket.SOCK_DGRAM or not (peer and peer.name.startswith((b"/", b"\0"))):
            yield outside
    elif sock.type != socket.SOCK_DGRAM and entry.state == tcp.ESTABLISHED:
        waiting = (
            client for inode in queues.held if inode in look.unix for client in look.unix[inode].waiting
        )
        if not (entry.peer or entry.shut_down or held.inode in waiting):
            yield outside
