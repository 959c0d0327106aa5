"""Asking the libraries inside a job's processes."""

import socket
import stat
from collections.abc import Sequence
from pathlib import Path

from ranksnap.model.errors import NotQuiet
from ranksnap.model.process import Process


class Channel:
    def __init__(self, control: Path, kind: str) -> None:
        self._control, self._kind = control, kind

    def hold(self) -> None:
        (self._control / f"{self._kind}.hold").touch()

    def release(self) -> None:
        (self._control / f"{self._kind}.hold").unlink(missing_ok=True)

    def members(self, processes: Sequence[Process]) -> list[Process]:
        return [
            p for p in processes if self._path(p).exists() and stat.S_ISSOCK(self._path(p).lstat().st_mode)
        ]

    def ask(self, process: Process, request: str, timeout: float) -> list[str]:
        with socket.socket(socket.AF_UNIX) as connection:
            connection.settimeout(timeout)
            try:
                connection.connect(str(self._path(process)))
                connection.sendall(request.encode())
                connection.shutdown(socket.SHUT_WR)
                return connection.makefile(errors="replace").read().splitlines()
            except OSError as error:
                raise NotQuiet(f"{process} does not answer: {error}") from None

    def _path(self, process: Process) -> Path:
        return self._control / f"{self._kind}.{process.job_pid}"
