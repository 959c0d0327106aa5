"""The few pages of the job's memory that a rehearsal restores.

The processes never run, so what their memory holds does not matter, and filling it would take longer than
the upload. What can go wrong is checked all the same: that every page is in the image and lies in a
mapping, and, by restoring the last page of each mapping, that the mapping takes them. Pages that CRIU
itself reads are kept.
"""

import mmap
import os
from bisect import bisect_right
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from ranksnap.model.errors import StepError
from ranksnap.node.criu.folder import CriuFolder

PREFIX = "pages-"
_PAGE = mmap.PAGESIZE
_PRESENT = 4
_PRIVATE, _GUARD = 1 << 6 | 1 << 9, 1 << 16
_READ_BY_CRIU = 1 << 3 | 1 << 12 | 1 << 13 | 1 << 15  # the vDSO, its data, AIO rings and shadow stacks
_MAP_LOCKED = 0x2000


class _Mapping(NamedTuple):
    start: int
    end: int
    plain: bool


class _Run(NamedTuple):
    address: int
    size: int
    offset: int
    """In the file of pages."""


_SHARED_MEMORY = (_Mapping(0, 1 << 64, plain=True),)


def thin_out(images: CriuFolder, whole: Path) -> None:
    """`images` is a copy of the folder `whole`, without its files of pages."""
    for table in list(images.folder.glob("pagemap-*.img")):
        owner = table.stem.removeprefix("pagemap-")
        mappings = _mappings(images, owner) if owner.isdecimal() else _SHARED_MEMORY
        number, runs = listed(images, table.name)
        name = name_of(number)
        if (size := (whole / name).stat().st_size) < (need := sum(run.size for run in runs)):
            raise StepError(f"{name} has {size:,} bytes, and should have {need:,}")
        kept = _kept(runs, mappings)
        with (whole / name).open("rb") as source, (images.folder / name).open("wb") as copy:
            copy.writelines(os.pread(source.fileno(), run.size, run.offset) for run in kept)
        relist(images, table.name, number, kept)


def listed(images: CriuFolder, table: str) -> tuple[int, list[_Run]]:
    """The number of the table's file of pages, and what belongs in it."""
    head, *entries = images.read(table, "pagemap_entry")
    return head.vaddr, list(_runs(entries))  # the head is another message, with its one field in that place


def relist(images: CriuFolder, table: str, number: int, runs: Iterable[Sequence[int]]) -> None:
    """Each run begins with its address and its size."""
    counts = ((address, size // _PAGE) for address, size, *_ in runs)
    entries = (
        images.new("pagemap_entry", vaddr=address, compat_nr_pages=count, nr_pages=count, flags=_PRESENT)
        for address, count in counts
    )
    images.write(table, [images.new("pagemap_head", pages_id=number), *entries])


def is_plain(vma: Any) -> bool:
    """Whether it is private, and CRIU only copies its pages."""
    return bool(vma.status & _PRIVATE) and not vma.status & (_READ_BY_CRIU | _GUARD)


def name_of(number: int) -> str:
    return f"{PREFIX}{number}.img"


def _mappings(images: CriuFolder, pid: str) -> list[_Mapping]:
    """Unlocks them too, since the kernel would fill those that are locked."""
    (memory,) = images.read(f"mm-{pid}.img", "mm_entry")
    for vma in memory.vmas:
        vma.flags &= ~_MAP_LOCKED
    images.write(f"mm-{pid}.img", [memory])
    return sorted(
        _Mapping(vma.start, vma.end, is_plain(vma)) for vma in memory.vmas if not vma.status & _GUARD
    )


def _runs(entries: Sequence[Any]) -> Iterator[_Run]:
    offset = 0
    for entry in entries:
        if entry.flags & _PRESENT:
            yield _Run(entry.vaddr, size := entry.nr_pages * _PAGE, offset)
            offset += size


def _kept(runs: Sequence[_Run], mappings: Sequence[_Mapping]) -> list[_Run]:
    starts, kept = [mapping.start for mapping in mappings], dict[int, _Run]()
    for run in runs:
        at, end = run.address, run.address + run.size
        while at < end:
            mapping = mappings[bisect_right(starts, at) - 1]
            if not mapping.start <= at < mapping.end:
                raise StepError(f"it has a page at {at:#x}, which is in no mapping")
            stop = min(end, mapping.end)
            key, first = (mapping.start, stop - _PAGE) if mapping.plain else (at, at)
            kept[key], at = _Run(first, stop - first, run.offset + first - run.address), stop
    return sorted(kept.values())
