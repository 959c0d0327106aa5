"""Cuts files into chunks, and gathers the chunks into batches, at places that their content chooses.

Memory moves within an image by whole pages. So a cut follows a page whose fingerprint is small, and
stays with that page wherever it goes. Batches end in the same way, so that nodes which hold the same
data make the same packs without talking to each other. None of this is part of the stored format.
"""

import os
from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple, Protocol

import numpy as np

from ranksnap.storage import _image
from ranksnap.storage._cipher import Key
from ranksnap.storage._image import File

_PAGE = 4096
MAX_BATCH = 8 << 20

_FINGERPRINTS = 1 << 32
_BATCH_ENDS_BELOW = _FINGERPRINTS // 1024
_ZERO = -1
_MIN_ZERO_PAGES = 16
_STRIPE = 1 << 30
_SMALL_FILE = 256 << 10
_HUGE_FILE = 12 << 30


class _Grain(NamedTuple):
    least: int
    most: int
    cut_below: int
    least_batch: int
    read: int
    """Each read hands the interpreter lock on twice, which costs more than reading past a batch's end."""


_FINE = _Grain(16 * _PAGE, 256 * _PAGE, _FINGERPRINTS // 32, least_batch=1 << 20, read=1 << 20)
# Keeps the tables of a node with a terabyte of GPU memory within the agent's memory, and keeps a
# stream's lanes from queueing for the interpreter lock.
_COARSE = _Grain(256 * _PAGE, 1024 * _PAGE, _FINGERPRINTS // 256, least_batch=4 << 20, read=4 << 20)


class Piece(NamedTuple):
    """A chunk, by its place in a file and in the buffer."""

    file: int
    offset: int
    start: int
    length: int


class Batch(NamedTuple):
    pieces: list[Piece]
    covered: int
    """Bytes of the image, zeros included."""
    last: bool


class Source(Protocol):
    def read(self, buffer: memoryview) -> Batch: ...


def sources(files: Sequence[File], streamed: Collection[str], key: Key | None = None) -> Iterator[Source]:
    """Parts of an image that can be read independently of each other. A key has a say in the cuts."""
    small: list[tuple[int, File]] = []
    room = MAX_BATCH
    for number, file in enumerate(files):
        if file.size > _SMALL_FILE:
            grain = _COARSE if file.size >= _HUGE_FILE or file.name in streamed else _FINE
            for start in range(0, file.size, _STRIPE):
                yield _Stripe(number, file, start, min(start + _STRIPE, file.size), grain, key)
        elif file.size:
            if file.size > room:
                yield _SmallFiles(small)
                small, room = [], MAX_BATCH
            small.append((number, file))
            room -= file.size
    if small:
        yield _SmallFiles(small)


class _SmallFiles:
    """CRIU writes dozens of these, and a request costs more than their bytes do."""

    def __init__(self, files: list[tuple[int, File]]) -> None:
        self._files = files

    def read(self, buffer: memoryview) -> Batch:
        pieces, start = [], 0
        for number, file in self._files:
            with file.opened(os.O_RDONLY) as descriptor:
                _image.read_into(descriptor, buffer[start : start + file.size], 0)
            pieces.append(Piece(number, 0, start, file.size))
            start += file.size
        return Batch(pieces, start, last=True)


class _Stripe:
    def __init__(self, number: int, file: File, start: int, end: int, grain: _Grain, key: Key | None) -> None:
        self._number, self._file, self._position, self._end = number, file, start, end
        self._grain, self._key = grain, key

    def read(self, buffer: memoryview) -> Batch:
        with self._file.opened(os.O_RDONLY) as descriptor:
            base = _image.next_data(descriptor, self._position, self._end)
            if base < self._end:
                base -= base % _PAGE
            left = self._end - base
            spans, used = self._cut(_pages(descriptor, buffer, base, left, self._grain.read, self._key), left)
        covered, self._position = base + used - self._position, base + used
        pieces = [Piece(self._number, base + start, start, end - start) for start, end in spans]
        return Batch(pieces, covered, last=self._position == self._end)

    def _cut(self, marks: Iterator[tuple[int, int]], left: int) -> tuple[list[tuple[int, int]], int]:
        """The chunks of one batch, and how many bytes it uses up."""
        least, most, cut_below, least_batch, _ = self._grain
        spans: list[tuple[int, int]] = []
        start = zeros = 0
        for end, fingerprint in marks:
            if fingerprint == _ZERO:
                zeros += _PAGE
                if end - zeros <= start:
                    start = end
                elif zeros >= _MIN_ZERO_PAGES * _PAGE:
                    spans.append((start, end - zeros))
                    start = end
            else:
                zeros = 0
                ends_batch = fingerprint < _BATCH_ENDS_BELOW and end >= least_batch
                if ends_batch or (fingerprint < cut_below and end - start >= least) or end - start >= most:
                    spans.append((start, min(end, left)))
                    start = end
                    if ends_batch:
                        return spans, min(end, left)
        if left > MAX_BATCH:
            return spans, start
        return [*spans, (start, left)] if start < left else spans, left


def _pages(
    descriptor: int, buffer: memoryview, base: int, left: int, step: int, key: Key | None
) -> Iterator[tuple[int, int]]:
    """Reads as far as it is asked to, and yields each page's end in the buffer with its fingerprint."""
    for start in range(0, min(left, MAX_BATCH), step):
        end = min(start + step, left)
        _image.read_into(descriptor, buffer[start:end], base + start)
        padding = -end % _PAGE
        buffer[end : end + padding] = bytes(padding)
        ends = range(start + _PAGE, end + padding + 1, _PAGE)
        yield from zip(ends, _fingerprints(buffer[start : end + padding], key), strict=True)


def _fingerprints(data: memoryview, key: Key | None) -> list[int]:
    pages = np.frombuffer(data, "<u8").reshape(-1, _PAGE // 8)
    sums = pages.sum(axis=1, dtype=np.uint64)
    if key:
        mixed = key.scramble(sums)
    else:
        mixed = ((sums ^ (sums >> np.uint64(31))) + np.uint64(1)) * np.uint64(0x9E3779B97F4A7C15)
    fingerprints = (mixed >> np.uint64(32)).astype(np.int64)
    if not sums.all():
        fingerprints[np.bitwise_or.reduce(pages, axis=1) == 0] = _ZERO
    result: list[int] = fingerprints.tolist()
    return result
