"""The programs that a keeper was running when it died. A signal to CRIU or a GPU call can destroy the job."""

import os
import signal
import time
from collections.abc import Iterable
from contextlib import suppress

from ranksnap.model.errors import StepError
from ranksnap.node.gpu import holders
from ranksnap.node.keeper.workload import Workload
from ranksnap.node.linux import processes


class Orphans:
    def __init__(self, job: Workload, pids: Iterable[int], gpu_call_seconds: float) -> None:
        """Kills the holders. Only the keeper that started one could have made its copy count."""
        self._job = job
        self._deadline = time.monotonic() + gpu_call_seconds
        self._pidfds: dict[int, int] = {}
        self._holders: set[int] = set()
        for pid in set(pids) - {job.namespaces.init}:
            with suppress(ProcessLookupError):
                self._pidfds[pid] = os.pidfd_open(pid)
                if holders.PROGRAM.encode() in processes.read(pid, "cmdline").split(b"\0"):
                    self._holders.add(pid)
                    signal.pidfd_send_signal(self._pidfds[pid], signal.SIGKILL)

    def outwait(self) -> None:
        """A GPU call that takes too long holds up only its own rank, as it would have for its own keeper."""
        while self._pidfds:
            pid, pidfd = self._pidfds.popitem()
            if not processes.ends_within(pidfd, self._deadline - time.monotonic()):
                if self._job.gpus.adopt_call(pid, pidfd):
                    continue
                processes.ends_within(pidfd, 0 if pid in self._holders else None)
            os.close(pidfd)
        with suppress(OSError, StepError):  # the job has ended
            self._job.gate.note_crowded(False)
