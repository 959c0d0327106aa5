"""Frames on the Unix sockets between `run`, the agent, a keeper and its init. Standard library only."""

import json
import os
import socket
import struct
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, Literal, NamedTuple, TypedDict

MESSAGE, STDOUT, STDERR = 0, 1, 2
STOP = 3
"""The kind of a request to the agent for a checkpoint that stops a job."""
REHEARSAL = 4
"""The kind of the orders for one, to the fork server."""
TICKET = 9
"""The kind of a request to the agent for a ticket."""
HEADER = struct.Struct("!BI")
"""The frame's kind, and the length of what follows."""
MAX_FRAME = 256 << 20
MOST_FDS = 32


class Frame(NamedTuple):
    kind: int
    data: bytes
    fds: list[int]

    def json(self) -> Any:
        return json.loads(self.data)

    def tagged(self, older: Mapping[str, str]) -> object:
        """An earlier release sends no `kind`. `older` gives it by a key that only such a message has."""
        message = self.json()
        return {"kind": next((kind for key, kind in older.items() if key in message), "done")} | message


class Failed(TypedDict):
    kind: Literal["error"]
    error: str


def send(sock: socket.socket, data: bytes, kind: int = MESSAGE, fds: Sequence[int] = ()) -> None:
    frame = HEADER.pack(kind, len(data)) + data
    sent = socket.send_fds(sock, [frame], fds) if fds else 0
    if sent < len(frame):
        sock.sendall(frame[sent:])


def send_json(sock: socket.socket, message: object, fds: Sequence[int] = ()) -> None:
    send(sock, json.dumps(message).encode(), fds=fds)


def offer_json(sock: socket.socket, message: object) -> None:
    """For the agent, which no caller may hold up: one that has gone, or does not read, goes without."""
    data = json.dumps(message).encode()
    with suppress(OSError):
        sock.send(HEADER.pack(MESSAGE, len(data)) + data, socket.MSG_DONTWAIT)


def receive(sock: socket.socket, limit: int = MAX_FRAME, *, with_fds: bool = False) -> Frame | None:
    """The next frame, or None once the other end is gone."""
    try:
        start, fds, _, _ = socket.recv_fds(sock, HEADER.size, MOST_FDS if with_fds else 0)
        for fd in fds:
            os.set_inheritable(fd, False)
        kind, size = HEADER.unpack(start + _read(sock, HEADER.size - len(start)))
        if size > limit:
            raise ValueError(f"a request of {size} bytes is over the limit of {limit}")
        return Frame(kind, _read(sock, size), fds)
    except (EOFError, ConnectionError):
        return None


def peek(sock: socket.socket, limit: int) -> Frame | None:
    """Waits for the next frame, and leaves it in the socket. None unless it came whole, within the limit."""
    with suppress(ConnectionError, struct.error):
        start = sock.recv(HEADER.size + limit, socket.MSG_PEEK)
        kind, size = HEADER.unpack_from(start)
        if len(data := start[HEADER.size : HEADER.size + size]) == size:
            return Frame(kind, data, [])
    return None


def _read(sock: socket.socket, size: int) -> bytes:
    data = bytearray()
    while len(data) < size:
        if not (piece := sock.recv(size - len(data))):
            raise EOFError
        data += piece
    return bytes(data)


@contextmanager
def short_path(path: Path) -> Iterator[str]:
    """A name for a socket that fits in `sun_path`, however deep its folder is."""
    folder = os.open(path.parent, os.O_PATH | os.O_DIRECTORY)
    try:
        yield f"/proc/self/fd/{folder}/{path.name}"
    finally:
        os.close(folder)


def listen(path: Path, mode: int) -> socket.socket:
    path.unlink(missing_ok=True)
    sock = socket.socket(socket.AF_UNIX)
    with short_path(path) as name:
        sock.bind(name)
    path.chmod(mode)
    sock.listen(128)
    return sock


def connect(path: Path) -> socket.socket:
    sock = socket.socket(socket.AF_UNIX)
    try:
        with short_path(path) as name:
            sock.connect(name)
    except OSError:
        sock.close()
        raise
    return sock
