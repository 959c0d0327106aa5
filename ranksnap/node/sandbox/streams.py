"""A job's standard streams: pipes, because CRIU cannot save a terminal that the job does not own."""

import os
import socket
import threading
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from ranksnap.node.linux import wire

LOG_LIMIT = 16 << 20
"""A log is started again at this size, and the part before is kept."""
_PIECE = 32 << 10
"""The kernel sends a frame of this size whole or not at all, so a keeper that dies leaves no half of one."""


def older_part(log: Path) -> Path:
    return log.with_suffix(".1")


def read_log(log: Path) -> bytes:
    return b"".join(part.read_bytes() for part in (older_part(log), log) if part.exists())


class StreamsMemo(NamedTuple):
    outputs: dict[int, int]
    inodes: tuple[int, ...]


class Streams:
    """Copies what the job writes to its log, and to `ranksnap run` while that is attached."""

    def __init__(self, log: Path, uid: int, gid: int, memo: StreamsMemo | None = None) -> None:
        self._log = log
        self._file = log.open("ab", buffering=0)
        self.writing = threading.Lock()
        """Also for whoever else writes to the handle."""
        self._handle: socket.socket | None = None
        self._pumps: list[threading.Thread] = []
        if memo:
            self._outputs, self.inodes = memo
            return
        (stdin, self._input), (out, stdout), (err, stderr) = os.pipe(), os.pipe(), os.pipe()
        self._outputs = {wire.STDOUT: out, wire.STDERR: err}
        self.job_ends = (stdin, stdout, stderr)
        self.inodes = tuple(os.fstat(fd).st_ino for fd in self.job_ends)
        for fd in self.job_ends:
            os.fchown(fd, uid, gid)  # or the job could not open /dev/stdout

    def memo(self) -> StreamsMemo:
        return StreamsMemo(self._outputs, self.inodes)

    def attach(self, handle: socket.socket) -> int:
        """Called before `begin`. Returns the writing end of the job's input, which is otherwise empty."""
        self._handle = handle
        return os.dup(self._input)

    def begin(self) -> None:
        """Called once the job holds its ends."""
        for fd in (self._input, *self.job_ends):
            os.close(fd)
        self.go_on(self._handle)

    def go_on(self, handle: socket.socket | None) -> None:
        """All that a keeper's successor calls."""
        self._handle = handle
        self._pumps = [
            threading.Thread(target=self._pump, args=o, daemon=True) for o in self._outputs.items()
        ]
        for pump in self._pumps:
            pump.start()

    def replacing(self, inodes: Sequence[int]) -> dict[str, int]:
        """CRIU's names for an image's streams, each with the descriptor that takes its place."""
        return {f"pipe:[{inode}]": fd for inode, fd in zip(inodes, self.job_ends, strict=True)}

    def wait(self, timeout: float | None) -> None:
        """Returns once all that the job wrote before it ended has been passed on."""
        for pump in self._pumps:
            pump.join(timeout)

    def _pump(self, kind: int, fd: int) -> None:
        while data := os.read(fd, _PIECE):
            self._pass_on(kind, data)

    def tell(self, note: str) -> None:
        """A word from ranksnap itself, among the job's errors."""
        self._pass_on(wire.STDERR, f"ranksnap: {note}\n".encode())

    def _pass_on(self, kind: int, data: bytes) -> None:
        with self.writing:
            # Neither a full disk nor a handle that has gone may hold the job up.
            with suppress(OSError):
                self._record(data)
            if self._handle:
                with suppress(OSError):
                    wire.send(self._handle, data, kind)

    def _record(self, data: bytes) -> None:
        if self._file.tell() >= LOG_LIMIT:
            self._log.replace(older_part(self._log))
            full, self._file = self._file, self._log.open("ab", buffering=0)
            full.close()
        self._file.write(data)
