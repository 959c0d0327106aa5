"""A fake NVIDIA driver, in a copy of the tools folder. The product finds it as it finds a real one.

Give `tools` to the agent as RANKSNAP_TOOLS, and `job_environment` to the job, with RANK set: faults and
states go by that number. In the job, `tests/jobs/gpu_memory.py` uses the fake and the real driver alike.

GPU memory is sparse files, and a copy or a kernel that touches memory without a mapping or without access
aborts the process. `tests/gpu/test_contract_memory.py` holds the fake to the real driver's rules.
"""

import fcntl
import functools
import hashlib
import os
import shutil
import stat
import struct
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Literal, NamedTuple

from ranksnap import paths
from ranksnap.node.linux.processes import read

Action = Literal["lock", "checkpoint", "restore", "unlock"]
Call = Literal[
    "context", "create", "import", "map", "register", "copy", "launch", "record", "join", "dma-buf"
]
"""Inside a process: making a context, cuMemCreate, an import, cuMemMap, pinning host memory, a copy, a
kernel's launch, an event's record, adding a device to a multicast object, and making a dma-buf. Each can
fail, hang or kill."""
Fault = Literal["fail", "hang", "timeout", "kill", "break"]

GPUS = tuple(f"GPU-{digit * 8}-0123-4567-89ab-cdef01234567" for digit in "123456789abcdef0")
"""A node has at most eight. The first byte of a UUID is also that GPU's PCI bus."""
HOLDER = -1
"""In place of a rank: any process without RANK."""
PAGE = 2 << 20
"""The granularity of memory, and what a context costs."""

_SOURCES = Path(__file__).with_name("nvidia")
_SHARED = ("-shared", "-fPIC", "-Wl,-rpath,$ORIGIN")
_MAILBOX_ADDRESS = 0x200000000000
_MAILBOX = struct.Struct("8sii512s" + "48sQ" * 8)
_FILE_LOCK = struct.Struct("hhqqi4x")
_OTHER_LIBRARIES = ("cuda_checkpoint.c", "nccl.c", "framework.c")
_STATES = ("running", "locked", "checkpointed", "failed")


class Context(NamedTuple):
    pid: int
    rank: int
    state: str
    device_bytes: int
    gpu: str
    """The first on which it has memory."""


def _compile(compiler: str, folder: Path | str, output: str, sources: list[str], *flags: str) -> None:
    command = [compiler, "-O1", "-fno-builtin", "-Wall", "-Wextra", "-Werror", f"-Wl,-soname,{output}"]
    files = [_SOURCES / name for name in sources]
    subprocess.run([*command, "-o", output, *files, *flags], cwd=folder, check=True)


def build_driver(compiler: str, folder: Path | str) -> None:
    """Like the real one, it binds to its own functions. It also gives them a version, for dlvsym."""
    sources = [path.name for path in sorted(_SOURCES.glob("*.c")) if path.name not in _OTHER_LIBRARIES]
    _compile(compiler, folder, "libcuda.so.1", sources, *_SHARED, "-Wl,-Bsymbolic,--default-symver")


@functools.cache
def _build() -> Path:
    digest = hashlib.sha256(b"".join(path.read_bytes() for path in sorted(_SOURCES.iterdir())))
    built = paths.cache() / f"fake-nvidia-{digest.hexdigest()[:12]}"
    if built.exists():
        return built
    built.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as scratch:
        build_driver("cc", scratch)
        _compile("cc", scratch, "cuda-checkpoint", ["cuda_checkpoint.c"], "libcuda.so.1")
        _compile("cc", scratch, "libnccl.so.2", ["nccl.c"], *_SHARED, "libcuda.so.1")
        _compile("cc", scratch, "libframework.so", ["framework.c"], *_SHARED, "libnccl.so.2")
        hidden = ("-fvisibility=hidden", "-s", "libcuda.so.1")
        _compile("cc", scratch, "libstatic.so", ["framework.c", "nccl.c"], *_SHARED, *hidden)
        staged = shutil.copytree(scratch, built.with_name(Path(scratch).name))
    Path(staged).chmod(0o755)
    try:
        Path(staged).rename(built)
    except OSError:  # Another run got there first.
        shutil.rmtree(staged)
    return built


def _make_device(path: Path) -> None:
    """Another /dev/null, which preflight passes as it does NVIDIA's. Without root, a plain file does."""
    try:
        os.mknod(path, stat.S_IFCHR, os.makedev(1, 3))
        path.read_bytes()
    except PermissionError:
        path.unlink(missing_ok=True)


def _is_locked(path: Path, start: int = 0, length: int = 0) -> bool:
    with suppress(FileNotFoundError), path.open() as file:
        lock = fcntl.fcntl(file, fcntl.F_OFD_GETLK, _FILE_LOCK.pack(fcntl.F_WRLCK, 0, start, length, 0))
        return _FILE_LOCK.unpack(lock)[0] != fcntl.F_UNLCK
    return False


class FakeGpu:
    def __init__(self, tools: Path, *, like: Path | None = None, binary: bool = True):
        """Makes `tools`, with links to everything in `like`. Without `binary`, the fallback is used."""
        self.tools = tools
        self.driver = tools.resolve() / "driver"
        (tools / "bin").mkdir(parents=True)
        for entry in (*like.iterdir(), *like.glob("bin/*")) if like else ():
            if entry.name not in ("bin", "driver", "cuda-checkpoint"):
                (tools / entry.relative_to(like)).symlink_to(entry)
        shutil.copytree(_build(), self.driver)
        (self.driver / "libnvidia-ml.so.1").symlink_to("libcuda.so.1")
        if binary:
            (tools / "bin/cuda-checkpoint").symlink_to(self.driver / "cuda-checkpoint")
        for name in ("faults", "memory"):
            (self.driver / name).mkdir()
            (self.driver / name).chmod(0o777)
        _make_device(self.driver / "exports")
        for name in ("calls", "starts", "reached", "xids", "exports"):
            (self.driver / name).touch()
            (self.driver / name).chmod(0o666)
        self.install()
        self.configure()

    @property
    def job_environment(self) -> dict[str, str]:
        return {"LD_LIBRARY_PATH": str(self.driver)}

    def install(self, version="580.1.2", gpus=GPUS[:2], *, faster="", device_files=False) -> None:
        """`faster` is of another model. With `device_files`, a process sees GPU N only by /dev/nvidiaN."""
        (self.driver / "faster").write_text(faster)
        (self.driver / "device-files").write_text(str(int(device_files)))
        (self.driver / "version").write_text(version)
        (self.driver / "gpus").write_text("\n".join(gpus))

    def configure(self, *, capacity=80 << 30, exclusive=False, dirty=False, multicast=True) -> None:
        """`capacity` is each GPU's, in bytes. With `dirty`, new memory is full of 0xa5 and not of zeros."""
        settings = {
            "capacity": capacity,
            "compute-mode": 3 * exclusive,
            "dirty": dirty,
            "multicast": multicast,
        }
        for name, value in settings.items():
            (draft := self.driver / "draft").write_text(str(int(value)))
            draft.rename(self.driver / name)

    def inject(self, action: Action | Call, rank: int, fault: Fault) -> None:
        """Holds for every such call until `clear`, which also ends a hang."""
        (self.driver / f"faults/{action}.{rank}").write_text(fault)

    def clear(self) -> None:
        for fault in (self.driver / "faults").iterdir():
            fault.unlink()
        (self.driver / "reached").write_text("")

    def reached(self, action: Action | Call, rank: int) -> bool:
        """Whether a call has run into that fault since the last `clear`."""
        return f"{action}.{rank}" in (self.driver / "reached").read_text().split()

    def starts(self, pid: int) -> int:
        """How often cuda-checkpoint has been started for that process, for any purpose."""
        return (self.driver / "starts").read_text().split().count(str(pid))

    def xids(self) -> list[str]:
        """The faults on the GPU, each of which has ended a process."""
        return (self.driver / "xids").read_text().splitlines()

    def used_bytes(self, gpu: str) -> int:
        """Contexts, and all memory that a handle, a mapping or a descriptor anywhere keeps alive."""
        return sum(
            int(path.name[3:8], 16) * PAGE
            for path in self.driver.glob(f"memory/[cd]{gpu[4:6]}*")
            if _is_locked(path)
            or _is_locked(self.driver / "exports", ord(path.name[0]) << 56 | int(path.name[1:], 16), 1)
        )

    def calls(self, rank: int) -> list[str]:
        """The actions that have begun on that rank, in order."""
        lines = (line.split() for line in (self.driver / "calls").read_text().splitlines())
        return [action for who, action in lines if int(who) == rank]

    def contexts(self) -> list[Context]:
        """Of every live process with a RANK that uses this driver, stopped or not, by rank."""
        return sorted((user for user in self._users() if user.rank != HOLDER), key=lambda user: user.rank)

    def holders(self) -> list[int]:
        """The pids of the holders that have initialised this driver."""
        pids = (user.pid for user in self._users() if user.rank == HOLDER)
        return [pid for pid in pids if b"ranksnap.node.holder" in read(pid, "cmdline")]

    def _users(self) -> Iterator[Context]:
        return filter(None, (self._context(int(entry.name)) for entry in Path("/proc").glob("[0-9]*")))

    def states(self) -> list[str]:
        return [context.state for context in self.contexts()]

    def _context(self, pid: int) -> Context | None:
        try:
            with open(f"/proc/{pid}/mem", "rb", buffering=0) as memory:
                memory.seek(_MAILBOX_ADDRESS)
                magic, rank, state, folder, *devices = _MAILBOX.unpack(memory.read(_MAILBOX.size))
        except (OSError, struct.error):
            return None
        if magic != b"fakecuda"[::-1] or folder.rstrip(b"\0") != bytes(self.driver):
            return None
        if not Path(f"/proc/{pid}/root{self.driver}/gpus").exists():
            return None  # a rehearsal's copy, which has no way to the driver
        gpus, sizes = devices[::2], devices[1::2]
        gpu = next((gpu for gpu, size in zip(gpus, sizes, strict=True) if size), gpus[0])
        return Context(pid, rank, _STATES[state], sum(sizes), gpu.rstrip(b"\0").decode())
