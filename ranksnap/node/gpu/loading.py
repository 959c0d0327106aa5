"""Fills new GPU memory from an image, while CRIU and the driver restore the ranks that it is for."""

from collections.abc import Mapping
from concurrent.futures import Future
from pathlib import Path

from ranksnap.node.gpu.blocks import Index
from ranksnap.node.gpu.driver import Driver
from ranksnap.node.gpu.gate import Gate
from ranksnap.node.gpu.holders import CONTEXT_BYTES, Holders
from ranksnap.node.gpu.memory import Memory
from ranksnap.node.gpu.transfer import Transfer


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
    ) -> None:
        """Begins at once. `remainder` is the GPU memory that the driver will restore, on all GPUs."""
        self._driver, self._memory, self._seconds = driver, memory, seconds
        self._holders = Holders(driver, gate, folder)
        memory.expect(index := Index.read(folder))
        self._blocks = {device_map.get(gpu, gpu): index.on(gpu) for gpu in index.gpus}
        self._holders.start(list(self._blocks))
        self._created = self._holders.in_background(self._create)
        self._filled = self._holders.in_background(self._fill)
        self._room = self._holders.in_background(lambda: self._has_room(remainder))

    def _create(self) -> None:
        self._holders.each(lambda gpu, holder: holder.create(self._blocks[gpu], self._memory.descriptors))

    def _fill(self) -> None:
        self._created.result()
        self._holders.each(lambda _, holder: holder.order("load"))

    def _has_room(self, remainder: int) -> bool:
        """The holders may have begun to take memory by now, which errs on the side of caution."""
        spare = CONTEXT_BYTES + remainder // len(self._blocks)
        needs = {gpu: sum(block.size for block in own.values()) + spare for gpu, own in self._blocks.items()}
        return not self._driver.inventory().obstacle(needs)

    def _await(self, work: Future[None]) -> None:
        self._holders.outlast(work, self._seconds)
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
            self._await(self._holders.in_background(self._drop))

    def _drop(self) -> None:
        self._holders.each(lambda _, holder: holder.order("let_go"))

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
