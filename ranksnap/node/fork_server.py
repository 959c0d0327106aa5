"""Keepers are forked from one process that has already loaded their code.

Loading it takes half a second, which would otherwise be part of every restore.
"""

import gc
import os
import signal
import socket
import subprocess
import sys
import threading
from contextlib import suppress

from ranksnap.model.record import Record
from ranksnap.node import wire
from ranksnap.node.job_folder import JobFolder
from ranksnap.node.keeper_protocol import Orders

_DESCRIPTORS = ("listener", "handle")


class ForkServer:
    """The agent's end. The server ends with the agent, and its keepers do not."""

    def __init__(self) -> None:
        self._socket: socket.socket | None = None

    def start(self) -> socket.socket:
        if self._socket is None:
            self._socket, theirs = socket.socketpair()
            with theirs:
                command = [sys.executable, "-m", "ranksnap.node.keeper"]
                server = subprocess.Popen(command, stdin=theirs.fileno(), cwd="/", start_new_session=True)
            threading.Thread(target=server.wait, daemon=True).start()
        return self._socket

    def spawn(self, orders: Orders) -> None:
        """The orders go by a socket, because the job's environment holds secrets."""
        data = orders.model_dump_json().encode()
        fds = [fd for name in _DESCRIPTORS if (fd := getattr(orders, name)) is not None]
        try:
            wire.send(self.start(), data, fds=fds)
        except ConnectionError:
            self.start().close()
            self._socket = None
            wire.send(self.start(), data, fds=fds)


def serve() -> Orders:
    """Returns only in a new keeper."""
    _build_validators(Record)
    gc.freeze()  # or each keeper's collector would copy the pages that they share
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    agent = socket.socket(fileno=sys.stdin.fileno())
    while frame := wire.receive(agent, with_fds=True):
        with suppress(OSError):  # whoever waits for that keeper sees its sockets close
            if os.fork() == 0:
                agent.detach()
                break
        for fd in frame.fds:
            os.close(fd)
    else:
        sys.exit()
    os.setsid()
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    orders = Orders.model_validate_json(frame.data)
    with open(os.devnull) as nothing, JobFolder.of(orders.stay.keeper).keeper_log.open("ab") as log:
        for number, file in enumerate((nothing, log, log)):
            os.dup2(file.fileno(), number)
    return orders.model_copy(update=dict(zip(_DESCRIPTORS, frame.fds, strict=False)))


def _build_validators(kind: type[Record]) -> None:
    for subclass in kind.__subclasses__():
        subclass.model_rebuild()
        _build_validators(subclass)
