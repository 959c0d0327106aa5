"""Carries connections from the hub's address to the same ports on this machine's loopback.

python -m ranksnap.lab.relay HUB_PID ADDRESS PORT...
"""

import signal
import socket
import sys
import threading
from collections.abc import Callable
from contextlib import suppress

from ranksnap.node.linux import syscalls


def tcp_socket_beside(pid: int) -> socket.socket:
    """In that process's network namespace. It stays there, wherever it is used."""
    with open("/proc/thread-self/ns/net", "rb") as ours, open(f"/proc/{pid}/ns/net", "rb") as theirs:
        syscalls.setns(theirs.fileno(), syscalls.CLONE_NEWNET)
        try:
            made = socket.socket()
        finally:
            syscalls.setns(ours.fileno(), syscalls.CLONE_NEWNET)
    made.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return made


def _spawn(work: Callable[..., None], *args: object) -> threading.Thread:
    thread = threading.Thread(target=work, args=args, daemon=True)
    thread.start()
    return thread


def _copy(source: socket.socket, sink: socket.socket) -> None:
    how = socket.SHUT_WR
    try:
        while data := source.recv(1 << 18):
            sink.sendall(data)
    except OSError:
        how = socket.SHUT_RDWR
    with suppress(OSError):
        sink.shutdown(how)


def serve(listener: socket.socket, new_socket: Callable[[], socket.socket], target: tuple[str, int]) -> None:
    """Carries each connection to `target`, in the background."""

    def carry(caller: socket.socket) -> None:
        with caller, suppress(OSError), new_socket() as service:
            for end in (caller, service):
                end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            service.connect(target)
            answers = _spawn(_copy, service, caller)
            _copy(caller, service)
            answers.join()

    def accept() -> None:
        while True:
            with suppress(ConnectionError):
                _spawn(carry, listener.accept()[0])

    _spawn(accept)


def main(hub: str, address: str, *ports: str) -> None:
    for port in map(int, ports):
        listener = tcp_socket_beside(int(hub))
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind((address, port))
        listener.listen(socket.SOMAXCONN)
        serve(listener, socket.socket, ("127.0.0.1", port))
    signal.pause()


if __name__ == "__main__":
    main(*sys.argv[1:])
