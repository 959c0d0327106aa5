"""The deputy: a keeper's parent, which starts another keeper if that one dies.

The two share one table of descriptors. So a keeper's death closes nothing: the job's init, `ranksnap run`
and the agent, which would each take a closed socket for the job's end, notice no more than a delay.
A descriptor that is closed is closed for both, so no object that owns one may be left to the collector here,
nor to the interpreter's exit in a keeper.
"""

import logging
import os
import signal
import time
from collections.abc import Callable
from contextlib import suppress

from ranksnap.node.gpu import descriptors
from ranksnap.node.keeper.memo import Slate
from ranksnap.node.linux import processes, syscalls

log = logging.getLogger("keeper")

MOST_SUCCESSORS = 5
"""In an hour."""
_HOUR = 3600.0
_REST_SECONDS = 0.2


class Deputy:
    def __init__(self) -> None:
        self.slate = Slate()
        self.descriptors = processes.own_descriptors()
        """Those that were open before the first keeper."""
        self.orphans: list[int] = []
        """What the dead keepers had started, and has not ended."""
        self.told_to_end = False
        """A keeper inherits the handler that sets this, until it has one of its own."""
        self._keeper = 0

    def run(self, keep: Callable[[], None]) -> None:
        """Runs `keep` in one keeper after another, until it returns in one. The job is gone afterwards."""
        syscalls.prctl(syscalls.PR_SET_CHILD_SUBREAPER, 1)
        syscalls.set_name("ranksnap-deputy")
        signal.signal(signal.SIGTERM, self._pass_on)
        deaths: list[float] = []
        while (code := self._attend(keep)) and self.slate.written:
            deaths = [*(death for death in deaths if time.monotonic() - death < _HOUR), time.monotonic()]
            if len(deaths) > MOST_SUCCESSORS:
                log.error("%d keepers have died within an hour, so the job is ended", len(deaths))
                break
            log.warning("the keeper died with status %d, and another takes over", code)
            time.sleep(_REST_SECONDS * (len(deaths) - 1))
            descriptors.allow_many()  # the keeper may have filled the table under a limit of its own
            self.orphans = processes.children(os.getpid())
        # Only then may the sockets close.
        for init in list(filter(_is_init, processes.children(os.getpid()))):
            os.kill(init, signal.SIGKILL)
            _reap_until(init)

    def _attend(self, keep: Callable[[], None]) -> int:
        try:
            self._keeper = syscalls.fork_sharing_descriptors()
        except OSError:
            log.exception("cannot start a keeper")
            return 1
        if not self._keeper:
            try:
                syscalls.set_name("ranksnap-keeper")
                keep()
                os._exit(0)  # without waiting for a GPU call that never returns
            except BaseException:
                log.exception("the keeper failed")
                os._exit(1)  # while the traceback still holds the keeper's sockets open
        if self.told_to_end:
            self._pass_on()
        code, self._keeper = _reap_until(self._keeper), 0
        return code

    def _pass_on(self, *_: object) -> None:
        self.told_to_end = True
        if self._keeper:
            with suppress(ProcessLookupError):
                os.kill(self._keeper, signal.SIGTERM)


def _is_init(pid: int) -> bool:
    return processes.inner_pid(processes.read_status(pid)) == 1


def _reap_until(pid: int) -> int:
    while (ended := os.wait())[0] != pid:
        pass
    return os.waitstatus_to_exitcode(ended[1])
