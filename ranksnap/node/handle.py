"""The keeper's end of `ranksnap run`."""

import os
import signal
import socket
import threading
from contextlib import suppress

from ranksnap.model.job import Departure
from ranksnap.node import processes, wire
from ranksnap.node.workload import Workload

_FROM_TERMINALS = (signal.SIGHUP, signal.SIGINT, signal.SIGQUIT)
_EXIT_CODES = {"stopped": os.EX_TEMPFAIL, "killed": 128 + signal.SIGKILL, "lost": 3}


class Handle:
    def __init__(self, connection: socket.socket) -> None:
        self._connection = connection
        connection.setblocking(True)

    def attach(self, job: Workload, *, detach: bool, warning: str | None) -> None:
        """`run` gets the job's standard input itself, so a job that never reads it still gets signals."""
        with suppress(ConnectionError):
            wire.send_json(self._connection, {"warning": warning}, [] if detach else [job.streams.input])
        job.streams.begin(None if detach else self._connection)
        if detach:
            self._connection.close()
        else:
            threading.Thread(target=self._forward_signals, args=(job,), daemon=True).start()

    def report_end(self, reason: Departure, exit_code: int | None) -> None:
        self._send({"exit": _EXIT_CODES.get(reason, exit_code), "reason": reason})

    def report_failure(self, error: str) -> None:
        self._send({"error": error})

    def _send(self, message: object) -> None:
        with suppress(OSError):
            wire.send_json(self._connection, message)

    def _forward_signals(self, job: Workload) -> None:
        with suppress(ValueError, KeyError, TypeError):
            while frame := wire.receive(self._connection, limit=64):
                number = signal.Signals(frame.json()["signal"])
                for command in job.pids()[1:2]:  # tini's first child, which leads a process group
                    processes.send_signal([-command if number in _FROM_TERMINALS else command], number)
        job.end("killed")  # `run` stands for the job, so killing it kills the job
