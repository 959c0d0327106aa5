"""Staging GPU memory in files, outside the CRIU image. `native/gpu_staging/staging.c` is the rank's end.

A file is named by its rank's `job_pid`, is written by one checkpoint, and is only read from then on.
Whatever goes wrong before the driver has written to one, the rank takes the stock path, and `notes` says so.
"""

import ctypes
import mmap
import os
import secrets
import socket
import struct
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

from ranksnap.model.errors import RankLost, StepError
from ranksnap.model.gpu import GpuUse
from ranksnap.model.process import Process
from ranksnap.node.gpu import host_memory
from ranksnap.node.linux import syscalls
from ranksnap.node.ranks.control import Channel

_ANSWER_SECONDS = 30.0
_MOST_THREADS = 8
_UNLISTED_BYTES = 16 << 20  # the driver saves a little more than NVML lists
_STRIDE = 64 << 20
_MADV_POPULATE_WRITE = 23


class Staging:
    def __init__(self, control: Path, folder: Path) -> None:
        """`folder` belongs to one checkpoint on this node. Its files are stored with the images."""
        self._channel = Channel(control, "staging", _ANSWER_SECONDS)
        self.folder = folder
        self.notes: list[str] = []
        """Why ranks took the stock path."""

    def prepare(self, processes: Sequence[Process], use: GpuUse) -> None:
        """Makes the files while the job still runs, which takes about as long as filling them would."""
        self.discard(processes)
        self.notes.clear()
        # A launcher may initialise CUDA and hold no memory. If nobody seems to, NVML cannot see the job.
        ranks = [p for p in processes if p.job_pid in use.ranks]
        ranks = [p for p in ranks if use.rank_bytes.get(p.job_pid)] or ranks
        members = self._channel.members(ranks)
        staged = {
            p: _round_up(size + _UNLISTED_BYTES) for p in members if (size := use.rank_bytes.get(p.job_pid))
        }
        for process in ranks:
            if process not in staged:
                why = "the driver does not list it" if process in members else "the library is not active"
                self._note(process, why)
        if not staged:
            return
        # Room to spare costs nothing until it is written, and a rank may allocate more before it is locked.
        sizes = {process: _round_up(size * 5 // 4 + (256 << 20)) for process, size in staged.items()}
        try:
            if sum(staged.values()) > psutil.virtual_memory().available:
                raise OSError("the node has too little free memory")
            host_memory.mount(self.folder, sum(sizes.values()))
            for process, size in sizes.items():
                _create(self._file(process), size, staged[process])
        except OSError as error:
            host_memory.free(self.folder)
            for process in staged:
                self._note(process, str(error))

    def discard(self, processes: Sequence[Process]) -> None:
        """Frees the files, unless one is still the only copy of a live rank's GPU memory."""
        if not self.folder.exists():
            return
        for process in processes:
            if self._ask(process, "status"):
                raise StepError(f"the GPU memory of {process} is still in {self.folder}, which is kept")
        self._channel.ask(processes, "finish")
        host_memory.free(self.folder)

    @staticmethod
    def receive(folder: Path, size: int) -> None:
        """Before `size` bytes of files are downloaded into `folder`: the copy to the GPU is then faster."""
        with suppress(OSError):
            if size and size < psutil.virtual_memory().available:
                host_memory.mount(folder, size)

    @contextmanager
    def saving(self, process: Process) -> Iterator[None]:
        """Around the driver's checkpoint call. If that fails, the file stays mapped for it to undo."""
        file = self._file(process)
        if not file.exists():
            yield
            return
        fault = "the driver did not ask for host memory as expected"
        try:
            self._hand_over(process, "arm", os.O_RDWR)
        except (StepError, OSError) as error:
            fault = str(error)
        yield
        if held := self._ask(process, "detach"):
            os.truncate(file, min(held, file.stat().st_size))
        else:
            file.unlink()
            self._note(process, fault)

    @contextmanager
    def restoring(self, process: Process) -> Iterator[None]:
        """Around the driver's restore call, which must not be made while the memory is detached."""
        try:
            if self._ask(process, "status"):
                self._hand_over(process, "attach", os.O_RDONLY)
        except (StepError, OSError) as error:
            raise RankLost(f"the GPU memory of {process} cannot be put back from staging: {error}") from None
        yield
        self._ask(process, "finish")

    def _hand_over(self, process: Process, verb: str, mode: int) -> None:
        name = f"ranksnap-staging-{secrets.token_hex(16)}"
        with socket.socket(socket.AF_UNIX) as listener:
            listener.bind(f"\0{name}")
            listener.listen()
            listener.setblocking(False)
            self._ask(process, "connect", name)
            connection = listener.accept()[0]
        with connection:
            pid, _, _ = struct.unpack("iII", connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))
            if pid != process.pid:
                raise StepError(f"pid {pid} asked for the file in its place")
            with syscalls.closing(os.open(self._file(process), mode)) as descriptor:
                socket.send_fds(connection, [b"."], [descriptor])
            self._ask(process, verb, str(_threads(len(os.listdir(self.folder)), process.pid)))

    def _ask(self, process: Process, verb: str, body: str = "") -> int:
        """How many bytes of the process's GPU memory are in its file and nowhere else."""
        for answer in self._channel.ask([process], verb, body):
            if not answer.body.isdecimal() or len(answer.body) > 18:
                raise StepError(f"{process} answered {answer.body[:80]!r}, which is not a size")
            return int(answer.body)
        return 0

    def _file(self, process: Process) -> Path:
        return self.folder / str(process.job_pid)

    def _note(self, process: Process, reason: str) -> None:
        self.notes.append(f"the GPU memory of {process} was not staged, so the pause is longer: {reason}")


def _create(path: Path, size: int, touched: int) -> None:
    """A file of zeros whose first `touched` bytes have pages. `fallocate` would leave their clearing."""
    with open(path, "xb+") as file:
        file.truncate(size)
        with mmap.mmap(file.fileno(), size) as mapping:
            start = ctypes.addressof(ctypes.c_char.from_buffer(mapping))

            def touch(offset: int) -> None:
                # Through ctypes, because `mmap.madvise` keeps the interpreter lock.
                syscalls.call("madvise", start + offset, min(_STRIDE, touched - offset), _MADV_POPULATE_WRITE)

            with ThreadPoolExecutor(_threads(1)) as pool:
                list(pool.map(touch, range(0, touched, _STRIDE)))


def _round_up(size: int) -> int:
    return -(-size // host_memory.HUGE_PAGE) * host_memory.HUGE_PAGE


def _threads(ranks: int, pid: int = 0) -> int:
    """Helpers spin, so they get half of the node's processors at most, and none that `pid` may not use."""
    return max(1, min(_MOST_THREADS, len(os.sched_getaffinity(pid)), (os.cpu_count() or 1) // (2 * ranks)))
