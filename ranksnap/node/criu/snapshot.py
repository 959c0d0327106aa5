"""Copies the pages that a dump has listed into the pool, on many threads, while CRIU holds the processes.

CRIU would write them on one thread, and a page that forked processes still share once for each of them.
"""

import mmap
import os
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ranksnap.model.errors import StepError
from ranksnap.model.process import Process
from ranksnap.node.criu import pages
from ranksnap.node.criu.folder import CriuFolder
from ranksnap.node.criu.pool import Pool
from ranksnap.node.linux import memory, processes
from ranksnap.node.linux.memory import PAGE, Numbers

_MOST_THREADS = 16
_ROOM = 3
"""Times the job's memory: for the pool, for an image that is kept in memory too, and to spare."""
_UNPLACED = -1


@dataclass
class _Memory:
    process: Process
    file: str
    pages: Numbers
    relatives: list["_Memory"]
    """Its parent and its next elder sibling. Nearly all that it shares, it shares with one of them."""
    entries: Numbers = field(init=False)
    frames: Numbers = field(init=False)
    places: Numbers = field(init=False)
    """In the pool."""


class _Piece(NamedTuple):
    of: _Memory
    which: Numbers
    place: int


def obstacle(ranks: Sequence[Process], pool: Pool) -> str:
    """Why CRIU must write the pages itself, if it must."""
    if not pool.offered:
        return "the agent is of an earlier release, or cannot mount a tmpfs with huge pages"
    if not memory.all_can_be_read():
        return "the kernel's proc_mem.force_override hides some of them"
    statuses = [processes.read_status(rank.pid) for rank in ranks]
    sizes = (status.get(kind, "0") for status in statuses for kind in ("RssAnon", "VmSwap", "HugetlbPages"))
    need = _ROOM * sum(int(size.split()[0]) << 10 for size in sizes)
    if need > (free := memory.free()):
        return f"a faster copy needs {need >> 20:,} MiB of memory, and {max(free, 0) >> 20:,} MiB are free"
    return ""


def take(images: CriuFolder, ranks: Sequence[Process], pool: Pool) -> None:
    if not (memories := _left_out(images, ranks)):
        return
    with ThreadPoolExecutor(min(_MOST_THREADS, len(os.sched_getaffinity(0)))) as threads:
        list(threads.map(_look, memories))
        list(threads.map(_look_again, memories))
        pieces, count = _place(memories, threads.map(_twins, memories))
        pool.file.unlink(missing_ok=True)
        with pool.file.open("xb+") as file:
            file.truncate(count * PAGE)
            room = np.frombuffer(mmap.mmap(file.fileno(), 0), np.uint8)
        copies = threads.map(lambda piece: _copy(piece, room), pieces)
        for each in memories:
            pool.promise(each.file, memory.extents(each.places).tobytes())
        list(copies)


def _left_out(images: CriuFolder, ranks: Sequence[Process]) -> list[_Memory]:
    """Parents and elder siblings come first."""
    alive = {rank.job_pid: rank for rank in ranks}
    found, youngest = dict[int, _Memory](), dict[int, _Memory]()
    for entry in images.tree:
        if not (images.folder / (table := f"pagemap-{entry.pid}.img")).exists():  # a zombie
            continue
        number, runs = pages.listed(images, table)
        if (images.folder / (name := pages.name_of(number))).exists():  # CRIU has written it
            continue
        if entry.pid not in alive:
            raise StepError(f"process {entry.pid} of the job died during the dump")
        relatives = [each for each in (found.get(entry.ppid), youngest.get(entry.ppid)) if each]
        each = _Memory(alive[entry.pid], name, memory.pages_in(runs), relatives)
        found[entry.pid] = youngest[entry.ppid] = each
    return list(found.values())


def _look(each: _Memory) -> None:
    with _reading(each.process):
        each.entries = memory.table(each.process.pid, each.pages)


def _look_again(each: _Memory) -> None:
    """The kernel may move or swap a page at any time, and give its frame to another.

    So a frame counts only if two looks agree on it, and every first look ends before any second one begins.
    Two pages that then show the same frame had it at the same time, unless one was moved out and back in.
    """
    each.frames = memory.shared_frames(each.entries)
    if each.frames.any():
        _look(each)
        each.frames[each.frames != memory.shared_frames(each.entries)] = 0


def _twins(each: _Memory) -> list[tuple[_Memory, Numbers, Numbers]]:
    """For each relative, the indices here and there of the pages with one address and one frame."""
    found, ours = [], np.flatnonzero(each.frames)
    for relative in (relative for relative in each.relatives if len(relative.pages)):
        theirs = np.searchsorted(relative.pages[:-1], each.pages[ours])
        same = (relative.pages[theirs] == each.pages[ours]) & (relative.frames[theirs] == each.frames[ours])
        found.append((relative, ours[same], theirs[same]))
        ours = ours[~same]
    return found


def _place(
    memories: Sequence[_Memory], twins: Iterator[list[tuple[_Memory, Numbers, Numbers]]]
) -> tuple[list[_Piece], int]:
    """Gives every page a place. Returns what is to be copied, and how many pages that is."""
    pieces, count = [], 0
    for each, known in zip(memories, twins, strict=True):
        each.places = np.full(len(each.pages), _UNPLACED)
        for relative, ours, theirs in known:
            each.places[ours] = relative.places[theirs]
        new = np.flatnonzero(each.places == _UNPLACED)
        each.places[new] = np.arange(count, count + len(new))
        for at in range(0, len(new), memory.MOST_AT_ONCE):
            pieces.append(_Piece(each, new[at : at + memory.MOST_AT_ONCE], count + at))
        count += len(new)
    return pieces, count


def _copy(piece: _Piece, room: NDArray[np.uint8]) -> None:
    each, which, place = piece
    into = room[place * PAGE : (place + len(which)) * PAGE]
    shared = not memory.alone(each.entries[which]).all()
    with _reading(each.process):
        memory.copy(each.process.pid, each.pages[which], into, shared)


@contextmanager
def _reading(process: Process) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if not processes.alive(process):
            raise StepError(f"{process} died during the dump") from None
        raise StepError(
            f"cannot copy the memory of {process}: {error.strerror}. The node may have run out of memory."
        ) from None
