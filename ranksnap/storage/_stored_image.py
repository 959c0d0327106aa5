"""One node's image as it lies in the store, for a reader that treats some of its files apart."""

import asyncio
import mmap
from collections.abc import Callable, Collection, Sequence
from pathlib import Path

from ranksnap.storage import _download
from ranksnap.storage._packs import Packs
from ranksnap.storage._retries import patience
from ranksnap.storage._stream import Part, Stream
from ranksnap.storage._tree import Index


class StoredImage:
    def __init__(self, packs: Packs, index: Index) -> None:
        self._packs, self._index = packs, index
        self.files = dict(index.files)
        """Names and sizes."""

    async def download(
        self,
        names: Collection[str],
        folder: Path,
        progress: Callable[[int], None] = lambda done: None,
        trusted: Collection[str] = (),
    ) -> None:
        """As `Store.download`, for these files. `trusted` names subfolders."""
        index = await asyncio.to_thread(self._index.only, names)
        with patience():
            await _download.download_files(self._packs, index, folder, progress, trusted)

    async def stream(self, names: Collection[str]) -> Stream:
        """Nothing is read until the stream is given a sink."""
        return await asyncio.to_thread(lambda: Stream(self._packs, self._index.only(names)))

    async def verify(self, names: Collection[str], progress: Callable[[int], None]) -> None:
        """Reads every byte of these files, and keeps none."""
        stream, loop = await self.stream(names), asyncio.get_running_loop()
        await stream.into(_Drain(stream, lambda: loop.call_soon_threadsafe(progress, stream.done)))
        progress(stream.done)


class _Drain:
    def __init__(self, stream: Stream, on_take: Callable[[], object]) -> None:
        self._stream, self._on_take = stream, on_take

    def buffer(self, lane: int) -> memoryview:
        return memoryview(mmap.mmap(-1, self._stream.buffer_bytes, flags=mmap.MAP_PRIVATE))

    def take(self, lane: int, parts: Sequence[Part]) -> None:
        self._on_take()

    def interrupt(self) -> None:
        """No `take` ever waits."""
