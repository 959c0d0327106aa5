"""Puts a large process's pages back on many threads, where CRIU would read them on one.

CRIU is given a table without them. They are written when it has made the mappings, and the process has yet
to run. CRIU keeps what it or the kernel reads before then, and what it may share with a forked relative.
"""

import mmap
import os
import signal
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ranksnap.model.errors import StepError
from ranksnap.node.criu import pages
from ranksnap.node.criu.folder import CriuFolder
from ranksnap.node.criu.pool import copy_stretches
from ranksnap.node.linux import memory, processes, syscalls
from ranksnap.node.linux.memory import PAGE, Numbers

_LEAST_BYTES = 32 << 20
_MOST_LEFT = 0.25
"""The share of a process's pages that CRIU may be left with, since they must be copied to a new file."""
_THREADS_EACH = 12
_OF_THE_REST = 1 << 30
"""In the number of that file."""
_MAP_GROWSDOWN, _MAP_HUGETLB = 0x100, 0x40000
_RSEQ_SECTION = 8
"""Where a thread's rseq area points to the critical section that it was last in."""


class _Withheld(NamedTuple):
    job_pid: int
    file: Path
    pages: Numbers
    places: Numbers
    """In the file."""


@contextmanager
def withholding(tools: Path, folder: Path) -> Iterator[Callable[[Sequence[int]], None]]:
    """Gives what fills the restored processes. Afterwards the image is as it was."""
    withheld: list[_Withheld | None] = []
    with ExitStack() as undo:
        if any(file.stat().st_size >= _LEAST_BYTES for file in folder.glob(f"{pages.PREFIX}*")):
            images = CriuFolder(tools, folder)
            maps = {p.pid: mm for p in images.tree for mm in images.read(f"mm-{p.pid}.img", "mm_entry")}
            withheld = [_withhold(images, entry, maps, undo) for entry in images.tree if entry.pid in maps]
        yield lambda pids: _fill(list(filter(None, withheld)), pids)


def _withhold(images: CriuFolder, process: Any, maps: dict[int, Any], undo: ExitStack) -> _Withheld | None:
    table = images.folder / f"pagemap-{process.pid}.img"
    number, runs = pages.listed(images, table.name)
    if (file := images.folder / pages.name_of(number)).stat().st_size < _LEAST_BYTES:
        return None
    listed = memory.pages_in(runs)
    family = [maps[p.pid] for p in images.tree if p.pid in maps and process.pid == p.ppid]
    family += [maps[process.ppid]] if process.ppid in maps else []
    ours = _can_wait(listed, maps[process.pid], family)
    for area, size in _rseq_areas(images, process):
        ours[slice(*np.searchsorted(listed, (area // PAGE, (area + size) // PAGE + 1)))] = False
        if _points_somewhere(file, listed, area + _RSEQ_SECTION):  # the kernel would follow it
            return None
    if ours.mean() < 1 - _MOST_LEFT:
        return None

    rest = images.folder / pages.name_of(number | _OF_THE_REST)
    undo.callback(rest.unlink, missing_ok=True)
    try:
        copy_stretches(file, rest, memory.extents(np.flatnonzero(~ours)).tolist())
    except OSError:  # no room
        rest.unlink(missing_ok=True)
        return None
    undo.callback(table.write_bytes, table.read_bytes())
    pages.relist(images, table.name, number | _OF_THE_REST, memory.extents(listed[~ours]).tolist())
    return _Withheld(process.pid, file, listed[ours], np.flatnonzero(ours))


def _can_wait(listed: Numbers, own: Any, family: Sequence[Any]) -> NDArray[np.bool_]:
    """CRIU shares pages between a parent and a child that run one program, in mappings with the same ends."""
    forked = {(v.start, v.end) for mm in family if mm.exe_file_id == own.exe_file_id for v in mm.vmas}
    ends = [
        end // PAGE
        for vma in own.vmas
        if pages.is_plain(vma) and vma.prot & mmap.PROT_WRITE
        if not vma.flags & (_MAP_GROWSDOWN | _MAP_HUGETLB) and (vma.start, vma.end) not in forked
        for end in (vma.start, vma.end)
    ]
    return (np.searchsorted(ends, listed, side="right") % 2).astype(bool)


def _rseq_areas(images: CriuFolder, process: Any) -> list[tuple[int, int]]:
    """The kernel notes each thread's CPU there, from the moment that CRIU makes the thread."""
    cores = (core for tid in process.threads for core in images.read(f"core-{tid}.img", "core_entry"))
    entries = (core.thread_core.rseq_entry for core in cores)
    return [(entry.rseq_abi_pointer, entry.rseq_abi_size) for entry in entries if entry.rseq_abi_pointer]


def _points_somewhere(file: Path, listed: Numbers, address: int) -> bool:
    page, within = divmod(address, PAGE)
    place = int(np.searchsorted(listed, page))
    return page in listed[place : place + 1] and any(np.fromfile(file, "u8", 1, offset=place * PAGE + within))


def _fill(withheld: Sequence[_Withheld], pids: Sequence[int]) -> None:
    if not withheld:
        return
    restored = {processes.inner_pid(status): pid for pid in pids if (status := processes.read_status(pid))}
    count = min(_THREADS_EACH * len(withheld), len(os.sched_getaffinity(0)))
    with ExitStack() as handles, ThreadPoolExecutor(count) as threads:
        try:
            writes = []
            for each in withheld:
                pid = restored[each.job_pid]
                handle = handles.enter_context(syscalls.closing(os.pidfd_open(pid)))
                starts = range(0, len(each.pages), memory.MOST_AT_ONCE)
                writes.append(threads.map(partial(_write, each, pid, handle), starts))
            list(chain(*writes))
        except (KeyError, OSError) as error:
            threads.shutdown(cancel_futures=True)
            cause = error.strerror if isinstance(error, OSError) else "a process has died"
            raise StepError(
                f"cannot put the job's memory back: {cause}. "
                "Check that the node, and the job's cgroup, have enough memory for it."
            ) from None


def _write(each: _Withheld, pid: int, handle: int, start: int) -> None:
    signal.pidfd_send_signal(handle, 0)  # if it has died, its number may be another process's
    with suppress(OSError):  # a page is made on the NUMA node of the thread that writes it
        os.sched_setaffinity(0, os.sched_getaffinity(pid))
    piece = slice(start, start + memory.MOST_AT_ONCE)
    memory.load(pid, each.pages[piece], each.file, each.places[piece])
