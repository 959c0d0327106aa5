"""The agent's side of rehearsals: lets as many run as the node has memory for, and hears how each ends."""

import asyncio
import socket
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, closing, suppress
from pathlib import Path

from ranksnap.model.errors import StepError
from ranksnap.model.steps import REHEARSE, Done, Placement
from ranksnap.node.agent import keepers
from ranksnap.node.criu import pages
from ranksnap.node.linux import memory
from ranksnap.node.state.image import Image
from ranksnap.node.state.keeper_protocol import RehearsalOrders, Reply

_SPARE_BYTES = 256 << 20
"""For CRIU itself, for page tables, and for the job, which must not be the one to run short."""
_WIND_UP_SECONDS = 2.0


class Stage:
    def __init__(self) -> None:
        self._promised = 0
        """The memory of the rehearsals in progress, which they may not have taken yet."""
        self._freed = asyncio.Condition()

    async def rehearse(self, image: Image, placement: Placement | None, log: Path, seconds: float) -> Done:
        """Raises `StepError` if the image does not restore. Skipped, with a reason, if it cannot be tried."""
        need = await asyncio.to_thread(_memory_for, image)
        async with self._room(need) as free:
            if free < need:
                short = f"it needs {need >> 20:,} MiB of memory, and {max(free, 0) >> 20:,} MiB are free"
                return Done(skipped=True, note=short)
            return await _run(RehearsalOrders(image=image.folder, placement=placement, log=log), seconds)

    @asynccontextmanager
    async def _room(self, need: int) -> AsyncIterator[int]:
        """Waits for other rehearsals while they are what leaves too little. Gives what is free."""
        async with self._freed:
            while (free := memory.free() - self._promised) < need and self._promised:
                await self._freed.wait()
            self._promised += need
        try:
            yield free
        finally:
            self._promised -= need
            async with self._freed:
                self._freed.notify_all()


def _memory_for(image: Image) -> int:
    """Neither the processes' own memory nor the GPUs' is part of it."""
    image.read()  # which says so if the image is gone
    files = (file for file in (image.shm, *image.criu.iterdir()) if not file.name.startswith(pages.PREFIX))
    return _SPARE_BYTES + sum(file.stat().st_size for file in files)


async def _run(orders: RehearsalOrders, seconds: float) -> Done:
    ours, theirs = socket.socketpair()
    with theirs:
        keepers.spawn(orders.replace(asker=theirs.fileno()))
    reader, writer = await asyncio.open_unix_connection(sock=ours)
    try:
        answer = await asyncio.wait_for(reader.read(), seconds)
    except TimeoutError:
        raise StepError(f"the image would not restore: CRIU did not finish within {seconds:g} s") from None
    finally:
        with closing(writer), suppress(TimeoutError):
            writer.write_eof()
            await asyncio.wait_for(reader.read(), _WIND_UP_SECONDS)
    if not answer:
        return Done(skipped=True, note="its process was killed, perhaps for want of memory")
    return Reply.model_validate_json(answer).unwrap(REHEARSE)
