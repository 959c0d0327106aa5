"""The keeper's end of `ranksnap run`."""

import os
import signal
import socket
import threading
from collections.abc import Sequence
from contextlib import suppress

from ranksnap.model.job import Departure
from ranksnap.node.keeper.workload import Workload
from ranksnap.node.linux import processes, wire
from ranksnap.node.sandbox.init_protocol import LEADER
from ranksnap.node.state.run_protocol import Ended, Notice, Signal, Started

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
        with job.streams.writing:
            self._send(Started(kind="started", warning=warning, keeper=self._keeper), self._input)
        for fd in self._input:
            os.close(fd)
        if self._detach:
            self._connection.close()
        else:
            self._listen(job)

    def take_over(self, job: Workload, *, evicted: bool) -> None:
        """For a `run` that was attached to a keeper which has died."""
        self.attached, self.evicted = True, evicted
        job.streams.go_on(self._connection)
        self._listen(job)

    def _listen(self, job: Workload) -> None:
        threading.Thread(target=self._forward_signals, args=(job,), daemon=True).start()

    def report_end(self, reason: Departure, exit_code: int | None) -> None:
        self._send(Ended(kind="ended", exit=_EXIT_CODES.get(reason, exit_code or 0), reason=reason))

    def report_failure(self, error: str) -> None:
        self._send(wire.Failed(kind="error", error=error))

    def _send(self, message: Notice, fds: Sequence[int] = ()) -> None:
        with suppress(OSError):
            wire.send_json(self._connection, message, fds)

    def _forward_signals(self, job: Workload) -> None:
        with suppress(ValueError, KeyError, TypeError):
            while frame := wire.peek(self._connection, limit=64):
                # In one call, so that a successor finds no half of a frame.
                self._connection.recv(wire.HEADER.size + len(frame.data))
                sent: Signal = frame.json()
                number = signal.Signals(sent["signal"])
                if number == signal.SIGTERM and "unsaved" in sent:
                    self.evicted = True
                    job.changed()
                processes.send_signal(_receiver(job.namespaces.init, number in _FROM_TERMINALS), number)
        job.end("killed")  # `run` stands for the job, so killing it kills the job


def _receiver(init: int, whole_group: bool) -> list[int]:
    """The command is tini's oldest child, and leads a process group. Init has other children than tini."""
    if not (tini := _children(init).get(LEADER)):
        return []
    if not (below := _children(tini)):
        return [tini]  # It has yet to start the command, and will pass the signal on.
    return [-below[min(below)] if whole_group else below[min(below)]]


def _children(parent: int) -> dict[int, int]:
    """Their pids, by their numbers in the job. Unlike the kernel's order of them, those outlast a restore."""
    statuses = {pid: processes.read_status(pid) for pid in processes.children(parent)}
    return {processes.inner_pid(status): pid for pid, status in statuses.items() if "NSpid" in status}
