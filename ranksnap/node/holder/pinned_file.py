"""A file in memory to which the GPU writes directly, at the full speed of its link."""

import ctypes
import mmap
import os
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor

from ranksnap.node.holder.arena import Piece
from ranksnap.node.holder.cuda import Cuda
from ranksnap.node.linux import syscalls

SEGMENT = 64 << 20
_MADV_POPULATE_WRITE = 23


class PinnedFile:
    def __init__(self, cuda: Cuda, path: str, threads: int) -> None:
        self._cuda = cuda
        self._threads = threads
        self._file = os.open(path, os.O_RDWR | os.O_CREAT, 0o600)
        self._segments: list[ctypes.c_char] = []
        """The first byte of each, which keeps it mapped."""

    @property
    def size(self) -> int:
        return len(self._segments) * SEGMENT

    def grow(self, size: int) -> None:
        """Takes three times as long as filling it, and so is done ahead of the pause."""
        if offsets := range(self.size, size, SEGMENT):
            os.ftruncate(self._file, offsets[-1] + SEGMENT)
            with ThreadPoolExecutor(self._threads, initializer=self._cuda.join) as pool:
                self._segments += pool.map(self._pin, offsets)

    def fill(self, pieces: Iterable[Piece]) -> None:
        """Only begins."""
        for offset, address, size in pieces:
            place = ctypes.addressof(self._segments[offset // SEGMENT]) + offset % SEGMENT
            self._cuda.call("cuMemcpyAsync", place, address, size, 0)

    def _pin(self, offset: int) -> ctypes.c_char:
        segment = ctypes.c_char.from_buffer(mmap.mmap(self._file, SEGMENT, offset=offset))
        # Through ctypes, because `mmap.madvise` keeps the interpreter lock.
        syscalls.call("madvise", ctypes.addressof(segment), SEGMENT, _MADV_POPULATE_WRITE)
        self._cuda.call("cuMemHostRegister_v2", ctypes.addressof(segment), SEGMENT, 0)
        return segment
