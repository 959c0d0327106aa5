"""Bounded concurrency that leaves nothing running behind it."""

import asyncio
import ctypes
import os
from collections import deque
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager
from typing import Any, Generic, Self, TypeVar

_T = TypeVar("_T")

IN_FLIGHT = 20
"""Requests at once. Each holds one pack at most, which bounds a transfer's memory."""
_MOST_THREADS = 8
"""More only queue for the interpreter lock, and take cores from the job."""
_M_ARENA_MAX = -8


def bound_memory() -> None:
    """For a process that moves images, before it starts threads.

    glibc would keep freed packs in a heap for each thread, and obstore has a thread for each core.
    """
    ctypes.CDLL(None).mallopt(_M_ARENA_MAX, 2)


async def together(work: Iterable[Coroutine[Any, Any, None]]) -> None:
    """The first failure cancels the rest, and is raised as it is."""
    try:
        async with asyncio.TaskGroup() as group:
            for coroutine in work:
                group.create_task(coroutine)
    except ExceptionGroup as failures:
        first = failures.exceptions[0]
        raise first from first.__cause__


async def each(items: Iterable[_T], handle: Callable[[_T], Awaitable[None]]) -> None:
    remaining = iter(items)

    async def work() -> None:
        for item in remaining:
            await handle(item)

    await together(work() for _ in range(IN_FLIGHT))


class Threads:
    """The store's own, so that slow disks never starve the event loop's shared threads."""

    def __init__(self, pool: ThreadPoolExecutor) -> None:
        self._pool = pool

    async def run(self, function: Callable[..., _T], *arguments: object) -> _T:
        return await asyncio.get_running_loop().run_in_executor(self._pool, function, *arguments)


@asynccontextmanager
async def threads() -> AsyncIterator[Threads]:
    """On the way out, cancelled or not, waits until no thread touches the image any more."""
    pool = ThreadPoolExecutor(min(len(os.sched_getaffinity(0)) + 1, _MOST_THREADS), "ranksnap-store")
    try:
        yield Threads(pool)
    finally:
        await asyncio.to_thread(pool.shutdown, cancel_futures=True)


class Pipeline(Generic[_T]):
    """Runs several pieces of work at once, and hands their results on in order.

    Work that has begun is never cancelled, so nothing is written after the pipeline has been left.
    """

    def __init__(self, width: int, use: Callable[[_T], Awaitable[None]] | None = None) -> None:
        self._width, self._use = width, use
        self._running = deque[asyncio.Task[_T]]()

    async def add(self, work: Coroutine[Any, Any, _T]) -> None:
        self._running.append(asyncio.create_task(work))
        await self._drain(self._width - 1)

    async def _drain(self, left: int) -> None:
        while len(self._running) > left:
            result = await asyncio.shield(self._running[0])
            self._running.popleft()
            if self._use:
                await self._use(result)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, kind: type[BaseException] | None, *_: object) -> None:
        try:
            if not kind:
                await self._drain(0)
        finally:
            await asyncio.gather(*self._running, return_exceptions=True)
