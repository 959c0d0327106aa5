"""A fake NVIDIA driver, in a copy of the tools folder. The product finds it as it finds a real one.

Give `tools` to the agent as RANKSNAP_TOOLS, and `job_environment` to the job, with RANK set: faults and
states go by that number. In the job, `tests/jobs/gpu_memory.py` uses the fake and the real driver alike.
"""

import functools
import hashlib
import shutil
import struct
import subprocess
import tempfile
from pathlib import Path
from typing import Literal, NamedTuple

from ranksnap import paths

Action = Literal["lock", "checkpoint", "restore", "unlock"]
Fault = Literal["fail", "hang", "timeout", "kill", "break"]

GPUS = tuple(f"GPU-{digit * 8}-0123-4567-89ab-cdef01234567" for digit in "1234")

_SOURCES = Path(__file__).with_name("nvidia")
_SHARED = ("-shared", "-fPIC", "-Wl,-rpath,$ORIGIN")
_MAILBOX_ADDRESS = 0x200000000000
_MAILBOX = struct.Struct("8sQii512s48s")
_STATES = ("running", "locked", "checkpointed", "failed")


class Context(NamedTuple):
    pid: int
    rank: int
    state: str
    device_bytes: int
    gpu: str


def _compile(compiler: str, folder: Path | str, output: str, sources: list[str], *flags: str) -> None:
    command = [compiler, "-O1", "-fno-builtin", "-Wall", "-Wextra", "-Werror", f"-Wl,-soname,{output}"]
    files = [_SOURCES / name for name in sources]
    subprocess.run([*command, "-o", output, *files, *flags], cwd=folder, check=True)


def build_driver(compiler: str, folder: Path | str) -> None:
    """Like the real one, it binds to its own functions. It also gives them a version, for dlvsym."""
    sources = ["device.c", "checkpoint.c", "node.c", "lookup.c", "sharing.c"]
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
        staged = shutil.copytree(scratch, built.with_name(Path(scratch).name))
    Path(staged).chmod(0o755)
    try:
        Path(staged).rename(built)
    except OSError:  # Another run got there first.
        shutil.rmtree(staged)
    return built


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
            (self.driver / name).chmod(0o1777)
        (self.driver / "calls").touch()
        self.install()

    @property
    def job_environment(self) -> dict[str, str]:
        return {"LD_LIBRARY_PATH": str(self.driver)}

    def install(self, version: str = "580.1.2", gpus: tuple[str, ...] = GPUS[:2]) -> None:
        (self.driver / "version").write_text(version)
        (self.driver / "gpus").write_text("\n".join(gpus))

    def inject(self, action: Action, rank: int, fault: Fault) -> None:
        """Holds for every such call until `clear`, which also ends a hang."""
        (self.driver / f"faults/{action}.{rank}").write_text(fault)

    def clear(self) -> None:
        for fault in (self.driver / "faults").iterdir():
            fault.unlink()

    def calls(self, rank: int) -> list[str]:
        """The actions that have begun on that rank, in order."""
        lines = (line.split() for line in (self.driver / "calls").read_text().splitlines())
        return [action for who, action in lines if int(who) == rank]

    def contexts(self) -> list[Context]:
        """Of every live process that uses this driver, stopped or not, by rank."""
        found = (self._context(int(entry.name)) for entry in Path("/proc").glob("[0-9]*"))
        return sorted(filter(None, found), key=lambda context: context.rank)

    def states(self) -> list[str]:
        return [context.state for context in self.contexts()]

    def _context(self, pid: int) -> Context | None:
        try:
            with open(f"/proc/{pid}/mem", "rb", buffering=0) as memory:
                memory.seek(_MAILBOX_ADDRESS)
                magic, device_bytes, rank, state, folder, gpu = _MAILBOX.unpack(memory.read(_MAILBOX.size))
        except (OSError, struct.error):
            return None
        if magic != b"fakecuda"[::-1] or folder.rstrip(b"\0") != bytes(self.driver):
            return None
        if not Path(f"/proc/{pid}/root{self.driver}/gpus").exists():
            return None  # a rehearsal's copy, which has no way to the driver
        return Context(pid, rank, _STATES[state], device_bytes, gpu.rstrip(b"\0").decode())
