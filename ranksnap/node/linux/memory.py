"""Memory as the kernel shows it: what is free, and a stopped process's pages, each named address / `PAGE`."""

import errno
import mmap
import os
from collections.abc import Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path

import numpy as np
import psutil
from numpy.typing import NDArray

from ranksnap.node.linux import cgroups, syscalls

Numbers = NDArray[np.int64]

PAGE = mmap.PAGESIZE
MOST_AT_ONCE = 1024
"""Pages, since a system call takes that many stretches."""

_ALONE, _FRAME = 1 << 56, (1 << 55) - 1
_ENTRY_BYTES = 8
_LONGEST_GAP = 64
"""Pages whose entries cost less to read than another system call does."""


def free() -> int:
    """The bytes that this process can still take."""
    allowed = cgroups.memory_headroom(os.getpid())
    available = psutil.virtual_memory().available
    return available if allowed is None else min(allowed, available)


def _stretches(numbers: Numbers, step: int = 1) -> tuple[Numbers, Numbers]:
    """The first and the length of each stretch in which the numbers rise, by no more than `step`."""
    rises = np.diff(numbers)
    last = np.flatnonzero((rises < 1) | (rises > step))
    firsts = np.concatenate((numbers[:1], numbers[last + 1]))
    return firsts, np.concatenate((numbers[last], numbers[-1:])) + 1 - firsts


def extents(pages: Numbers) -> Numbers:
    """A row for each stretch of these pages: where it begins and its size, in bytes."""
    return np.column_stack(_stretches(pages)) * PAGE


def pages_in(runs: Sequence[Sequence[int]]) -> Numbers:
    """The reverse. A row may have more columns."""
    firsts, lengths = (np.array([run[column] for run in runs], np.int64) // PAGE for column in (0, 1))
    numbers = np.repeat(firsts - (np.cumsum(lengths) - lengths), lengths)
    numbers += np.arange(len(numbers))
    return numbers


def table(pid: int, pages: Numbers) -> Numbers:
    """The kernel's entry for each of these pages, which are in order."""
    firsts, lengths = _stretches(pages, _LONGEST_GAP)
    entries = np.empty(lengths.sum(), np.int64)
    _read(f"/proc/{pid}/pagemap", np.column_stack((firsts, lengths)) * _ENTRY_BYTES, entries.data.cast("B"))
    counts = np.diff(np.searchsorted(pages, firsts), append=len(pages))
    indices: Numbers = pages + np.repeat(np.cumsum(lengths) - lengths - firsts, counts)
    return entries[indices]


def alone(entries: Numbers) -> NDArray[np.bool_]:
    """Whether no other process has the page."""
    return (entries & _ALONE).astype(bool)


def shared_frames(entries: Numbers) -> Numbers:
    """The place in the node's memory of each page that is there (the top bit) and is shared, or else 0."""
    return np.where((entries < 0) & ~alone(entries), entries & _FRAME, 0)


def copy(pid: int, pages: Numbers, into: NDArray[np.uint8], shared: bool) -> None:
    """Only the kernel writes to `into`, so a mapped file that runs out of room gives an error and no signal.

    The faster call pins each page, for which the kernel would give the process its own copy of one that it
    shares. Nor does it read a page that the process has made unreadable.
    """
    if not shared:
        with suppress(OSError):
            _move("process_vm_readv", pid, pages, into)
            return
    _read(f"/proc/{pid}/mem", extents(pages), into.data)


def load(pid: int, pages: Numbers, file: Path, places: Numbers) -> None:
    """Writes those pages of the file to these of the process, which must be writable."""
    data = np.empty(len(pages) * PAGE, np.uint8)
    _read(file, extents(places), data.data)
    _move("process_vm_writev", pid, pages, data)


@cache
def all_can_be_read() -> bool:
    """A kernel can be set to keep unreadable pages even from root."""
    with suppress(OSError), mmap.mmap(-1, PAGE, mmap.MAP_PRIVATE, prot=0) as hidden:
        page = np.frombuffer(hidden, np.uint8).ctypes.data // PAGE
        copy(os.getpid(), np.array([page]), np.empty(PAGE, np.uint8), shared=True)
        return True
    return False


def _move(call: str, pid: int, pages: Numbers, ours: NDArray[np.uint8]) -> None:
    here, there = np.array([ours.ctypes.data, ours.size]), extents(pages)
    if syscalls.call(call, pid, here.tobytes(), 1, there.tobytes(), len(there), 0) < ours.size:
        raise OSError(errno.EFAULT, os.strerror(errno.EFAULT))


def _read(path: str | Path, parts: Numbers, into: memoryview) -> None:
    with syscalls.closing(os.open(path, os.O_RDONLY)) as fd:
        at = 0
        for start, size in parts.tolist():
            end = at + size
            while at < end:
                if not (count := os.preadv(fd, [into[at:end]], start)):
                    raise OSError(errno.ENODATA, os.strerror(errno.ENODATA))
                at, start = at + count, start + count
