"""A store in a folder. obstore reads it; it is written here, since obstore neither syncs nor hides files."""

import errno
import os
import secrets
import shutil
import sys
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

from obstore.store import LocalStore, ObjectStore

from ranksnap.storage._layout import DROPPED
from ranksnap.storage._objects import PROBE, Data, Objects
from ranksnap.storage._tasks import IN_FLIGHT, Threads

_ATTEMPTS = 5
_threads = Threads(ThreadPoolExecutor(IN_FLIGHT, "ranksnap-folder"))


class Folder(Objects):
    """Needs only an atomic rename of its file system: no hard links and no locks."""

    def __init__(self, root: Path) -> None:
        super().__init__(str(root))
        self._root = root

    async def _open(self) -> ObjectStore:
        if self._store is None:
            self._store = await _threads.run(self._make)
        return self._store

    def _make(self) -> ObjectStore:
        if not self._root.is_dir():
            self._root.mkdir(0o700, parents=True, exist_ok=True)
            _sync(self._root.parent)
        # Made early, so that a checkpoint can still be dropped when the disk has no room for a folder.
        with suppress(OSError):
            (self._root / DROPPED).mkdir(0o700)
            _sync(self._root / DROPPED)
        return LocalStore(self._root, automatic_cleanup=True)

    def path(self, key: str) -> Path | None:
        return None if {"", ".", ".."} & set(key.split("/")) else self._root / key

    async def put(self, key: str, data: Data) -> None:
        await self._write(_replace, key, data)
        await self.flush(os.path.dirname(key))

    async def create(self, key: str, data: Data) -> bool:
        created = await self._write(_create, key, data)
        await self.flush(os.path.dirname(key))
        return created

    async def add(self, key: str, data: Data) -> bool:
        return await self._write(_replace, key, data)

    async def flush(self, folder: str) -> None:
        def sync_upwards() -> None:
            for path in (Path(folder), *Path(folder).parents):
                with suppress(FileNotFoundError):
                    _sync(self._root / path)

        await self._ask(lambda _: _threads.run(sync_upwards))

    async def probe(self, key: str) -> int:
        def write_and_measure() -> int:
            draft = _draft_of(self._root / key)
            try:
                _fill(draft, PROBE)
            finally:
                draft.unlink(missing_ok=True)
            room = os.statvfs(self._root)
            # Some network file systems report no size at all.
            return room.f_bfree * room.f_frsize if room.f_blocks else sys.maxsize

        return await self._once(lambda _: _threads.run(write_and_measure))

    async def _write(self, write: Callable[[Path, Data], bool], key: str, data: Data) -> bool:
        def attempt() -> bool:
            # A folder is made when it is found missing, and a deletion may take it away again.
            for _ in range(_ATTEMPTS):
                with suppress(FileNotFoundError):
                    return write(self._root / key, data)
                for folder in reversed(Path(key).parents):
                    with suppress(FileExistsError, FileNotFoundError):
                        (self._root / folder).mkdir(0o700)
            return write(self._root / key, data)

        return await self._ask(lambda _: _threads.run(attempt))


def _draft_of(path: Path) -> Path:
    return path.with_name(f"{path.name}.{secrets.token_hex(8)}.tmp")


def _fill(path: Path, data: Data) -> None:
    with open(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "wb") as file:
        file.write(data)
        file.flush()
        os.fsync(file.fileno())


def _replace(path: Path, data: Data) -> bool:
    draft = _draft_of(path)
    try:
        _fill(draft, data)
        new = not path.exists()
        draft.rename(path)
    except OSError:
        draft.unlink(missing_ok=True)
        raise
    return new


def _create(path: Path, data: Data) -> bool:
    """Renaming a folder onto one that has a file in it fails, which makes a compare-and-set."""
    draft = _draft_of(path.parent)
    draft.mkdir(0o700)
    try:
        _fill(draft / path.name, data)
        _sync(draft)
        draft.rename(path.parent)
    except OSError as error:
        shutil.rmtree(draft, ignore_errors=True)
        if error.errno in (errno.ENOTEMPTY, errno.EEXIST):
            return False
        raise
    return True


def _sync(folder: Path) -> None:
    descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno != errno.EINVAL:  # Some network file systems have nothing to sync in a folder.
            raise
    finally:
        os.close(descriptor)
