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
    def __init__(self, connection: socket.socket, keeper: str, *, detach: bool) -> None:
        self._connection = connection
        self._keeper = keeper
        self._detach = detach
        self._input: list[int] = []
        self.attached = False
        self.evicted = False
        """The job was told to end without the checkpoint that it was due, so even 0 does not mean done."""
        connection.setblocking(True)

    def take_streams(self, job: Workload) -> None:
        if not self._detach:
            self._input = [job.streams.attach(self._connection)]

    def attach(self, job: Workload, warning: str | None = None) -> None:
        """`run` gets the job's standard input itself, so a job that never reads it still gets signals."""
        self.attached = True
        with job.streams.between_writes(), suppress(ConnectionError):
            wire.send_json(self._connection, {"warning": warning, "keeper": self._keeper}, self._input)
        for fd in self._input:
            os.close(fd)
        if self._detach:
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
                self.evicted |= number == signal.SIGTERM and "unsaved" in frame.json()
                for command in job.pids()[1:2]:  # tini's first child, which leads a process group
                    processes.send_signal([-command if number in _FROM_TERMINALS else command], number)
        job.end("killed")  # `run` stands for the job, so killing it kills the job
