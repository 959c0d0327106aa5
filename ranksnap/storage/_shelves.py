"""The cache's files: a folder, or shelf, for each image. All of it is for one thread at a time.

Anything may delete them at any moment, and a crash may leave one torn, so nothing is synced.
"""

import os
import shutil
from collections.abc import Collection
from contextlib import suppress
from functools import cached_property
from pathlib import Path

from ranksnap.storage._objects import Data

_SHARE = 4
"""The cache takes no more than one part in this many of the room that would be free without it."""
_CHECKPOINT = "checkpoint"


class Shelves:
    def __init__(self, folder: Path, limit: int) -> None:
        self._folder, self._limit = folder, limit

    @cached_property
    def _sizes(self) -> dict[Path, int]:
        return {shelf: sum(map(_size, shelf.glob("*"))) for shelf in self._folder.glob("*")}

    def checkpoints(self) -> dict[Path, str]:
        """Whose each shelf is. One that does not say is removed."""
        found = {}
        for shelf in list(self._sizes):
            try:
                found[shelf] = (shelf / _CHECKPOINT).read_text()
            except (OSError, ValueError):
                self.remove(shelf)
        return found

    def make_room(self, size: int = 0, spare: Collection[Path] = (), promised: int = 0) -> bool:
        """Removes shelves, the longest unused first. `promised` bytes of the disk are not free for long."""
        used = {}
        for shelf in list(self._sizes):
            try:
                used[shelf] = shelf.stat().st_mtime_ns
            except OSError:
                del self._sizes[shelf]
        try:
            room = shutil.disk_usage(self._folder if self._folder.exists() else self._folder.parent).free
        except OSError:
            return False
        most = min(self._limit, (room + sum(self._sizes.values()) - promised) // _SHARE)
        for shelf in sorted(used.keys() - spare, key=used.__getitem__):
            if sum(self._sizes.values()) + size > most:
                self.remove(shelf)
        return sum(self._sizes.values()) + size <= most

    def put(self, entry: Path, data: Data, checkpoint: str, spare: Collection[Path], promised: int) -> bool:
        """False if there is no room, or the disk fails."""
        shelf, draft = entry.parent, entry.with_suffix(".tmp")
        self.discard(entry)
        if not self.make_room(len(data), {shelf, *spare}, promised):
            return False
        try:
            if shelf not in self._sizes:
                self._folder.mkdir(0o700, exist_ok=True)
                shelf.mkdir(0o700, exist_ok=True)
                self._sizes[shelf] = 0
                _write(shelf / _CHECKPOINT, checkpoint.encode())
            _write(draft, data)
            draft.rename(entry)
        except OSError:
            with suppress(OSError):
                draft.unlink()
            return False
        self._sizes[shelf] += len(data)
        return True

    def discard(self, entry: Path) -> None:
        with suppress(OSError, KeyError):
            left = self._sizes[entry.parent] - entry.stat().st_size
            entry.unlink()
            self._sizes[entry.parent] = left

    def remove(self, shelf: Path) -> None:
        shutil.rmtree(shelf, ignore_errors=True)
        self._sizes.pop(shelf, None)


def _size(file: Path) -> int:
    try:
        return file.stat().st_size
    except OSError:
        return 0


def _write(file: Path, data: Data) -> None:
    with open(os.open(file, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600), "wb") as stream:
        stream.write(data)
