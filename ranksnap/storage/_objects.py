"""The few operations that the store needs of obstore, with its errors mapped in one place."""

import errno
import os
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from datetime import datetime, timedelta
from typing import NamedTuple

from obstore.exceptions import (
    AlreadyExistsError,
    BaseError,
    PermissionDeniedError,
    UnauthenticatedError,
)
from obstore.store import ObjectStore, from_url

from ranksnap.model.errors import BadUsage, Unavailable
from ranksnap.storage._tasks import each

Data = bytes | memoryview


class Listed(NamedTuple):
    key: str
    size: int
    modified: datetime


class Objects:
    """A bucket. Writes are atomic, and seen by every later read and listing."""

    def __init__(self, name: str, store: ObjectStore | None = None) -> None:
        self.name = name
        self._store = store

    async def _open(self) -> ObjectStore:
        assert self._store is not None
        return self._store

    @contextmanager
    def _mapped(self) -> Iterator[None]:
        try:
            yield
        except (PermissionDeniedError, UnauthenticatedError, PermissionError) as error:
            raise Unavailable(
                f"the store {self.name} refused access: {_cause(error)}. Check the credentials."
            ) from error
        except (BaseError, OSError) as error:
            if getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT):
                raise Unavailable(
                    f"the store {self.name} is full. Remove old checkpoints with `ranksnap rm`."
                ) from error
            raise Unavailable(f"the store {self.name} cannot be used: {_cause(error)}") from error

    async def get(self, key: str) -> bytes | None:
        with self._mapped():
            store = await self._open()
            with suppress(FileNotFoundError):
                return bytes(await (await store.get_async(key)).bytes_async())
        return None

    async def get_range(self, key: str, start: int, end: int) -> memoryview | None:
        """Shorter than asked if the object is; None if there is no object."""
        try:
            with self._mapped():
                store = await self._open()
                return memoryview(await store.get_range_async(key, start=start, end=end))
        except Unavailable:
            # Each kind of store has its own way to refuse a range that lies past the end.
            size = await self.size(key)
            if size is not None and size >= end:
                raise
            return None if size is None else memoryview(b"")

    async def size(self, key: str) -> int | None:
        with self._mapped():
            store = await self._open()
            with suppress(FileNotFoundError):
                return (await store.head_async(key))["size"]
        return None

    async def exists(self, key: str) -> bool:
        return await self.size(key) is not None

    async def under(self, folder: str) -> list[Listed]:
        with self._mapped():
            store = await self._open()
            return [
                Listed(meta["path"], meta["size"], meta["last_modified"])
                async for batch in store.list(folder, chunk_size=1000)
                for meta in batch
            ]

    async def folders(self, folder: str) -> list[str]:
        """The names of those directly below this one."""
        with self._mapped():
            listing = await (await self._open()).list_with_delimiter_async(folder)
        return [prefix.rpartition("/")[2] for prefix in listing["common_prefixes"]]

    async def put(self, key: str, data: Data) -> None:
        with self._mapped():
            await (await self._open()).put_async(key, data, use_multipart=False)

    async def create(self, key: str, data: Data) -> bool:
        """Compare-and-set: false if the key is taken. The key must be alone in its folder."""
        with self._mapped(), suppress(AlreadyExistsError):
            await (await self._open()).put_async(key, data, mode="create")
            return True
        return False

    async def add(self, key: str, data: Data) -> bool:
        """Store what is named by its content; false if another writer was first. Durable after `flush`."""
        if await self.create(key, data):
            return True
        # A store also refuses while a rival write is under way, and that one may yet fail.
        if await self.size(key) != len(data):
            await self.put(key, data)
        return False

    async def flush(self, folder: str) -> None:
        """A bucket's writes are durable when they return."""

    async def delete(self, keys: Sequence[str]) -> None:
        async def delete_one(key: str) -> None:
            with self._mapped():
                store = await self._open()
                with suppress(FileNotFoundError):
                    await store.delete_async(key)

        await each(keys, delete_one)

    async def delete_under(self, folder: str) -> None:
        await self.delete([item.key for item in await self.under(folder)])


def open_bucket(url: str) -> Objects:
    endpoint = os.environ.get("AWS_ENDPOINT_URL") or os.environ.get("AWS_ENDPOINT", "")
    try:
        store = from_url(
            url,
            client_options={
                "allow_http": endpoint.startswith("http://"),
                "connect_timeout": timedelta(seconds=5),
                "timeout": timedelta(seconds=60),
            },
            # Brief, because the workflow retries the step, and an upload resumes.
            retry_config={"max_retries": 5, "retry_timeout": timedelta(seconds=15)},
        )
    except (BaseError, ValueError) as error:
        raise BadUsage(f"{url} is not a usable store: {_cause(error)}") from error
    return Objects(url, store)


def _cause(error: Exception) -> str:
    """obstore follows its message with a dump of its internals."""
    return re.sub(r"\s+", " ", str(error).partition("\n\nDebug source")[0])[:400]
