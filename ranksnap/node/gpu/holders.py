"""The keeper's end of the holders: one process for each GPU, which copies its memory. See `node/holder/`.

A holder has only copies of the keeper's descriptors. So it may die or be killed at any time, and that costs
no more than its operation.
"""

import os
import socket
import subprocess
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

from ranksnap.model.errors import StepError
from ranksnap.node.gpu.blocks import Block
from ranksnap.node.gpu.descriptors import Descriptors
from ranksnap.node.gpu.driver import Driver
from ranksnap.node.gpu.gate import Gate
from ranksnap.node.linux import python, wire

PROGRAM = "ranksnap.node.holder"
CONTEXT_BYTES = 2 << 30
"""A holder runs beside the ranks only on a GPU that has this much to spare. It takes about a quarter."""
POLL_SECONDS = 0.05
_MOST_THREADS = 12
_EXIT_SECONDS = 10.0
_T = TypeVar("_T")


class Holder:
    def __init__(self, driver: Driver, gpu: str, stem: Path, threads: int) -> None:
        self._name = f"the holder of {gpu}"
        self._socket, theirs = socket.socketpair()
        env = {name: value for name, value in os.environ.items() if not name.startswith("CUDA_")}
        env |= driver.environment | {"CUDA_VISIBLE_DEVICES": gpu, "CUDA_DEVICE_MAX_CONNECTIONS": "1"}
        command = [*python.bare(PROGRAM), str(stem), str(threads)]
        with theirs:
            self._process = subprocess.Popen(command, stdin=theirs.fileno(), env=env, start_new_session=True)

    def order(self, verb: str, *arguments: object) -> Any:
        return self._exchange([verb, *arguments], ()).json()["result"]

    def take(self, blocks: Mapping[int, Block], descriptors: Descriptors | Mapping[int, int]) -> None:
        for batch in _batches(blocks):
            self._exchange(["take", _sizes(blocks, batch)], [descriptors[number] for number in batch])

    def create(self, blocks: Mapping[int, Block], descriptors: Descriptors) -> None:
        for batch in _batches(blocks):
            fds = self._exchange(["create", _sizes(blocks, batch)], ()).fds
            descriptors.keep(dict(zip(batch, fds, strict=False)))
            if len(fds) < len(batch):
                raise StepError("the job's keeper has too many open files. Raise the agent's `ulimit -Hn`")

    def feed(self, agent: socket.socket) -> bool:
        """Fills its memory from the agent, and says whether all of it came."""
        with agent:
            return bool(self._exchange(["feed"], [agent.fileno()]).json()["result"])

    def _exchange(self, order: list[object], fds: Sequence[int]) -> wire.Frame:
        with suppress(ConnectionError):  # it may have said why
            wire.send_json(self._socket, order, fds)
        if not (frame := wire.receive(self._socket, with_fds=True)):
            raise StepError(f"{self._name} has died")
        if error := frame.json().get("error"):
            raise StepError(f"{self._name} failed: {error}")
        return frame

    @property
    def alive(self) -> bool:
        return self._process.poll() is None

    def kill(self) -> None:
        self._process.kill()
        self._socket.shutdown(socket.SHUT_RDWR)

    def wait(self) -> None:
        """Until it has given its GPU memory up."""
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(_EXIT_SECONDS)


def _batches(blocks: Mapping[int, Block]) -> list[list[int]]:
    numbers = list(blocks)
    return [numbers[first : first + wire.MOST_FDS] for first in range(0, len(numbers), wire.MOST_FDS)]


def _sizes(blocks: Mapping[int, Block], batch: list[int]) -> list[tuple[int, int | None]]:
    return [(blocks[number].size, blocks[number].numa) for number in batch]


class Holders:
    """Those of one operation, and the work that they do beside the keeper's steps."""

    def __init__(self, driver: Driver, gate: Gate, folder: Path) -> None:
        self._driver = driver
        self._gate = gate
        self._folder = folder
        self._all: dict[str, Holder] = {}
        self._leaving: list[threading.Thread] = []
        self._closed = False
        self._changing = threading.Lock()

    @property
    def gpus(self) -> list[str]:
        """Those whose holder is alive."""
        return [gpu for gpu, holder in self._all.copy().items() if holder.alive]

    def start(self, gpus: Sequence[str]) -> None:
        """`gpus` are in the order of their files."""
        threads = max(2, min(_MOST_THREADS, len(os.sched_getaffinity(0)) // len(gpus)))
        with self._changing:
            if self._closed:
                raise StepError("the copy of the GPU memory was given up")
            for number, gpu in enumerate(gpus):
                self._all[gpu] = Holder(self._driver, gpu, self._folder / str(number), threads)

    def each(self, work: Callable[[str, Holder], _T]) -> dict[str, _T]:
        """All at once."""
        if not (holders := self._all.copy()):
            raise StepError("the copy of the GPU memory was given up")
        with ThreadPoolExecutor(len(holders)) as pool:
            return dict(zip(holders, pool.map(work, holders, holders.values()), strict=True))

    def tell(self, verb: str) -> None:
        self.each(lambda _, holder: holder.order(verb))

    def dismiss(self, *, for_good: bool = True) -> None:
        """They do nothing more, though they may take a moment to go."""
        with self._changing:
            holders, self._all = list(self._all.values()), {}
            self._closed |= for_good
            for holder in holders:
                holder.kill()
            if holders:
                self._leaving.append(threading.Thread(target=self._see_off, args=(holders,), daemon=True))
                self._leaving[-1].start()

    def await_exit(self) -> None:
        for thread in self._leaving:
            thread.join()

    def _see_off(self, holders: list[Holder]) -> None:
        for holder in holders:
            holder.wait()
        with suppress(OSError, StepError):  # the job has ended
            self._gate.note_crowded(False)

    def in_background(self, work: Callable[[], _T]) -> Future[_T]:
        pool = ThreadPoolExecutor(1)
        try:
            return pool.submit(work)
        finally:
            pool.shutdown(wait=False)

    def outlast(self, work: Future[Any], seconds: float, wanted: Callable[[], bool] = lambda: True) -> None:
        """Returns once the work has ended. It is made to fail if it takes too long, or is not wanted."""
        deadline = time.monotonic() + seconds
        while not work.done() and wanted() and time.monotonic() < deadline:
            wait([work], POLL_SECONDS)
        if not work.done():
            self.dismiss()
            wait([work])
