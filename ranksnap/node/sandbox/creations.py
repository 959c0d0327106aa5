"""The keeper's end of the record that the job's init keeps of what the job has made."""

import secrets
import signal
import time
from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import NamedTuple, Protocol

from ranksnap.model.errors import StepError
from ranksnap.model.host import OpenFile
from ranksnap.node.linux import processes
from ranksnap.node.linux.stamps import Stamp
from ranksnap.node.sandbox.init_protocol import Answer, Deed, Order

_CLOCK_TICK_NS = 20_000_000
_SETTLE_SECONDS = 2.0


class _Ask(Protocol):
    def __call__(self, order: Order, fds: Sequence[int] = (), patience: float | None = None) -> Answer: ...


class CreationsMemo(NamedTuple):
    stamp: Stamp
    saved_any: bool
    since: int
    working: str
    folders: dict[str, str | None]


class Creations:
    stamp: Stamp

    def __init__(self, ask_init: _Ask) -> None:
        self._ask = ask_init
        self._saved_any = False
        self.since = time.time_ns() - _CLOCK_TICK_NS
        self.working = "/"
        """The folder in which the job was first started."""
        self.folders: dict[str, str | None] = {}
        """The temporary folders, each with the reason if the record of it is not whole."""
        self.described: dict[str, tuple[object, OpenFile]] = {}
        """What the last look found, and the file's state then. So preflight spares the pause this work."""

    def begin(self, job: str, uid: int, working: str, part: str | None = None) -> None:
        self.stamp, self.working = Stamp(job, uid, part or secrets.token_hex(4)), working

    def memo(self) -> CreationsMemo:
        return CreationsMemo(self.stamp, self._saved_any, self.since, self.working, self.folders.copy())

    def take_over(self, memo: CreationsMemo) -> None:
        self.stamp, self._saved_any, self.since, self.working, self.folders = memo

    def cover(self, point: str, mount: int) -> None:
        """Before the job runs: a file system on which it may yet name a temporary folder."""
        self._ask({"verb": "watch", "path": point, "temporary": False, "late": False}, [mount])

    def watch(self, folder: str, inside: int, *, late: bool) -> None:
        """`inside` is on the folder's mount. `late` means that the job has been running."""
        reply = self._ask({"verb": "watch", "path": folder, "temporary": True, "late": late}, [inside])
        if reply["kind"] == "error":
            self.folders[folder] = f"fanotify cannot watch its file system ({reply['error']})"
        elif not reply["whole"]:
            self.folders[folder] = "only the job's own variables name it, and not `ranksnap run`'s"
        else:
            self.folders[folder] = None

    def names(self) -> dict[str, Deed]:
        reply = self._ask({"verb": "list"})
        if reply["kind"] == "error":
            raise StepError(f"cannot list the job's temporary files: {reply['error']}")
        return reply["names"]

    def saved(self, paths: Sequence[str], adopted: Sequence[tuple[str, str, Deed]] = ()) -> None:
        """From now on, a file that the job puts at one of those paths gets its stamp."""
        if paths:
            self._saved_any = True
            self._ask({"verb": "saved", "stamp": self.stamp, "paths": paths, "adopted": adopted})

    def settle(self, pids: Iterable[int]) -> None:
        """Before the job is ended: has the last of those files stamped."""
        if self._saved_any:
            processes.send_signal(pids, signal.SIGSTOP)
            with suppress(StepError):
                self._ask({"verb": "catch up"}, patience=_SETTLE_SECONDS)
