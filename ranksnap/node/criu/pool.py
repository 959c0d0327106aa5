"""Where the processes' pages wait between the pause and the upload: in the node's memory, and once each.

The agent offers a pool by mounting it, so a keeper uses one only under an agent that will empty it. For
each file of pages that the dump leaves out, `snapshot.py` leaves a list of the pool's stretches that make
it up. That is all in files, so the image can be finished when the job and its keeper are gone.
"""

import fcntl
import os
import struct
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

from ranksnap.model.errors import StepError
from ranksnap.node.linux import syscalls

_LIST = ".pooled"
_STRETCH = struct.Struct("=qq")
"""Its offset in the pool, and its size."""
_MOST_WRITERS = 8


class Pool:
    def __init__(self, folder: Path, images: Path) -> None:
        self._folder = folder
        self._images = images
        self.file = folder / "pages"

    def offer(self) -> None:
        """Where the node cannot, CRIU writes the pages itself."""
        with suppress(OSError):
            self._folder.parent.mkdir(mode=0o700, exist_ok=True)
            self._folder.mkdir(exist_ok=True)
            if not self.offered:
                flags = syscalls.MS_NOSUID | syscalls.MS_NODEV | syscalls.MS_NOEXEC
                syscalls.mount("tmpfs", str(self._folder), flags, "huge=always,mode=700")

    @property
    def offered(self) -> bool:
        return self._folder.is_mount()

    def promise(self, name: str, stretches: bytes) -> None:
        (self._images / f"{name}{_LIST}").write_bytes(stretches)

    def empty(self) -> None:
        """Writes the files that were promised. Several may call this at once, and again after a crash."""
        if self._promised():
            with syscalls.closing(os.open(self._images, os.O_DIRECTORY)) as lock:
                fcntl.flock(lock, fcntl.LOCK_EX)
                with ThreadPoolExecutor(min(_MOST_WRITERS, len(os.sched_getaffinity(0)))) as writers:
                    list(writers.map(self._write, self._promised()))
        self.free()

    def free_if_unused(self) -> None:
        if not self._promised():
            self.free()

    def free(self) -> None:
        with suppress(FileNotFoundError):
            os.truncate(self.file, 0)  # since a mapping, or another mount namespace, may keep the file
            self.file.unlink()
        with suppress(OSError):
            syscalls.detach(str(self._folder))
        with suppress(OSError):
            self._folder.rmdir()

    def _promised(self) -> list[Path]:
        return list(self._images.glob(f"*{_LIST}"))

    def _write(self, promise: Path) -> None:
        copy_stretches(self.file, promise.with_suffix(""), _STRETCH.iter_unpack(promise.read_bytes()))
        promise.unlink()


def copy_stretches(source: Path, target: Path, stretches: Iterable[Sequence[int]]) -> None:
    """Each is an offset in the source and a size."""
    with source.open("rb") as whole, target.open("wb") as file:
        for offset, size in stretches:
            end = offset + size
            while offset < end:
                try:
                    count = os.sendfile(file.fileno(), whole.fileno(), offset, end - offset)
                except OSError as error:
                    raise OSError(error.errno, error.strerror, str(target)) from None
                if not count:
                    raise StepError(f"{source} has fewer pages than the image lists")
                offset += count
