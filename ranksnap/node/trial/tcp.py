"""Messages over TCP."""

import socket
import struct
from contextlib import suppress

from ranksnap.node.trial.echo import MESSAGE, Echoed
from ranksnap.node.trial.exercise import Pace, pace
from ranksnap.node.trial.pattern import BLOCK, Pattern

_HEADER = struct.Struct("!II")
"""How many bytes follow, and how many of them are to come back."""


class TcpLink(Echoed):
    def __init__(self, connection: socket.socket, pattern: Pattern) -> None:
        super().__init__(pattern)
        self._connection = connection

    def measure(self) -> Pace:
        self.inspect()
        block = _HEADER.pack(BLOCK, 0) + bytes(BLOCK)

        def touch() -> None:
            self._send(0, b"\0")
            _read(self._connection, 1)

        def move(count: int) -> None:
            for _ in range(count):
                self._connection.sendall(block)
            touch()

        return pace(move, BLOCK, touch)

    def close(self) -> None:
        self._connection.close()

    def _send(self, number: int, message: bytes) -> None:
        self._connection.sendall(_HEADER.pack(len(message), len(message)) + message)

    def _receive(self, number: int) -> bytes:
        return _read(self._connection, MESSAGE)


def echo(connection: socket.socket) -> None:
    """Until the connection ends, which the sender then reports."""
    room = memoryview(bytearray(BLOCK))
    with suppress(OSError):
        while True:
            size, back = _HEADER.unpack(_read(connection, _HEADER.size))
            if size > BLOCK or back > size:
                return
            _fill(connection, room[:size])
            connection.sendall(room[:back])


def _read(connection: socket.socket, size: int) -> bytes:
    _fill(connection, room := memoryview(bytearray(size)))
    return bytes(room)


def _fill(connection: socket.socket, room: memoryview) -> None:
    while room:
        if not (count := connection.recv_into(room)):
            raise ConnectionError("the peer closed the connection")
        room = room[count:]
