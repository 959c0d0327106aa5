"""Fills new GPU memory from an image, while CRIU and the driver restore the ranks that it is for."""

import socket
from collections.abc import Mapping
from concurrent.futures import Future, wait
from pathlib import Path

from ranksnap.model.errors import StepError
from ranksnap.node.gpu.blocks import Index
from ranksnap.node.gpu.driver import Driver
from ranksnap.node.gpu.gate import Gate
from ranksnap.node.gpu.holders import CONTEXT_BYTES, Holders
from ranksnap.node.gpu.memory import Memory
from ranksnap.node.gpu.transfer import Transfer
from ranksnap.node.linux import wire


class Loading(Transfer):
    def __init__(
        self,
        driver: Driver,
        gate: Gate,
        memory: Memory,
        folder: Path,
        device_map: Mapping[str, str],
        remainder: int,
        seconds: float,
        feed: Path | None = None,
    ) -> None:
        """Begins at once. `remainder` is the GPU memory that the driver will restore, on all GPUs.

        The pages come from the agent's socket `feed`, if that is given, and otherwise from their files.
        """
        self._driver, self._memory, self._seconds = driver, memory, seconds
        self._late = False
        self._holders = Holders(driver, gate, folder)
        memory.expect(index := Index.read(folder))
        self._blocks = {device_map.get(gpu, gpu): index.on(gpu) for gpu in index.gpus}
        self._feeds = {
            gpu: _connect(feed, f"{folder.name}/{n}.pages") for n, gpu in enumerate(self._blocks) if feed
        }
        self._holders.start(list(self._blocks))
        self._created = self._holders.in_background(self._create)
        self._filled = self._holders.in_background(self._fill)
        self._room = self._holders.in_background(lambda: self._has_room(remainder))

    def _create(self) -> None:
        self._holders.each(lambda gpu, holder: holder.create(self._blocks[gpu], self._memory.descriptors))

    def _fill(self) -> None:
        try:
            self._created.result()
            if not self._feeds:
                self._holders.tell("load")
            elif not all(self._holders.each(lambda gpu, holder: holder.feed(self._feeds[gpu])).values()):
                raise StepError("the agent stopped in the middle of sending the GPU memory. Restore again")
        finally:
            for feed in self._feeds.values():
                feed.close()

    def _has_room(self, remainder: int) -> bool:
        """The holders may have begun to take memory by now, which errs on the side of caution."""
        spare = CONTEXT_BYTES + remainder // len(self._blocks)
        needs = {gpu: sum(block.size for block in own.values()) + spare for gpu, own in self._blocks.items()}
        return not self._driver.inventory().obstacle(needs)

    def _await(self, work: Future[None]) -> None:
        self._late = self._late or not wait([work], self._seconds).done
        if self._late:
            self._holders.outlast(work, 0)
            slow = "The store may be too slow" if self._feeds else "Look for an Xid in the kernel's log"
            raise StepError(f"the GPU memory was not filled within {self._seconds:g} s. {slow}")
        work.result()

    def make_way(self) -> None:
        if not self._room.result():
            self.finish()
            self._holders.await_exit()

    def provide(self) -> None:
        self._await(self._created)

    def let_go(self) -> None:
        self._await(self._filled)
        if self._holders.gpus:
            self._await(self._holders.in_background(lambda: self._holders.tell("let_go")))

    def finish(self) -> None:
        try:
            self._await(self._filled)
        finally:
            self._holders.dismiss()

    def close(self) -> None:
        """Gives up, and returns once the holders have left the GPUs."""
        self._holders.outlast(self._filled, 0)
        self._holders.dismiss()
        self._holders.await_exit()


def _connect(feed: Path, file: str) -> socket.socket:
    """In the holder's place, so that the agent never waits for one that has failed to start."""
    wire.send_json(agent := wire.connect(feed), file)
    return agent
