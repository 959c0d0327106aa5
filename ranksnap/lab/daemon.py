"""A background process of a home, known to later commands by its pid file."""

import os
import signal
import subprocess
import threading
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from ranksnap.lab.processes import HostProcess, end, holds_within
from ranksnap.model.errors import Unavailable
from ranksnap.toolchain.commands import search_path, tail

_START_SECONDS = 240
_AHEAD = -10
"""A niceness that gets nine times the processor time of an ordinary program."""


def write_private(file: Path, text: str) -> None:
    """Replaces `file` in one step with one that only its owner can read."""
    file.parent.mkdir(parents=True, exist_ok=True)
    draft = file.with_name(f".{file.name}.new")
    with open(draft, "w", opener=lambda path, flags: os.open(path, flags, 0o600)) as stream:
        stream.write(text)
    draft.replace(file)


class Daemon:
    def __init__(self, home: Path, name: str) -> None:
        self.name = name
        self.log = home / "logs" / f"{name}.log"
        self._pid_file = home / "run" / f"{name}.pid"

    @property
    def process(self) -> HostProcess | None:
        """None unless it is running."""
        try:
            pid, birth = self._pid_file.read_text().split()
            process = HostProcess(int(pid), birth)
        except (FileNotFoundError, ValueError):
            return None
        return process if process.alive() else None

    @property
    def pid(self) -> int | None:
        process = self.process
        return process.pid if process else None

    def start(self, argv: Sequence[str | Path], env: Mapping[str, str] | None = None) -> None:
        self.log.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        with self.log.open("ab") as log:
            child = subprocess.Popen(
                argv,
                env={"PATH": search_path()} if env is None else env,
                cwd="/",
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
        if process := HostProcess.of(child.pid):
            write_private(self._pid_file, f"{process.pid}\n{process.birth}\n")
        # A caller that lives on, such as a test run, must not keep it as a zombie.
        threading.Thread(target=child.wait, daemon=True).start()

    def put_ahead_of_jobs(self) -> None:
        """For a service that paused jobs wait for. Busy jobs would starve it until their leases ran out."""
        if pid := self.pid:
            with suppress(PermissionError, ProcessLookupError):  # only root may
                os.setpriority(os.PRIO_PGRP, pid, _AHEAD)
                # Where the kernel schedules each session as one, niceness counts only within it.
                with suppress(FileNotFoundError):
                    Path(f"/proc/{pid}/autogroup").write_text(str(_AHEAD))

    def wait_until(self, ready: Callable[[], object]) -> HostProcess:
        if not holds_within(_START_SECONDS, lambda: not self.process or ready()):
            raise self._failure(f"was not ready after {_START_SECONDS} s")
        if not (process := self.process):
            raise self._failure("exited while it was starting")
        return process

    def _failure(self, what: str) -> Unavailable:
        last_words = tail(self.log.read_text(errors="replace"))
        return Unavailable(f"{self.name} {what}. Its log, {self.log}, ends:\n{last_words}")

    def stop(self, grace: float = 10, ask: signal.Signals = signal.SIGTERM) -> None:
        if process := self.process:
            end([process], grace, ask)
        self._pid_file.unlink(missing_ok=True)
