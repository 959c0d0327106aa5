"""The agent's connections to a keeper. They outlive it, and its successor answers them."""

import socket
from contextlib import suppress

from ranksnap.model.errors import StepError
from ranksnap.node.linux import wire

_MOST_LEFT_IN_PLACE = 64 << 10
_TAKEN = (socket.SOL_SOCKET, socket.SO_KEEPALIVE)
"""An option that does nothing on a Unix socket. It marks one whose request is no longer in it."""


def request_on(connection: socket.socket) -> bytes | None:
    """The request stays in the socket, for a successor to find, unless it is too large for that."""
    if connection.getsockopt(*_TAKEN):
        raise StepError("the job's keeper died, and another has taken over")
    if not (frame := wire.peek(connection, _MOST_LEFT_IN_PLACE)):
        connection.setsockopt(*_TAKEN, 1)
        frame = wire.receive(connection)
    return frame.data if frame else None


def answer(connection: socket.socket, reply: bytes) -> None:
    """Returns once the agent has hung up."""
    wire.send(connection, reply)
    while connection.recv(_MOST_LEFT_IN_PLACE):
        pass


def accepted_by(listener: socket.socket, fd: int) -> socket.socket | None:
    """For a descriptor of any kind."""
    with suppress(OSError):
        connection = socket.socket(fileno=fd)
        if connection.family == socket.AF_UNIX and connection.getsockname() == listener.getsockname():
            return connection
        connection.detach()
    return None
