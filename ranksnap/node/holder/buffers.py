"""Copies between the GPU and any file, through one small pinned buffer for each thread."""

import ctypes
import os
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor

from ranksnap.node.holder.arena import Piece
from ranksnap.node.holder.cuda import Cuda

BUFFER = 4 << 20
_NON_BLOCKING = 1


class _Lane:
    def __init__(self, cuda: Cuda, file: int, buffer: int) -> None:
        self._cuda, self._file, self._buffer = cuda, file, buffer
        self._bytes = memoryview((ctypes.c_char * BUFFER).from_address(buffer)).cast("B")
        self._stream = cuda.make("cuStreamCreate", _NON_BLOCKING)

    def save(self, piece: Piece) -> None:
        self._copy(self._buffer, piece.address, piece.size)
        done = 0
        while done < piece.size:
            done += os.pwrite(self._file, self._bytes[done : piece.size], piece.offset + done)

    def load(self, piece: Piece) -> None:
        if os.preadv(self._file, [self._bytes[: piece.size]], piece.offset) != piece.size:
            raise ValueError("the file of its pages is too short")
        self._copy(piece.address, self._buffer, piece.size)

    def _copy(self, to: int, source: int, size: int) -> None:
        self._cuda.call("cuMemcpyAsync", to, source, size, self._stream)
        self._cuda.call("cuStreamSynchronize", self._stream)


def save(cuda: Cuda, path: str, pieces: Iterable[Piece], threads: int) -> None:
    with open(path, "wb") as file:
        _run(cuda, file.fileno(), pieces, threads, _Lane.save)


def load(cuda: Cuda, path: str, pieces: Iterable[Piece], threads: int) -> None:
    with open(path, "rb") as file:
        _run(cuda, file.fileno(), pieces, threads, _Lane.load)


def _run(
    cuda: Cuda, file: int, pieces: Iterable[Piece], threads: int, copy: Callable[[_Lane, Piece], None]
) -> None:
    left, buffers = iter(list(pieces)), cuda.make("cuMemHostAlloc", threads * BUFFER, 0)

    def work(number: int) -> None:
        lane = _Lane(cuda, file, buffers + number * BUFFER)
        for piece in left:
            copy(lane, piece)

    with ThreadPoolExecutor(threads, initializer=cuda.join) as pool:
        list(pool.map(work, range(threads)))
