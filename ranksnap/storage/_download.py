"""Brings one node's image back, chunk by chunk, each verified before it is written into place."""

import os
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import suppress
from itertools import groupby
from operator import attrgetter
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ranksnap.model.errors import StepError, Unavailable
from ranksnap.model.manifest import Tree
from ranksnap.storage import _chunk, _image, _layout, _tasks, _tree
from ranksnap.storage._cipher import PackCipher
from ranksnap.storage._objects import Data, Objects
from ranksnap.storage._packs import Packs, Span
from ranksnap.storage._retries import patience
from ranksnap.storage._tree import Extents, Index

_EXTENTS_PER_TASK = 512
_ZEROS = bytes(1 << 20)


class Extent(NamedTuple):
    digest: bytes
    file: int
    offset: int
    length: int
    pack: int
    start: int
    stored: int


class Damaged(Exception):
    def __init__(self, extent: Extent, fault: str) -> None:
        self.extent, self.fault = extent, fault


async def download(
    objects: Objects, tree: Tree, folder: Path, progress: Callable[[int], None], trusted: str | None
) -> None:
    """The first release's agent loads this file at its first restore, which may follow an upgrade."""
    index = await _tree.read_plain(objects, tree.digest)
    await download_files(Packs(objects), index, folder, progress, [trusted] if trusted else [])


async def download_files(
    packs: Packs, index: Index, folder: Path, progress: Callable[[int], None], trusted: Collection[str]
) -> None:
    async with _tasks.threads() as threads:
        target = await threads.run(_Target, folder, index, trusted)
        done = sum(size for _, size in index.files) - int(target.extents["length"].sum())

        async def bring(wanted: list[Extent], *, afresh: bool) -> None:
            span = span_of(index, wanted)
            if (stored := await packs.read(span, afresh=afresh)) is None:
                raise Damaged(wanted[0], "missing")
            await threads.run(target.write, wanted, stored, span.start, index.cipher(wanted[0].pack))

        async def fill(extents: Extents) -> None:
            nonlocal done
            wanted = [Extent(*fields) for fields in extents.tolist()]
            if target.reused:
                wanted = await threads.run(target.lacking, wanted)
            if wanted:
                try:
                    await bring(wanted, afresh=False)
                except Damaged:
                    if not packs.cached:
                        raise
                    await bring(wanted, afresh=True)
            done += int(extents["length"].sum())
            progress(done)

        await _tasks.each(await threads.run(target.gaps), lambda gap: threads.run(target.clear, *gap))
        progress(done)
        try:
            with packs.transfer(int(target.extents["length"].sum())):
                await _tasks.each(await threads.run(by_pack, target.extents), fill)
        except Damaged as damage:
            raise await reported(packs.objects, index, damage) from None


async def reported(objects: Objects, index: Index, damage: Damaged) -> StepError:
    extent, pack = damage.extent, index.packs[damage.extent.pack][0]
    if damage.fault == "altered":
        # An upload notices a missing or short pack by itself, but must be told not to borrow this one.
        with suppress(Unavailable), patience(False):
            await objects.put(_layout.damage_mark(pack), b"")
    return StepError(
        f"chunk {extent.digest.hex()} of {index.files[extent.file][0]} is {damage.fault} in the store "
        f"({objects.name}/{pack}). Put that object back from a backup, or use another checkpoint."
    )


def span_of(index: Index, extents: list[Extent]) -> Span:
    """Of extents that share a pack."""
    start, end = min(e.start for e in extents), max(e.start + e.stored for e in extents)
    return Span(index.packs[extents[0].pack][0], start, end)


def by_pack(extents: Extents) -> list[Extents]:
    ordered = extents[np.lexsort((extents["start"], extents["pack"]))]
    return [
        pack[first : first + _EXTENTS_PER_TASK]
        for pack in np.split(ordered, np.flatnonzero(np.diff(ordered["pack"])) + 1)
        for first in range(0, len(pack), _EXTENTS_PER_TASK)
    ]


class _Target:
    """The image's files. What they hold already is the node's cache: it is checked, and kept if right."""

    def __init__(self, root: Path, index: Index, trusted: Collection[str]) -> None:
        _image.make_folders(root, index.folders)
        made = [_image.make_file(root, name, size) for name, size in index.files]
        self._files = [file for file, _ in made]
        self.reused = {number for number, (_, had_contents) in enumerate(made) if had_contents}
        folders = tuple(f"{folder}/" for folder in trusted)
        right = [n for n in self.reused if self._files[n].name.startswith(folders)]
        self.reused.difference_update(right)
        self.extents = index.extents[~np.isin(index.extents["file"], right)] if right else index.extents

    def gaps(self) -> list[tuple[int, int, int]]:
        """File, start and end of what must be zero, and may not be."""
        gaps = []
        for number in self.reused:
            own = self.extents[self.extents["file"] == number]
            starts = [0, *(own["offset"] + own["length"]).tolist()]
            ends = [*own["offset"].tolist(), self._files[number].size]
            for start, end in zip(starts, ends, strict=True):
                step = 64 * len(_ZEROS)
                gaps += [(number, at, min(at + step, end)) for at in range(start, end, step)]
        return gaps

    def clear(self, number: int, start: int, end: int) -> None:
        with self._files[number].opened(os.O_RDWR) as descriptor:
            while (start := _image.next_data(descriptor, start, end)) < end:
                zeros = _ZEROS[: end - start]
                if os.pread(descriptor, len(zeros), start) != zeros:
                    _image.write_all(descriptor, zeros, start)
                start += len(zeros)

    def lacking(self, extents: list[Extent]) -> list[Extent]:
        lacking = []
        for number, group in _by_file(extents):
            with self._files[number].opened(os.O_RDONLY) as descriptor:
                lacking += [e for e in group if number not in self.reused or not _in_place(descriptor, e)]
        return lacking

    def write(self, extents: list[Extent], stored: memoryview, base: int, cipher: PackCipher | None) -> None:
        for number, group in _by_file(extents):
            with self._files[number].opened(os.O_WRONLY) as descriptor:
                for data, offset in _verified(group, stored, base, cipher):
                    _image.write_all(descriptor, data, offset)


def _verified(
    extents: Iterable[Extent], stored: memoryview, base: int, cipher: PackCipher | None
) -> Iterator[tuple[Data, int]]:
    """Bytes, and their offsets in the file. Chunks that are neighbours in the pack too come as one piece."""
    digest, data = None, None
    start = offset = length = 0
    for extent in extents:
        part = stored[extent.start - base :][: extent.stored]
        if len(part) < extent.stored:
            raise Damaged(extent, "truncated")
        if extent.digest != digest:
            plain = _chunk.unsealed(cipher, part, extent.start, extent.digest)
            digest, data = extent.digest, _chunk.verified(plain, extent.length, extent.digest)
        if data is None:
            raise Damaged(extent, "altered")
        if data is not part:
            yield data, extent.offset
        elif (extent.start - base, extent.offset) == (start + length, offset + length):
            length += extent.length
        else:
            if length:
                yield stored[start : start + length], offset
            start, offset, length = extent.start - base, extent.offset, extent.length
    if length:
        yield stored[start : start + length], offset


def _by_file(extents: list[Extent]) -> Iterator[tuple[int, Iterator[Extent]]]:
    return groupby(sorted(extents, key=attrgetter("file")), key=attrgetter("file"))


def _in_place(descriptor: int, extent: Extent) -> bool:
    return _chunk.digest(os.pread(descriptor, extent.length, extent.offset)) == extent.digest
