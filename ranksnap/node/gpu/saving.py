"""Copies the memory that a node's ranks own into their image, while the driver and CRIU save the rest.

A copy counts only if all of the memory was read before the ranks ran again. Some of it may then still be in a
stash on the GPU. Once that has reached the image too, the keeper writes the file `whole`.
"""

import fcntl
import os
import shutil
import threading
import time
from collections.abc import Callable, Collection, Mapping, Sequence
from concurrent.futures import Future
from contextlib import suppress
from pathlib import Path

from ranksnap.model.errors import Refused, StepError
from ranksnap.model.process import Process
from ranksnap.node.gpu import blocks, host_memory
from ranksnap.node.gpu.blocks import Index
from ranksnap.node.gpu.descriptors import Descriptors
from ranksnap.node.gpu.driver import Driver, Inventory
from ranksnap.node.gpu.gate import Gate
from ranksnap.node.gpu.holders import CONTEXT_BYTES, POLL_SECONDS, Holder, Holders
from ranksnap.node.gpu.memory import Memory
from ranksnap.node.gpu.room import demand_room_to_renew, margin, mib, unshared
from ranksnap.node.gpu.transfer import Transfer
from ranksnap.node.linux.syscalls import closing

_WHOLE = "whole"
_LAST_SECONDS = 10.0
DIRECT_BYTES = 20 << 30
"""About as much of a GPU as reaches the host while the driver and CRIU work. Only the rest is stashed."""
_GROWTH = 1.03
"""The job runs on between the look at its memory and the pause."""


class Saving(Transfer):
    def __init__(
        self,
        driver: Driver,
        gate: Gate,
        memory: Memory,
        folder: Path,
        seconds: float,
        wanted: Callable[[], bool],
    ) -> None:
        """The ranks wait for the copy for at most `seconds`, and only while it is `wanted`."""
        self._driver, self._gate, self._memory, self._folder = driver, gate, memory, folder
        self._seconds, self._wanted = seconds, wanted
        self._holders = Holders(driver, gate, folder)
        self._pinned: dict[str, int] = {}
        self._early = False
        """Whether the holders have room beside the ranks. Otherwise they take turns with them."""
        self._begun = threading.Event()
        self._deciding = threading.Lock()
        self._unshared: set[str] = set()
        self._rooms: dict[str, int] = {}
        """For a stash on each GPU."""
        self._stashed = False
        self._copy: Future[None] | None = None
        """Until the memory may change."""
        self._completion: Future[None] | None = None
        self._farewell: Future[None] | None = None
        self.notes: list[str] = []
        """Why the pause is longer."""

    def prepare(self, processes: Sequence[Process], renewing: Collection[Process]) -> None:
        """While the job runs: starts the holders, and has them make room for the pages that hold data."""
        host_memory.free(self._folder)
        found = self._driver.inventory()
        try:
            if (needs := self._look(processes, renewing, found)) is not None:
                self._make_room(sum(needs.values()), exact=True)
                self._in_time(lambda: self._pin({gpu: int(size * _GROWTH) for gpu, size in needs.items()}))
                self._early = True
                threading.Thread(target=self._watch, daemon=True).start()
        except BaseException:
            self.close()
            raise

    def _look(
        self, processes: Sequence[Process], renewing: Collection[Process], found: Inventory
    ) -> dict[str, int] | None:
        """The bytes of data on each GPU. None if no holder can run yet."""
        with self._memory.listed(processes) as listed:
            groups = [same for same in listed if same[0].kind != "open" and same[0].size]
            index, needs = blocks.index_of(groups, renewing, found.gpus[0].uuid), {}
            demand_room_to_renew(index, found, processes)
            self._unshared = unshared(found, processes)
            if obstacle := found.obstacle(dict.fromkeys(index.gpus, CONTEXT_BYTES)):
                self._note(f"{obstacle}, so its memory is copied only once the ranks have left it")
            if obstacle or not index.gpus:
                return None
            fds = {number: same[0].fd for number, same in enumerate(groups)}
            self._gate.note_crowded(True)
            self._holders.start(index.gpus)
            # A block that the job frees in the meantime stays taken, so they let go at once.
            self._in_time(lambda: needs.update(self._scan(index, fds)))
            self._in_time(lambda: self._holders.tell("let_go"))
            return needs

    def _in_time(self, work: Callable[[], object]) -> None:
        self._holders.outlast(done := self._holders.in_background(work), self._seconds)
        done.result()

    def _scan(self, index: Index, fds: Descriptors | Mapping[int, int]) -> dict[str, int]:
        def scan(gpu: str, holder: Holder) -> int:
            holder.take(index.on(gpu), fds)
            return int(holder.order("scan"))

        return self._holders.each(scan)

    def _make_room(self, need: int, *, exact: bool) -> None:
        """Unless it is `exact`, some of the `need` may turn out to be empty."""
        self._folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        room, disk = host_memory.spare(os.getpid()), shutil.disk_usage(self._folder).free
        if need * _GROWTH <= room or (not exact and disk < room):
            host_memory.mount(self._folder, 2 * room + CONTEXT_BYTES)
        elif need <= disk or not exact:
            self._note(f"its {mib(need)} go to the disk, since only {mib(room)} of host memory are spare")
        else:
            raise Refused(
                f"the job has {mib(need)} on the GPUs, and its node has {mib(room)} of memory to spare and "
                f"{mib(disk)} free in {self._folder.parent.parent}. Set RANKSNAP_NODE_DIR to a larger disk."
            )

    def _pin(self, needs: Mapping[str, int]) -> None:
        more = sum(max(0, size - self._pinned.get(gpu, 0)) for gpu, size in needs.items())
        if self._folder.is_mount() and (more or not self._pinned):
            if more > host_memory.spare(os.getpid()):
                raise StepError(f"the node has no memory for another {mib(more)} of the job's GPU memory")
            self._holders.each(lambda gpu, holder: holder.order("pin", needs[gpu]))
            self._pinned = {gpu: max(size, self._pinned.get(gpu, 0)) for gpu, size in needs.items()}

    def _watch(self) -> None:
        """Holders that wait for the pause give way to a rank that runs short, and do not wait for ever."""
        deadline = time.monotonic() + self._seconds
        with suppress(OSError, StepError):  # the job has ended
            while not self._gate.cramped and self._folder.exists() and time.monotonic() < deadline:
                if self._begun.wait(POLL_SECONDS):
                    return
        with self._deciding:
            if not self._begun.is_set():
                self._note("its holders had to leave before the pause, to make room on the GPU")
                self._leave()

    def _leave(self) -> None:
        self._early, self._pinned = False, {}
        self._holders.dismiss(for_good=False)

    def begin(self) -> None:
        """Once the keeper has the descriptors, and before the ranks let go."""
        index = self._memory.index
        with self._deciding:
            self._begun.set()
        if self._early and self._holders.gpus != index.gpus:
            self._note("a holder has died, or the job has begun to use another GPU")
            self._leave()
        if self._early:
            self._measure_rooms(index)
        else:
            self._holders.await_exit()
            host_memory.free(self._folder)
        if index.blocks:
            if not self._early:
                self._make_room(index.size, exact=False)
            index.write(self._folder)

    def _measure_rooms(self, index: Index) -> None:
        """While the ranks are idle but still on the GPUs: they must find all that they have now again."""

        def room(gpu: str, holder: Holder) -> int:
            own = index.on(gpu).values()
            worth_it = gpu in self._unshared and sum(block.size for block in own) > DIRECT_BYTES
            return int(holder.order("free_bytes")) - margin(own) if worth_it else 0

        if index.size > DIRECT_BYTES:
            rooms = self._holders.in_background(lambda: self._holders.each(room))
            self._holders.outlast(rooms, self._seconds, self._wanted)
            self._rooms = rooms.result()

    def ranks_have_let_go(self) -> None:
        """From now on not even the processor writes to the memory."""
        if self._early:
            self._start()

    def ranks_have_left(self) -> None:
        """The driver has saved and ended their contexts."""
        if not self._early and self._memory.index.blocks:
            self._start()

    def _start(self) -> None:
        lock = os.open(self._folder, os.O_DIRECTORY)
        fcntl.flock(lock, fcntl.LOCK_EX)
        index = self._memory.index

        def save(gpu: str, holder: Holder) -> bool:
            return bool(holder.order("save", DIRECT_BYTES, self._rooms.get(gpu, 0)))

        def copy() -> None:
            if index.gpus:
                if not self._early:
                    self._holders.start(index.gpus)
                self._pin(self._scan(index, self._memory.descriptors))
                self._stashed = any(self._holders.each(save).values())
                # They will be busy with their stashes when a renewal needs this.
                self._holders.tell("let_go" if self._stashed else "complete")

        def complete() -> None:
            with closing(lock):
                copied.result()
                if self._stashed:
                    self._holders.tell("complete")
                (self._folder / _WHOLE).touch()

        self._copy = copied = self._holders.in_background(copy)
        self._completion = self._holders.in_background(complete)

    def _await(self) -> None:
        if self._copy:
            self._holders.outlast(self._copy, self._seconds, self._wanted)

    def make_way(self) -> None:
        if not self._early:
            self.close()

    def let_go(self) -> None:
        self._await()
        try:
            if not self._stashed:
                self._in_time(lambda: self._holders.tell("let_go"))
        except StepError:
            self.close()

    def finish(self) -> None:
        self._await()
        self._begun.set()
        if self._stashed and not self._farewell and self._holders.gpus:  # their dismissal removes the note
            with suppress(OSError, StepError):  # the job has ended
                self._gate.note_stash()
        self._farewell = self._farewell or self._holders.in_background(self._see_off)

    def _see_off(self) -> None:
        if self._completion:
            self._holders.outlast(self._completion, self._seconds)
        self._holders.dismiss()

    def close(self) -> None:
        """As `finish`, but returns only once the copy is whole or has failed, and the holders have gone."""
        self.finish()
        assert self._farewell
        self._farewell.result()
        self._holders.await_exit()

    def outlive_job(self) -> None:
        """A dump may count although the job was killed right after it, so its copy goes on to the end."""
        self._wanted = lambda: True
        self._seconds = min(self._seconds, _LAST_SECONDS)
        self.close()

    @property
    def copying(self) -> bool:
        return self._copy is not None

    def demand_whole(self) -> None:
        """After `finish`. A stash may yet fail to reach the image, which `await_whole` finds out."""
        try:
            if self._copy:
                self._copy.result()
        except OSError as error:
            raise StepError(f"the GPU memory could not be copied: {error}") from None

    def _note(self, reason: str) -> None:
        self.notes.append(f"the pause is longer for the job's GPU memory: {reason}")


def await_whole(folder: Path) -> None:
    """For a reader of the image, in another process. A job that stays paused does not wait for its copy."""
    with suppress(FileNotFoundError), closing(os.open(folder, os.O_DIRECTORY)) as lock:
        fcntl.flock(lock, fcntl.LOCK_SH)
    if not (folder / _WHOLE).exists():
        raise StepError("the copy of the GPU memory was not finished, because its holder failed or died")
