"""The keeper's end of the control channel; `native/control/control.h` has the wire format.

The control folder belongs to the job, so nothing in it is followed or trusted.
"""

import os
import socket
import stat
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from ranksnap.model.errors import NotQuiet, StepError
from ranksnap.model.process import Process
from ranksnap.node.linux.syscalls import closing
from ranksnap.node.ranks.parallel import on_each

_PROTOCOL = "ranksnap/1"
_MAX_BYTES = 64 << 20
_MAX_MESSAGE = 1000
_MAX_THREADS = 256


@dataclass(frozen=True)
class Answer:
    process: Process
    body: str
    version: int = 1
    """The library's."""


class Busy(NotQuiet):
    def __init__(self, process: Process, words: str) -> None:
        super().__init__(f"{process}: {words}")
        self.words = words


class Channel:
    """The libraries of one kind, in all of a job's processes on this node."""

    def __init__(self, folder: Path, kind: str, answer_seconds: float = 5.0) -> None:
        self._folder = folder
        self._kind = kind
        self.answer_seconds = answer_seconds

    def close_gate(self) -> None:
        """Until the gate is opened, no further process starts to use the library."""
        self.write("hold", b"")

    def open_gate(self) -> None:
        self.remove("hold")

    def members(self, processes: Sequence[Process]) -> list[Process]:
        """Those that have a socket. It may be stale, which only `ask` finds out."""
        try:
            with self._opened() as folder:
                names = set(os.listdir(folder))
        except FileNotFoundError:
            return []
        return [p for p in processes if f"{self._kind}.{p.job_pid}" in names]

    def ask(
        self, processes: Sequence[Process], verb: str, body: str = "", *, timeout: float = 0
    ) -> list[Answer]:
        """Asks all members at once, and leaves out those that no longer listen.

        Returns or raises only when every member has answered or run out of time. Raises `NotQuiet` if
        the only trouble is ranks that are busy, and otherwise `StepError`; both name the processes.
        """
        deadline = time.monotonic() + (timeout or self.answer_seconds)
        answers = on_each(
            self.members(processes), lambda p: self.ask_one(p, verb, body, deadline), _MAX_THREADS
        )
        return list(filter(None, answers.values()))

    def write(self, suffix: str, data: bytes) -> None:
        """Replaces the file `<kind>.<suffix>` in one step. It is saved with a checkpoint."""
        draft = f".{self._kind}.{os.urandom(8).hex()}"
        with self._opened() as folder:
            descriptor = os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, dir_fd=folder)
            try:
                with open(descriptor, "wb") as file:
                    os.fchmod(descriptor, 0o644)
                    file.write(data)
                os.rename(draft, f"{self._kind}.{suffix}", src_dir_fd=folder, dst_dir_fd=folder)
            except OSError as error:
                os.unlink(draft, dir_fd=folder)
                raise StepError(f"cannot write {self._kind}.{suffix} in {self._folder}: {error}") from None

    def read(self, suffix: str) -> bytes | None:
        try:
            with self._pinned(suffix, stat.S_ISREG) as path, open(path, "rb") as file:
                data = file.read(_MAX_BYTES + 1)
        except FileNotFoundError:
            return None
        if len(data) > _MAX_BYTES:
            raise StepError(f"{self._kind}.{suffix} in {self._folder} is larger than {_MAX_BYTES} bytes")
        return data

    def _opened(self) -> AbstractContextManager[int]:
        flags = os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW
        try:
            # A container's root can replace the folder above it too.
            with closing(os.open(self._folder.parent, flags)) as above:
                return closing(os.open(self._folder.name, flags, dir_fd=above))
        except NotADirectoryError:
            raise StepError(f"the job has replaced its control folder {self._folder}") from None

    @contextmanager
    def _pinned(self, suffix: str, has_type: Callable[[int], bool]) -> Iterator[str]:
        """A short path to an entry that cannot be swapped for a link. One of another type is absent."""
        with self._opened() as folder:
            entry = os.open(f"{self._kind}.{suffix}", os.O_PATH | os.O_NOFOLLOW, dir_fd=folder)
        with closing(entry):
            if not has_type(os.fstat(entry).st_mode):
                raise FileNotFoundError(suffix)
            yield f"/proc/self/fd/{entry}"

    def remove(self, suffix: str) -> None:
        with suppress(FileNotFoundError), self._opened() as folder:
            os.unlink(f"{self._kind}.{suffix}", dir_fd=folder)

    @contextmanager
    def connected(self, process: Process, kind: int) -> Iterator[socket.socket]:
        """For a library that has a protocol of its own."""
        with socket.socket(socket.AF_UNIX, kind) as connection:
            connection.settimeout(self.answer_seconds)
            with self._pinned(str(process.job_pid), stat.S_ISSOCK) as path:
                connection.connect(path)
            yield connection

    def _exchange(self, process: Process, request: bytes, deadline: float) -> bytes:
        def allow_the_rest() -> None:
            left = deadline - time.monotonic()
            if left <= 0:
                raise TimeoutError
            connection.settimeout(left)

        answer = bytearray()
        with socket.socket(socket.AF_UNIX) as connection:
            allow_the_rest()
            with self._pinned(str(process.job_pid), stat.S_ISSOCK) as path:
                connection.connect(path)
            with suppress(BrokenPipeError, ConnectionResetError):
                connection.sendall(request)
                connection.shutdown(socket.SHUT_WR)
                while len(answer) <= _MAX_BYTES and (chunk := connection.recv(1 << 16)):
                    answer += chunk
                    allow_the_rest()
        return bytes(answer)

    def ask_one(self, process: Process, verb: str, body: str, deadline: float) -> Answer | None:
        """None if it does not listen."""
        request = f"{_PROTOCOL} {verb}\n{body}".encode()
        library = f"{process}: its {self._kind} library"
        try:
            # No answer at all is what a process that is just exiting gives; asking again tells.
            raw = self._exchange(process, request, deadline) or self._exchange(process, request, deadline)
        except (FileNotFoundError, ConnectionRefusedError):
            return None
        except (TimeoutError, BlockingIOError):
            raise StepError(f"{library} did not answer '{verb}' in time; is the process stopped?") from None
        except OSError as error:
            raise StepError(f"{library} cannot be reached: {error}") from None
        if len(raw) > _MAX_BYTES:
            raise StepError(f"{library} answered '{verb}' with more than {_MAX_BYTES} bytes")
        header, _, text = raw.decode("ascii", "replace").partition("\n")
        match header.split(" "):
            case [protocol, status, version] if protocol == _PROTOCOL and version[:9].isdecimal():
                if status == "ok":
                    return Answer(process, text, int(version[:9]))
                if status == "unknown":
                    raise StepError(f"{library} (version {version[:9]}) is too old for '{verb}'")
                if status == "busy":
                    raise Busy(process, printable(text))
                raise StepError(f"{process}: {printable(text)}")
        raise StepError(f"{library} gave no valid answer to '{verb}'")


def printable(text: str) -> str:
    """A rank's words, made safe to show on one line."""
    return "".join(c if c.isprintable() else " " for c in text.strip()[:_MAX_MESSAGE])
