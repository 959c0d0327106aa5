"""A node's copy of the store's answers, so that an image is fetched once however many restores read it.

Invariant: the cache is never believed, and never blames the store. Its bytes are the store's own, sealed if
those are, and are verified in the same way. Where that fails, the store is asked again.

A restore that is alone never waits for the cache's disk. What the disk cannot take in time is owed, and is
fetched again once no transfer runs. So is all that comes from a folder, which the kernel has then just read.
Restores that read an image together do wait, and fetch it once.
"""

import asyncio
import os
import time
from collections import Counter
from collections.abc import Awaitable, Callable, Coroutine, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path
from typing import Any
from weakref import WeakValueDictionary

from blake3 import blake3

from ranksnap.model.errors import BadUsage, RanksnapError
from ranksnap.storage import _layout
from ranksnap.storage._objects import Data, Objects
from ranksnap.storage._packs import Packs, Span
from ranksnap.storage._retries import patience
from ranksnap.storage._shelves import Shelves
from ranksnap.storage._tasks import IN_FLIGHT, Threads
from ranksnap.storage._tree import Index

_MOST_UNWRITTEN = 256 << 20
_ASK_SECONDS = 300.0
"""How often the store is asked whether it still has a checkpoint."""


class Cache:
    def __init__(self, folder: Path, limit: int) -> None:
        """It holds up to `limit` bytes. The folder is made when it is first needed."""
        self._folder, self._limit = folder, limit
        self._shelves = Shelves(folder, limit)
        self._writer = Threads(ThreadPoolExecutor(1, "ranksnap-cache-writer"))
        self._readers = Threads(ThreadPoolExecutor(IN_FLIGHT, "ranksnap-cache"))
        self._turns = WeakValueDictionary[Path, asyncio.Lock]()
        self._unwritten: dict[Path, Data] = {}
        self._owed: dict[Path, tuple[_Reader, Span]] = {}
        self._promised = 0
        self._transfers = Counter[_Reader]()
        self._work: set[asyncio.Task[None]] = set()
        self._catching_up = asyncio.Lock()
        self._asked: dict[Path, float] = {}

    async def open(
        self, objects: Objects, tree: str, decode: Callable[[bytes | None], Awaitable[Index]], *, fill: bool
    ) -> tuple[Index, Packs]:
        """Unless it is to `fill` the cache, a restore takes what is there and adds nothing."""
        key, fill = _layout.tree(tree), fill and self._limit > 0
        entry = self._folder / tree / "index"
        async with self._turn(entry):
            found = await self._find(entry)
            if found is not None and await self._readers.run(lambda: blake3(found).hexdigest()) == tree:
                index = await decode(bytes(found))
                with suppress(OSError):
                    os.utime(entry.parent)
            else:
                index = await decode(data := await objects.get(key))
                if not (fill and data):
                    return index, Packs(objects)
                self._write_behind(entry, data, index.checkpoint)
        return index, _Reader(self, objects, entry.parent, index.checkpoint, fill)

    async def tidy(self, objects: Objects) -> None:
        """Gives room back to a disk that has filled, and forgets checkpoints that the store no longer has."""
        await self._writer.run(self._shelves.make_room)
        checkpoints, now = await self._writer.run(self._shelves.checkpoints), time.monotonic()
        self._asked = {shelf: self._asked.get(shelf, now) for shelf in checkpoints}
        for shelf, checkpoint in checkpoints.items():
            if now - self._asked[shelf] >= _ASK_SECONDS:
                self._asked[shelf] = now
                with suppress(BadUsage):  # the shelf's note is damaged
                    if await objects.exists(_layout.manifest(checkpoint)):
                        continue
                await self._writer.run(self._shelves.remove, shelf)

    async def settled(self) -> None:
        """Returns when the cache has nothing left to do in the background."""
        while self._work:
            await asyncio.wait(self._work)

    @contextmanager
    def transfer(self, reader: "_Reader", room: int) -> Iterator[None]:
        self._transfers[reader] += 1
        self._promised += room
        try:
            yield
        finally:
            self._transfers -= Counter([reader])
            self._promised -= room
            self._in_background(self._catch_up())

    async def read(self, reader: "_Reader", span: Span, afresh: bool) -> memoryview | None:
        async with self._turn(entry := reader.entry(span)):
            if afresh:
                self._unwritten.pop(entry, None)
                await self._writer.run(self._shelves.discard, entry)
            elif (found := await self._find(entry)) is not None:
                return memoryview(found)
            data = await reader.objects.get_range(*span)
            if reader.fills and data is not None and len(data) == span.end - span.start:
                self._owed[entry] = reader, span
                behind = sum(map(len, self._unwritten.values())) >= _MOST_UNWRITTEN
                if self._is_shared(reader) or not (behind or reader.objects.path(span.key)):
                    written = self._write_behind(entry, data, reader.checkpoint)
                    if behind:
                        await asyncio.shield(written)
            return data

    def file(self, reader: "_Reader", span: Span) -> tuple[Path, int] | None:
        if os.path.exists(entry := reader.entry(span)):
            return entry, span.start
        if entry in self._unwritten or self._is_shared(reader) or not (path := reader.objects.path(span.key)):
            return None
        if reader.fills:
            self._owed[entry] = reader, span
        return path, 0

    def _is_shared(self, reader: "_Reader") -> bool:
        return any(other is not reader and other.shelf == reader.shelf for other in list(self._transfers))

    def _turn(self, entry: Path) -> asyncio.Lock:
        return self._turns.setdefault(entry, asyncio.Lock())

    async def _find(self, entry: Path) -> Data | None:
        if entry in self._unwritten:
            return self._unwritten[entry]
        try:
            return await self._readers.run(entry.read_bytes)
        except OSError:
            return None

    def _write_behind(self, entry: Path, data: Data, checkpoint: str) -> asyncio.Task[None]:
        async def write() -> None:
            in_use = {reader.shelf for reader in self._transfers}
            if await self._writer.run(self._shelves.put, entry, data, checkpoint, in_use, self._promised):
                self._owed.pop(entry, None)
            if self._unwritten.get(entry) is data:
                del self._unwritten[entry]

        self._unwritten[entry] = data
        return self._in_background(write())

    def _in_background(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        self._work.add(task := asyncio.create_task(work))
        task.add_done_callback(self._work.discard)
        return task

    async def _catch_up(self) -> None:
        async with self._catching_up:
            try:
                while self._owed and not self._transfers:
                    entry, (reader, span) = self._owed.popitem()
                    async with self._turn(entry):
                        await self._make_good(entry, reader, span)
            except RanksnapError:
                self._owed.clear()  # The next restore fetches it.

    async def _make_good(self, entry: Path, reader: "_Reader", span: Span) -> None:
        def is_wanted() -> bool:
            """On the writer's thread, and so after every write that has begun."""
            return not os.path.exists(entry) and self._shelves.make_room(size, [reader.shelf])

        size = span.end - span.start
        if await self._writer.run(is_wanted):
            with patience(False):
                data = await reader.objects.get_range(*span)
            if data is not None and len(data) == size:
                await self._write_behind(entry, data, reader.checkpoint)


class _Reader(Packs):
    """One restore's way to one image."""

    cached = True

    def __init__(self, cache: Cache, objects: Objects, shelf: Path, checkpoint: str, fills: bool) -> None:
        super().__init__(objects)
        self._cache, self.shelf, self.checkpoint, self.fills = cache, shelf, checkpoint, fills

    def entry(self, span: Span) -> Path:
        return self.shelf / blake3(f"{span.key} {span.start} {span.end}".encode()).hexdigest(20)

    def transfer(self, room: int = 0) -> AbstractContextManager[None]:
        return self._cache.transfer(self, room)

    async def read(self, span: Span, *, afresh: bool = False) -> memoryview | None:
        return await self._cache.read(self, span, afresh)

    def file(self, span: Span) -> tuple[Path, int] | None:
        return self._cache.file(self, span)
