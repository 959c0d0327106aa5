"""Hands some of an image's files to a sink, and not to the disk.

Invariant: a sink hears of a chunk only after its bytes were verified where they lie, in the sink's buffer.

The work runs in lanes, each a thread with a buffer of its own. A lane reads a folder by itself, since a
trip through the event loop for each pack would hold the interpreter lock for most of the time.
"""

import asyncio
import os
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from typing import NamedTuple, Protocol

import numpy as np

from ranksnap.storage import _chunk, _image, _layout, _tasks
from ranksnap.storage._cipher import TAG
from ranksnap.storage._cutting import MAX_BATCH
from ranksnap.storage._download import Damaged, Extent, by_pack, reported, span_of
from ranksnap.storage._objects import Objects
from ranksnap.storage._packs import Packs, Span
from ranksnap.storage._retries import patience
from ranksnap.storage._tree import Extents, Index


class Part(NamedTuple):
    """Bytes of a file, by their place in it and in a lane's buffer."""

    file: str
    offset: int
    start: int
    length: int


class Sink(Protocol):
    def buffer(self, lane: int) -> memoryview:
        """Of `Stream.buffer_bytes`."""

    def take(self, lane: int, parts: Sequence[Part]) -> None:
        """Called on the lane's thread. The buffer is filled again once it returns."""

    def interrupt(self) -> None:
        """Makes every `take` return or raise, from now on."""


class Stream:
    """Parts come in no order, and each once. What no part covers is zero."""

    def __init__(self, source: Packs, index: Index) -> None:
        self._source, self._index = source, index
        self._packs = by_pack(index.extents)
        self.lanes = min(_most_lanes(source.objects), len(self._packs))
        self.buffer_bytes = max(MAX_BATCH, int(index.extents["length"].max(initial=0)))
        self._holes = sum(size for _, size in index.files) - int(index.extents["length"].sum())
        self._tallies = [_Tally() for _ in range(self.lanes)]
        self._requests: set[asyncio.Task[memoryview | None]] = set()
        self.stopped = False
        """It has failed or was cancelled, which `into` is about to raise."""

    @property
    def done(self) -> int:
        """Bytes of the files, holes included."""
        return self._holes + sum(tally.taken for tally in self._tallies)

    def seconds_left(self) -> float:
        """At the store's speed so far, which shows before the sink has taken anything."""
        packs = sum(tally.packs for tally in self._tallies)
        if packs < self.lanes:
            return float("inf")
        seconds = sum(tally.seconds for tally in self._tallies)
        return (len(self._packs) - packs) * seconds / packs / self.lanes if packs else 0.0

    async def into(self, sink: Sink) -> None:
        """Returns when the sink has taken all. However it ends, no thread touches the sink afterwards."""
        loop, remaining = asyncio.get_running_loop(), iter(self._packs)
        pool = ThreadPoolExecutor(self.lanes or 1, "ranksnap-stream")

        def fetch(span: Span, afresh: bool) -> memoryview | None:
            return asyncio.run_coroutine_threadsafe(self._request(span, afresh), loop).result()

        async def lane(number: int) -> None:
            await _tasks.Threads(pool).run(self._work, number, remaining, sink, fetch)

        try:
            with self._source.transfer():
                await _tasks.together(map(lane, range(self.lanes)))
        except BaseException as error:
            self.stopped = True
            sink.interrupt()
            for request in self._requests:
                request.cancel()
            if isinstance(error, Damaged):
                raise await reported(self._source.objects, self._index, error) from None
            raise
        finally:
            await asyncio.to_thread(pool.shutdown)

    async def _request(self, span: Span, afresh: bool) -> memoryview | None:
        if self.stopped:
            raise asyncio.CancelledError
        with patience():
            request = asyncio.create_task(self._source.read(span, afresh=afresh))
        self._requests.add(request)
        request.add_done_callback(self._requests.discard)
        return await request

    def _work(self, lane: int, remaining: Iterator[Extents], sink: Sink, fetch: "_Fetch") -> None:
        tally, buffer = self._tallies[lane], sink.buffer(lane)
        for extents in remaining:
            if self.stopped:
                return
            began = time.monotonic()
            for parts, last in self._filled(buffer, [Extent(*fields) for fields in extents.tolist()], fetch):
                tally.seconds += time.monotonic() - began
                tally.packs += last
                sink.take(lane, parts)
                tally.taken += sum(part.length for part in parts)
                began = time.monotonic()

    def _filled(
        self, buffer: memoryview, extents: list[Extent], fetch: "_Fetch"
    ) -> Iterator[tuple[list[Part], bool]]:
        """Fills the buffer as often as one pack's chunks need, and says whether that was the last time."""
        parts: list[Part] = []
        start = end = 0
        held = None
        with _Pack(self._source, self._index, extents, fetch) as pack:
            for extent in extents:
                if held != (extent.digest, extent.length):
                    if end + extent.length > len(buffer):
                        yield parts, False
                        parts, end = [], 0
                    start, end, held = end, end + extent.length, (extent.digest, extent.length)
                    pack.unpack(extent, buffer[start:end])
                parts.append(Part(self._index.files[extent.file][0], extent.offset, start, extent.length))
        yield parts, True


def _most_lanes(objects: Objects) -> int:
    """A folder's lanes seldom wait. Were they to fill the processors, they would slow each other and CRIU."""
    busy = max(8, len(os.sched_getaffinity(0)) * 5 // 8)
    return min(_tasks.IN_FLIGHT, busy) if objects.path(_layout.PACKS) else _tasks.IN_FLIGHT


class _Tally:
    """Written by one lane only."""

    taken = packs = 0
    seconds = 0.0


_Fetch = Callable[[Span, bool], memoryview | None]


class _Pack(ExitStack):
    """Whatever goes wrong with a file is left to a request, which retries and explains."""

    def __init__(self, source: Packs, index: Index, extents: list[Extent], fetch: _Fetch) -> None:
        super().__init__()
        self._span, self._fetch = span_of(index, extents), fetch
        self._cipher = index.cipher(extents[0].pack)
        self._may_be_cached = source.cached
        self._fetched: memoryview | None = None
        self._descriptor: int | None = None
        if found := source.file(self._span):
            path, self._base = found
            with suppress(OSError):
                self._descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
                self.callback(os.close, self._descriptor)

    def unpack(self, extent: Extent, place: memoryview) -> None:
        try:
            sound = self._open(extent, place) if self._cipher else self._copy(extent, place)
            if not sound:
                raise Damaged(extent, "altered")
        except Damaged:
            if not self._may_be_cached:
                raise
            self._may_be_cached, self._descriptor = False, None
            self._fetched = self._fetch(self._span, True)
            self.unpack(extent, place)

    def _copy(self, extent: Extent, place: memoryview) -> bool:
        if extent.stored < extent.length:
            _chunk.decompress_into(self._read(extent, _chunk.scratch(extent.stored)), place)
        elif (stored := self._read(extent, place)) is not place:
            np.copyto(np.asarray(place), np.frombuffer(stored, np.uint8))  # which lets go of the interpreter
        return _chunk.digest(place) == extent.digest

    def _open(self, extent: Extent, place: memoryview) -> bool:
        """The cipher's tag covers the chunk's digest, and takes the place of hashing it."""
        assert self._cipher
        room = _chunk.scratch(2 * extent.stored)
        sealed, size = self._read(extent, room[: extent.stored]), extent.stored - TAG
        plain = place if size == extent.length else room[extent.stored :][:size]
        if not self._cipher.open(sealed, extent.start, extent.digest, plain):
            return False
        return plain is place or _chunk.decompress_into(plain, place)

    def _read(self, extent: Extent, room: memoryview) -> memoryview:
        """What is stored. It lies in `room` if it came from a file."""
        if self._fetched is None:
            if self._descriptor is not None:
                with suppress(OSError):
                    _image.read_into(self._descriptor, room, extent.start - self._base)
                    return room
            self._fetched = self._fetch(self._span, False)
        if self._fetched is None:
            raise Damaged(extent, "missing")
        if len(stored := self._fetched[extent.start - self._span.start :][: len(room)]) < len(room):
            raise Damaged(extent, "truncated")
        return stored
