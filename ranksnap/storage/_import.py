"""Reads an export into the store, under a new checkpoint id. Nothing in it is believed before it is checked.

Until its last byte has been checked, all that it wrote lies under `packs/ID/`, where no upload borrows. So a
refusal can delete that and leave no trace. `imports/ID` says that it is under way, and then holds its
manifest until a server has committed that. An import that was killed is known by the age of that object.
"""

import asyncio
import os
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from typing import NamedTuple, TypeVar

import numpy as np
from blake3 import blake3
from pydantic import ValidationError

from ranksnap.model.errors import BadUsage, RanksnapError
from ranksnap.model.imports import MOST_IMAGE_BYTES, fault_of
from ranksnap.model.manifest import Manifest, NodeImage, Tree
from ranksnap.model.record import Record
from ranksnap.storage import _chunk, _layout, _packing, _retention, _upload
from ranksnap.storage._cipher import TAG, Key
from ranksnap.storage._cutting import MAX_BATCH
from ranksnap.storage._export import PACKS_AT_ONCE, uses
from ranksnap.storage._frames import CHUNK, COUNT, Kind, Listing, Reader
from ranksnap.storage._objects import Objects
from ranksnap.storage._retries import patience
from ranksnap.storage._tasks import Pipeline
from ranksnap.storage._tree import EXTENT, Extents, Index

_R = TypeVar("_R", bound=Record)

_MOST_FILES = 1 << 20
_MOST_EXTENTS = 1 << 24
_DEEPEST, _LONGEST_NAME, _LONGEST_PATH = 32, 255, 1024
_SIGN_OF_LIFE_SECONDS = 600.0
_ABANDONED_AFTER = timedelta(days=1)


class _Received(NamedTuple):
    key: str
    size: int
    table: bytes
    """The digest of its table of chunks. The tables of a large job would not fit in memory."""


async def read_manifest(source: Reader) -> Manifest:
    manifest = _parsed(source, Manifest, (await source.take(Kind.MANIFEST))[1])
    if fault := fault_of(manifest):
        raise source.refusal(fault)
    return manifest


async def receive(
    objects: Objects, key: Key | None, id: str, manifest: Manifest, source: Reader, digest: str | None
) -> tuple[NodeImage, ...]:
    """The manifest's images, as this store has them."""
    alive = asyncio.create_task(_show_life(objects, id))
    try:
        receiver = _Receiver(objects, key, id, source, sum(image.tree.size for image in manifest.images))
        images = tuple([image.replace(tree=await receiver.image(image.tree)) for image in manifest.images])
        await source.end(digest)
        await objects.flush(_layout.packs(id))
    except BaseException:
        with suppress(RanksnapError), patience(False):
            await objects.delete_under(_layout.packs(id))
            await objects.delete([_layout.staged(id)])
        raise
    finally:
        alive.cancel()
        await asyncio.wait([alive])
    for image in images:
        job, node = (_upload.tag(name, key) for name in (manifest.job, image.node))
        await objects.put(_layout.offer(_layout.Offer(id, job, node, image.tree.digest)), b"")
        await objects.put(
            _layout.tree(image.tree.digest), await objects.get(_held(id, image.tree.digest)) or b""
        )
    await objects.delete([_held(id, image.tree.digest) for image in images])
    await _retention.refuse_if_dropped(objects, id)
    return images


async def drop_abandoned(objects: Objects) -> None:
    for staged in await objects.under(_layout.IMPORTS):
        if datetime.now(UTC) - staged.modified > _ABANDONED_AFTER:
            with suppress(BadUsage):
                id = _layout.owner(staged.key).partition(".")[0]  # a folder's draft has more to its name
                if not await objects.exists(_layout.manifest(id)):
                    await objects.put(_layout.tombstone(id), b"")
            await objects.delete([staged.key])


async def _show_life(objects: Objects, id: str) -> None:
    while True:
        await asyncio.sleep(_SIGN_OF_LIFE_SECONDS)
        with suppress(RanksnapError):
            await objects.put(_layout.staged(id), b"")


def _held(id: str, tree: str) -> str:
    """Where an index waits for the end of the export."""
    return f"{_layout.packs(id)}/{tree}"


class _Receiver:
    def __init__(self, objects: Objects, key: Key | None, id: str, source: Reader, size: int) -> None:
        self._objects, self._key, self._id, self._source = objects, key, id, source
        self._room = size
        self._packs: list[_Received] = []

    async def image(self, declared: Tree) -> Tree:
        async def note(received: _Received) -> None:
            self._packs.append(received)

        known = len(self._packs)
        async with Pipeline(PACKS_AT_ONCE, note) as storing:
            while (frame := await self._source.take(Kind.PACK, Kind.IMAGE))[0] is Kind.PACK:
                await storing.add(self._store(frame[1], self._chunks_of(frame[1])))
        listing = _parsed(self._source, Listing, frame[1])
        if fault := await asyncio.to_thread(_listing_fault, listing, declared.size):
            raise self._source.refusal(fault)
        used = set(listing.packs)
        if not used.issuperset(range(known, len(self._packs))) or not used.issubset(range(len(self._packs))):
            raise self._source.refusal("has packs that no image lists, or lists some that it lacks")
        table = bytearray()
        while len(table) < listing.extents * EXTENT.itemsize:
            table += (await self._source.take(Kind.EXTENTS))[1] or b"\0"
        if len(table) != listing.extents * EXTENT.itemsize:
            raise self._source.refusal("has another number of extents than it says")
        data = await asyncio.to_thread(lambda: self._index(listing, np.frombuffer(table, EXTENT)).encode())
        await self._objects.put(_held(self._id, digest := blake3(data).hexdigest()), data)
        added = sum(pack.size for pack in self._packs[known:]) + len(data)
        return Tree(digest=digest, size=declared.size, stored_bytes=added)

    def _chunks_of(self, payload: bytes) -> Extents:
        count = COUNT.unpack_from(payload)[0] if len(payload) >= COUNT.size else 0
        if 0 < count <= min((len(payload) - COUNT.size) // CHUNK.itemsize, _MOST_FILES):
            chunks = np.frombuffer(payload, CHUNK, count, COUNT.size)
            length, stored = (int(chunks[field].sum(dtype=np.uint64)) for field in ("length", "stored"))
            self._room -= length
            fits = (
                length <= MAX_BATCH
                and self._room >= 0
                and COUNT.size + chunks.nbytes + stored == len(payload)
            )
            if fits and chunks["stored"].all() and (chunks["stored"] <= chunks["length"]).all():
                return chunks
        raise self._source.refusal("has a pack whose sizes are impossible")

    async def _store(self, payload: bytes, table: Extents) -> _Received:
        def checked() -> _packing.Pack:
            chunks = [_packing.Chunk(*fields) for fields in table.tolist()]
            start, view = 0, memoryview(payload)[COUNT.size + table.nbytes :]
            for digest, length, stored in chunks:
                if _chunk.verified(view[start : start + stored], length, digest) is None:
                    raise self._source.refusal(f"has a chunk that does not match its digest {digest.hex()}")
                start += stored
            return _packing.pack(self._id, chunks, view, 0, self._key)

        pack = await asyncio.to_thread(checked)
        await self._objects.add(pack.key, pack.data)
        return _Received(pack.key, len(pack.data), blake3(table.tobytes()).digest())

    def _index(self, listing: Listing, extents: Extents) -> Index:
        if not _lie_within(extents, listing.files):
            raise self._source.refusal("has extents that overlap, or lie outside their files")
        packs, found = [self._packs[number] for number in listing.packs], list(uses(extents))
        if [use.pack for use in found] != list(range(len(packs))):
            raise self._source.refusal("has extents in packs that it does not list")
        for use, pack in zip(found, packs, strict=True):
            own, fields = extents[use.rows], ("digest", "length", "stored")
            alike = all((own[field] == use.chunks[field][use.numbers]).all() for field in fields)
            if not alike or blake3(use.table()).digest() != pack.table:
                raise self._source.refusal("has extents that differ from the chunks in its packs")
            stored = use.chunks["stored"] + (TAG if self._key else 0)
            extents["start"][use.rows] = (np.cumsum(stored) - stored)[use.numbers]
            extents["stored"][use.rows] = stored[use.numbers]
        sizes = [(pack.key, pack.size) for pack in packs]
        return Index(self._id, listing.folders, listing.files, sizes, extents, self._key)


def _parsed(source: Reader, kind: type[_R], data: bytes) -> _R:
    try:
        return kind.model_validate_json(data)
    except ValidationError as error:
        first = error.errors(include_input=False)[0]
        fault = f"{'.'.join(map(str, first['loc']))[:80]}: {first['msg'][:200]}".removeprefix(": ")
        raise source.refusal(
            f"has a {kind.__name__.lower()} that this release cannot read ({fault})"
        ) from None


def _listing_fault(listing: Listing, size: int) -> str | None:
    if len(listing.folders) + len(listing.files) > _MOST_FILES or not 0 <= listing.extents <= _MOST_EXTENTS:
        return f"has an image of over {_MOST_FILES:,} files or {_MOST_EXTENTS:,} extents"
    sizes = [size for _, size in listing.files]
    if sum(sizes) != size or not all(0 <= size <= MOST_IMAGE_BYTES for size in sizes):
        return "has an image whose files do not add up to its size"
    folders, taken = {""}, set[str]()
    for number, name in enumerate((*listing.folders, *(name for name, _ in listing.files))):
        if len(name) > _LONGEST_PATH or name.count("/") >= _DEEPEST:
            return f"names {name[:60]!r}, which is too long or too deep"
        last = os.path.basename(name)
        plain = last not in ("", ".", "..") and "\0" not in last and len(last.encode()) <= _LONGEST_NAME
        if not plain or name.startswith("/") or name.rpartition("/")[0] not in folders or name in taken:
            return f"names {name[:60]!r}, which is outside the image, or there twice"
        taken.add(name)
        if number < len(listing.folders):
            folders.add(name)
    return None


def _lie_within(extents: Extents, files: list[tuple[str, int]]) -> bool:
    """And in order, as an index has them."""
    if not (extents["file"] < len(files)).all() or not (extents["offset"] <= MOST_IMAGE_BYTES).all():
        return False
    file, start = extents["file"].astype(np.int64), extents["offset"].astype(np.int64)
    end, sizes = start + extents["length"], np.array([size for _, size in files], np.int64)
    ordered = (file[1:] > file[:-1]) | ((file[1:] == file[:-1]) & (start[1:] >= end[:-1]))
    return bool((end <= sizes[file]).all() and ordered.all())
