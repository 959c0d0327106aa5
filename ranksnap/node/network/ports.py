"""Keeps ports from the kernel's choice, and finds others for those that are in use."""

import errno
import socket
from collections.abc import Collection, Iterable
from contextlib import suppress
from functools import cache
from pathlib import Path

from ranksnap.model.errors import StepError
from ranksnap.model.whereabouts import Port, Protocol, Swap

_KINDS = {"tcp": socket.SOCK_STREAM, "udp": socket.SOCK_DGRAM}
_BATCH = 200
_DISCARD_PORT = 9
_SO_SNDBUFFORCE, _ROOM = 32, 1 << 22


class Reservations:
    """Sockets that are bound and do nothing. A `bind` by number with SO_REUSEADDR is let through.

    There can be thousands, so they wait in the queue of one Unix socket, and take only its descriptor.
    """

    def __init__(self) -> None:
        self._sender, self._queue = socket.socketpair(type=socket.SOCK_SEQPACKET)
        self._sender.setblocking(False)
        with suppress(PermissionError):
            self._sender.setsockopt(socket.SOL_SOCKET, _SO_SNDBUFFORCE, _ROOM)
        self._fresh: list[socket.socket] = []

    def reserve(self, protocol: Protocol, port: int) -> int | None:
        """The port, which the kernel chooses if it is 0. None if it is in use."""
        sock = socket.socket(_family(), _KINDS[protocol])
        try:
            if sock.family == socket.AF_INET6:
                sock.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY, 0)
            # For TCP it passes over connections that have ended. For UDP it would share a port in use.
            sock.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, protocol == "tcp" and port != 0)
            sock.bind(("", port))
        except OSError as error:
            sock.close()
            if error.errno == errno.EADDRINUSE:
                return None
            raise
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        bound: int = sock.getsockname()[1]
        self.keep(sock)
        return bound

    def withhold(self, protocol: Protocol, port: int, ips: Iterable[str]) -> None:
        """Keeps the kernel from choosing the port at those addresses, and leaves it free for a restore.

        A UDP socket that is only bound passes for a service, and takes a restored socket's datagrams.
        So these are connected, which ties each to one address.
        """
        if protocol == "tcp":
            self.reserve(protocol, port)
            return
        for ip in ips:
            sock = socket.socket(socket.AF_INET6 if ":" in ip else socket.AF_INET, socket.SOCK_DGRAM)
            try:
                sock.bind((ip, port))
                sock.connect((ip, _DISCARD_PORT))  # sends nothing
            except OSError as error:
                sock.close()
                if error.errno in (errno.EADDRINUSE, errno.EADDRNOTAVAIL):
                    continue
                raise
            sock.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            self.keep(sock)

    def keep(self, sock: socket.socket) -> None:
        self._fresh.append(sock)
        if len(self._fresh) == _BATCH:
            self._put_away()

    def seal(self) -> int:
        """The ports are kept until this descriptor is closed."""
        self._put_away()
        self._sender.close()
        return self._queue.detach()

    def _put_away(self) -> None:
        if self._fresh:
            socket.send_fds(self._sender, [b"."], [sock.fileno() for sock in self._fresh])
        while self._fresh:
            self._fresh.pop().close()


@cache
def _family() -> int:
    return socket.AF_INET6 if socket.has_dualstack_ipv6() else socket.AF_INET


def drawable(ports: Iterable[Port]) -> list[Port]:
    """Those that the kernel might choose."""
    low, high = map(int, Path("/proc/sys/net/ipv4/ip_local_port_range").read_text().split())
    return [port for port in ports if low <= port[1] <= high]


def swap_out(held: Reservations, busy: Iterable[Port], avoided: Collection[Port]) -> tuple[Swap, ...]:
    swaps = []
    for protocol, port in busy:
        while (other := held.reserve(protocol, 0)) and (protocol, other) in avoided:
            pass
        if not other:
            raise StepError(f"the node has no {protocol.upper()} port left. Widen ip_local_port_range.")
        swaps.append(Swap(protocol=protocol, ports=(port, other)))
    return tuple(swaps)
