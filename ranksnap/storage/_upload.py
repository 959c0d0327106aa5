"""Sends one node's image: read, cut, hash, leave out what is known, compress, and store as packs."""

import asyncio
import mmap
import random
import struct
from collections.abc import Callable, Collection, Sequence
from pathlib import Path

import numpy as np

from ranksnap.model.manifest import Tree
from ranksnap.storage import _chunk, _cutting, _image, _layout, _packing, _retention, _tasks
from ranksnap.storage._catalog import PLACE, Catalog
from ranksnap.storage._cipher import Key
from ranksnap.storage._cutting import Batch, Piece, Source
from ranksnap.storage._objects import Objects
from ranksnap.storage._tree import EXTENT, Index

_ORIGIN = struct.Struct("<32sIQI")
"""Digest, file, offset and length: the start of an extent."""


async def upload(
    objects: Objects,
    checkpoint: str,
    folder: Path,
    job: str,
    node: str,
    like: Sequence[Tree] | None,
    progress: Callable[[int], None],
    streamed: Collection[str] = (),  # the first release's agent loads this file late, and passes none
    key: Key | None = None,
) -> Tree:
    await _retention.refuse_if_dropped(objects, checkpoint)
    job, node = tag(job, key), tag(node, key)
    async with _tasks.threads() as threads:
        catalog = Catalog(objects, checkpoint, threads, key)
        folders, files = await threads.run(_image.survey, folder)
        await catalog.borrow(job, node, None if like is None else [tree.digest for tree in like])
        sender = _Sender(objects, checkpoint, catalog, threads, progress, key)
        await sender.send(list(_cutting.sources(files, streamed, key)))
        index = await threads.run(sender.index, folders, files)
        data = await threads.run(index.encode)
        digest = (await threads.run(_chunk.digest, data)).hex()
    await objects.flush(_layout.packs(checkpoint))
    await catalog.hold(key for key, _ in index.packs)
    await objects.put(_layout.offer(_layout.Offer(checkpoint, job, node, digest)), b"")
    await objects.put(_layout.tree(digest), data)
    await _retention.refuse_if_dropped(objects, checkpoint)
    return Tree(digest=digest, size=sum(file.size for file in files), stored_bytes=sender.added + len(data))


def tag(name: str, key: Key | None) -> str:
    """Stands for a job or a node in an offer."""
    return _layout.tag(key.veil(name.encode()) if key and name else name)


class _Sender:
    def __init__(
        self,
        objects: Objects,
        checkpoint: str,
        catalog: Catalog,
        threads: _tasks.Threads,
        progress: Callable[[int], None],
        key: Key | None,
    ) -> None:
        self._key = key
        self._objects = objects
        self._checkpoint = checkpoint
        self._catalog = catalog
        self._threads = threads
        self._progress = progress
        self._sources: asyncio.LifoQueue[Source | None] = asyncio.LifoQueue()
        self._unread = 0
        self._origins = bytearray()
        self._done = 0
        self.added = 0

    async def send(self, sources: list[Source]) -> None:
        # Nodes with the same data start at different places, and so share the work of sending it.
        random.shuffle(sources)
        self._unread = len(sources)
        for source in sources:
            self._sources.put_nowait(source)
        if sources:
            await _tasks.together(self._work() for _ in range(_tasks.IN_FLIGHT))

    async def _work(self) -> None:
        """A source is read by one worker at a time, and is handed on before its batch is stored."""
        room = memoryview(mmap.mmap(-1, _packing.LEAD + _cutting.MAX_BATCH, flags=mmap.MAP_PRIVATE))
        buffer = room[_packing.LEAD :]
        while source := await self._sources.get():
            batch = await self._threads.run(source.read, buffer)
            self._unread -= batch.last
            if not batch.last:
                self._sources.put_nowait(source)
            elif not self._unread:
                self._sources.put_nowait(None)
            await self._store(batch, room)
            self._done += batch.covered
            self._progress(self._done)
        self._sources.put_nowait(None)

    async def _store(self, batch: Batch, room: memoryview) -> None:
        digests = await self._threads.run(_digests, batch.pieces, buffer := room[_packing.LEAD :])
        for digest, piece in zip(digests, batch.pieces, strict=True):
            self._origins += _ORIGIN.pack(digest, piece.file, piece.offset, piece.length)
        claimed = await self._catalog.claim(digests)
        if not claimed:
            return

        def make() -> _packing.Pack:
            chunks = _compress([(digests[number], batch.pieces[number]) for number in claimed], buffer)
            return _packing.pack(self._checkpoint, chunks, room, _packing.LEAD, self._key)

        pack = await self._threads.run(make)
        if await self._keep(pack.key, pack.data):
            self.added += len(pack.data)
        self._catalog.record(pack.key, pack.chunks)

    async def _keep(self, key: str, pack: memoryview) -> bool:
        """False if the store had these very bytes already."""
        if (found := await self._objects.get(key)) is None:
            return await self._objects.add(key, pack)
        if _chunk.same(found, pack):
            return False
        await self._objects.put(key, pack)
        await self._objects.delete([_layout.damage_mark(key)])
        return True

    def index(self, folders: list[str], files: list[_image.File]) -> Index:
        table = bytearray()
        for origin in _ORIGIN.iter_unpack(self._origins):
            table += _ORIGIN.pack(*origin) + self._catalog.places[origin[0]]
        assert _ORIGIN.size + PLACE.size == EXTENT.itemsize
        self._origins.clear()
        self._catalog.places.clear()
        extents = np.frombuffer(table, EXTENT)
        extents = extents[np.lexsort((extents["offset"], extents["file"]))]
        # Packs are listed by key, so that the index does not depend on which was stored first.
        known = self._catalog.packs
        packs = sorted({known[number] for number in np.unique(extents["pack"])})
        numbers = {pack: number for number, pack in enumerate(packs)}
        extents["pack"] = np.array([numbers.get(pack, 0) for pack in known], np.uint32)[extents["pack"]]
        sizes = [(file.name, file.size) for file in files]
        return Index(self._checkpoint, folders, sizes, packs, extents, self._key)


def _digests(pieces: list[Piece], buffer: memoryview) -> list[bytes]:
    return [_chunk.digest(buffer[piece.start : piece.start + piece.length]) for piece in pieces]


def _compress(pieces: list[tuple[bytes, Piece]], buffer: memoryview) -> list[_packing.Chunk]:
    """Moves the chunks' stored forms to the front of the buffer."""
    chunks, end = [], 0
    for digest, piece in pieces:
        data = buffer[piece.start : piece.start + piece.length]
        stored = _chunk.compressed(data) or data
        if stored is not data or end != piece.start:
            buffer[end : end + len(stored)] = stored
        chunks.append(_packing.Chunk(digest, piece.length, len(stored)))
        end += len(stored)
    return chunks
