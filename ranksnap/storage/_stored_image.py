"""One node's image as it lies in the store, for a reader that treats some of its files apart."""

import asyncio
from collections.abc import Callable, Collection
from pathlib import Path

from ranksnap.storage import _download
from ranksnap.storage._index import Index
from ranksnap.storage._objects import Objects
from ranksnap.storage._retries import patience
from ranksnap.storage._stream import Stream


class StoredImage:
    def __init__(self, objects: Objects, index: Index) -> None:
        self._objects, self._index = objects, index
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
            await _download.download(self._objects, index, folder, progress, trusted)

    async def stream(self, names: Collection[str]) -> Stream:
        """Nothing is read until the stream is given a sink."""
        return await asyncio.to_thread(lambda: Stream(self._objects, self._index.only(names)))
