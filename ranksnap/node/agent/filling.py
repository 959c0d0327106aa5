"""The agent's part in filling the GPUs for a restore. It begins with `fetch`, and goes on while CRIU runs."""

import asyncio
import secrets
import socket
from collections.abc import Awaitable, Callable
from contextlib import ExitStack, suppress
from pathlib import Path

from ranksnap.node.agent.feed import HolderGone, feed
from ranksnap.node.linux import wire
from ranksnap.storage import StoredImage, Stream

_POLL_SECONDS = 0.01

Start = Callable[[Path | None], Awaitable[object]]
"""Has the keeper start the holders. It connects each to the socket at that path, if there is one."""


class Filling:
    def __init__(self, start: Start, source: StoredImage | None, folder: Path, seconds: float) -> None:
        """Without a `source`, the holders read the image's files. `folder` is for the socket.

        A holder that is silent for `seconds` is taken to hang.
        """
        self._seconds = seconds
        self._stream: Stream | None = None
        self._task = asyncio.create_task(self._run(start, source, folder))
        self._task.add_done_callback(lambda _: self.failed)  # or asyncio logs an error that nobody asked for

    async def _run(self, start: Start, source: StoredImage | None, folder: Path) -> None:
        if not source:
            await start(None)
            return
        # A new name each time, or the keeper would take the order for a repeat.
        path = folder / f"feed-{secrets.token_hex(8)}.sock"
        with ExitStack() as stack:
            with wire.listen(path, 0o600) as listener:
                try:
                    await start(path)
                finally:
                    path.unlink()
                holders = dict(_accepted(listener, stack))
            self._stream = await source.stream(holders)
            sizes = {name: source.files.get(name, 0) for name in holders}
            await feed(self._stream, holders, sizes, self._seconds)

    @property
    def done(self) -> int:
        """Bytes of the image."""
        return self._stream.done if self._stream else 0

    @property
    def failed(self) -> bool:
        return self._task.done() and (self._task.cancelled() or self._task.exception() is not None)

    def check(self) -> None:
        if self._task.done():
            self._task.result()

    async def near_end(self, seconds: float, watch: Callable[[], None]) -> None:
        """Returns once the rest should take no longer than that, and calls `watch` meanwhile."""
        while not self._task.done() and not self._within(seconds):
            await asyncio.wait([self._task], timeout=_POLL_SECONDS)
            watch()
        self.check()

    def _within(self, seconds: float) -> bool:
        return bool(self._stream and not self._stream.stopped and self._stream.seconds_left() <= seconds)

    async def raise_own_failure(self) -> None:
        """Of which the keeper knows only that the feed broke off."""
        if self._stream and self._stream.stopped:
            await asyncio.wait([self._task])
            with suppress(HolderGone, asyncio.CancelledError):
                self._task.result()

    def cancel(self) -> None:
        self._task.cancel()


def _accepted(listener: socket.socket, stack: ExitStack) -> list[tuple[str, socket.socket]]:
    """The keeper has made every connection, and has sent the name of its holder's file on it."""
    listener.setblocking(False)
    found = []
    with suppress(BlockingIOError):
        while True:
            holder = stack.enter_context(listener.accept()[0])
            if frame := wire.receive(holder):
                found.append((frame.json(), holder))
    return found
