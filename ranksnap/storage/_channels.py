"""Where an export goes, and where it comes from: a file, a pipe, or numbered parts in a store."""

import asyncio
import io
import os
import secrets
from collections import deque
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextlib import asynccontextmanager, contextmanager, suppress
from itertools import count
from pathlib import Path
from typing import BinaryIO

from ranksnap.model.errors import NotFound, RanksnapError, Refused, StepError
from ranksnap.storage._objects import Objects
from ranksnap.storage._retries import patience
from ranksnap.storage._tasks import Pipeline

Write = Callable[[bytes], Awaitable[None]]
Read = Callable[[int], Awaitable[bytes]]

_PART = 16 << 20
_PARTS_AT_ONCE = 8


def into_stream(stream: BinaryIO, name: str) -> Write:
    def write(data: bytes) -> None:
        try:
            stream.write(data)
            stream.flush()
        except OSError as error:
            raise StepError(f"cannot write the export to {name}: {error.strerror}.") from None

    return lambda data: asyncio.to_thread(write, data)


@asynccontextmanager
async def into_file(path: Path) -> AsyncIterator[Write]:
    """A new file gets its name only once it is whole. A pipe or a device is written as it is."""
    if path.is_file():
        raise Refused(f"{path} exists. Remove it, or choose another name.")
    draft = path if path.exists() else path.with_name(f".{path.name[:200]}.{secrets.token_hex(4)}.tmp")
    flags = os.O_WRONLY if draft is path else os.O_WRONLY | os.O_CREAT | os.O_EXCL
    try:
        with open(os.open(draft, flags, 0o600), "wb") as file:
            yield into_stream(file, str(path))
            if draft is not path:
                await asyncio.to_thread(os.fsync, file.fileno())
                draft.rename(path)
    except OSError as error:
        raise StepError(f"cannot write the export to {path}: {error.strerror}.") from None
    finally:
        if draft is not path:
            with suppress(OSError):
                draft.unlink()


@asynccontextmanager
async def into_store(objects: Objects, folder: str) -> AsyncIterator[Write]:
    """The first part is written last, so an export that has one is whole."""
    if await objects.exists(_part(folder, 0)):
        raise Refused(f"{objects.name}/{folder} exists. Import it, or delete it.")
    await objects.delete_under(folder)  # what an export that was killed has left
    buffer, numbers, first = bytearray(), count(), list[bytes]()

    async def send() -> None:
        if number := next(numbers):
            await sending.add(objects.put(_part(folder, number), bytes(buffer)))
        else:
            first.append(bytes(buffer))
        buffer.clear()

    async def write(data: bytes) -> None:
        if len(buffer) >= _PART:
            await send()
        buffer.extend(data)

    try:
        async with Pipeline[None](_PARTS_AT_ONCE) as sending:
            yield write
            await send()
        await objects.put(_part(folder, 0), first[0])
    except BaseException:
        with suppress(RanksnapError), patience(False):
            await objects.delete_under(folder)
        raise


def from_stream(stream: BinaryIO, name: str) -> Read:
    def read(size: int) -> bytes:
        """Piece by piece, so that a length which lies takes no memory."""
        data = io.BytesIO()
        try:
            while (left := size - data.tell()) and (piece := stream.read(min(left, _PART))):
                data.write(piece)
        except OSError as error:
            raise StepError(f"cannot read {name}: {error.strerror}. Nothing was imported.") from None
        return data.getvalue()

    return lambda size: asyncio.to_thread(read, size)


@contextmanager
def from_file(path: Path) -> Iterator[Read]:
    try:
        file = path.open("rb")
    except OSError as error:
        raise NotFound(f"cannot read {path}: {error.strerror}.") from None
    with file:
        yield from_stream(file, str(path))


@asynccontextmanager
async def from_store(objects: Objects, folder: str) -> AsyncIterator[Read]:
    if not await objects.exists(_part(folder, 0)):
        raise NotFound(f"there is no whole export at {objects.name}/{folder}.")
    ahead, numbers, part = deque[asyncio.Task[bytes | None]](), count(), io.BytesIO()

    async def read(size: int) -> bytes:
        nonlocal part
        pieces = [part.read(size)]
        while size := size - len(pieces[-1]):
            while len(ahead) < _PARTS_AT_ONCE:
                ahead.append(asyncio.create_task(objects.get(_part(folder, next(numbers)))))
            if not (data := await ahead[0]):
                break
            ahead.popleft()
            pieces.append((part := io.BytesIO(data)).read(size))
        return b"".join(pieces)

    try:
        yield read
    finally:
        for task in ahead:
            task.cancel()
        await asyncio.gather(*ahead, return_exceptions=True)


def _part(folder: str, number: int) -> str:
    return f"{folder}/{number:08}"
