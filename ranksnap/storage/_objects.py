"""The few operations that the store needs of obstore, with its errors mapped in one place."""

import errno
import os
import re
from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from datetime import datetime, timedelta
from itertools import count
from pathlib import Path
from typing import NamedTuple, TypeVar

from obstore.exceptions import (
    AlreadyExistsError,
    BaseError,
    PermissionDeniedError,
    UnauthenticatedError,
)
from obstore.store import ObjectStore, from_url

from ranksnap.model.errors import BadUsage, Unavailable
from ranksnap.storage._chunk import same
from ranksnap.storage._retries import Away, passes, retried
from ranksnap.storage._tasks import each

Data = bytes | memoryview
_T = TypeVar("_T")

PROBE = os.urandom(4096)
_FULL = "status code: 507"
_DENIED = re.compile("status code: 40[13]")
"""A listing that is denied has no class of its own."""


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
        except (BaseError, OSError) as error:
            denied = isinstance(error, PermissionDeniedError | UnauthenticatedError | PermissionError)
            if denied or _DENIED.search(str(error)):
                raise Unavailable(
                    f"the store {self.name} refused access: {_cause(error)}. Check the credentials."
                ) from error
            if getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT) or _FULL in str(error):
                raise Unavailable(
                    f"the store {self.name} is full. Remove old checkpoints with `ranksnap rm`."
                ) from error
            problem = f"the store {self.name} cannot be used: {_cause(error)}"
            if passes(error):
                raise Away(problem) from error
            raise Unavailable(f"{problem}. Repair it, or set RANKSNAP_STORE to another.") from error

    async def _once(self, request: Callable[[ObjectStore], Awaitable[_T]]) -> _T:
        with self._mapped():
            return await request(await self._open())

    async def _ask(self, request: Callable[[ObjectStore], Awaitable[_T]]) -> _T:
        """Every request can be repeated, even one that took effect and lost its answer."""
        return await retried(lambda: self._once(request))

    async def _find(self, request: Callable[[ObjectStore], Awaitable[_T]]) -> _T | None:
        async def unless_missing(store: ObjectStore) -> _T | None:
            with suppress(FileNotFoundError):
                return await request(store)
            return None

        return await self._ask(unless_missing)

    async def get(self, key: str) -> bytes | None:
        async def whole(store: ObjectStore) -> bytes:
            return bytes(await (await store.get_async(key)).bytes_async())

        return await self._find(whole)

    async def get_range(self, key: str, start: int, end: int) -> memoryview | None:
        """Shorter than asked if the object is; None if there is no object."""
        try:
            return memoryview(await self._ask(lambda store: store.get_range_async(key, start=start, end=end)))
        except Unavailable:
            # Each kind of store has its own way to refuse a range that lies past the end.
            size = await self.size(key)
            if size is not None and size >= end:
                raise
            return None if size is None else memoryview(b"")

    def path(self, key: str) -> Path | None:
        """Where an object can be read as a file, if it can."""
        return None

    async def size(self, key: str) -> int | None:
        meta = await self._find(lambda store: store.head_async(key))
        return meta["size"] if meta else None

    async def exists(self, key: str) -> bool:
        return await self.size(key) is not None

    async def under(self, folder: str) -> list[Listed]:
        async def listing(store: ObjectStore) -> list[Listed]:
            return [
                Listed(meta["path"], meta["size"], meta["last_modified"])
                async for batch in store.list(folder, chunk_size=1000)
                for meta in batch
            ]

        return await self._ask(listing)

    async def folders(self, folder: str) -> list[str]:
        """The names of those directly below this one."""
        listing = await self._ask(lambda store: store.list_with_delimiter_async(folder))
        return [prefix.rpartition("/")[2] for prefix in listing["common_prefixes"]]

    async def put(self, key: str, data: Data) -> None:
        await self._ask(lambda store: store.put_async(key, data, use_multipart=False))

    async def create(self, key: str, data: Data) -> bool:
        """Compare-and-set: false if the key is taken. The key must be alone in its folder.

        A try of this very call may be what took it, if its answer was lost.
        """
        tries = count()

        async def if_free(store: ObjectStore) -> bool:
            if next(tries):  # A server may refuse a taken key by hanging up in mid-request, every time.
                with suppress(FileNotFoundError):
                    await store.head_async(key)
                    return False
            with suppress(AlreadyExistsError):
                await store.put_async(key, data, mode="create")
                return True
            return False

        return await self._ask(if_free)

    async def add(self, key: str, data: Data) -> bool:
        """Store what is named by its content; false if another writer was first. Durable after `flush`."""
        if await self.create(key, data):
            return True
        # A store also refuses while a rival write is under way, and that one may yet fail.
        if not same(await self.get(key), data):
            await self.put(key, data)
        return False

    async def flush(self, folder: str) -> None:
        """A bucket's writes are durable when they return."""

    async def probe(self, key: str) -> int | None:
        """Writes a little and deletes it, in one try. Returns the free bytes, if the store tells."""
        await self._once(lambda store: store.put_async(key, PROBE, use_multipart=False))
        with suppress(Unavailable):  # An upload needs no right to delete.
            await self._once(lambda store: store.delete_async(key))
        return None

    async def delete(self, keys: Sequence[str]) -> None:
        await each(keys, lambda key: self._find(lambda store: store.delete_async(key)))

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
            # obstore would not repeat a conditional write whose connection was reset. `_retries` does.
            retry_config={"max_retries": 0},
        )
    except (BaseError, ValueError) as error:
        raise BadUsage(f"{url} is not a usable store: {_cause(error)}") from error
    return Objects(url, store)


def _cause(error: Exception) -> str:
    """obstore follows its message with a dump of its internals."""
    return re.sub(r"\s+", " ", str(error).partition("\n\nDebug source")[0])[:400]
