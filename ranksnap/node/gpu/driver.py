"""The node's own NVIDIA driver, and the programs that talk to it."""

import math
import os
import platform
import subprocess
import sys
from collections.abc import Mapping
from functools import cached_property
from pathlib import Path
from typing import Literal

from ranksnap.model.errors import RankLost, Refused, StepError
from ranksnap.model.gpu import Capture, Gpu, choose_capture, supports
from ranksnap.model.record import Record
from ranksnap.node.linux import processes

Action = Literal["lock", "checkpoint", "restore", "unlock", "toggle"]
"""`toggle` is the first two in one start of the program, or else the last two."""
State = Literal["running", "locked", "checkpointed", "failed"]

_STATES: Mapping[str, State] = {s: s for s in ("running", "locked", "checkpointed", "failed")}


class CallFailed(StepError):
    """The message is the driver's own."""


class NoContext(CallFailed):
    """The process has not initialised CUDA."""


class TimedOut(CallFailed):
    """Of a lock: the GPU's work did not end in time."""


_DRIVERS_WORDS = {"initialization error": NoContext, "not ready": TimedOut}
"""`cuda-checkpoint` exits with the same code whatever went wrong."""


class CallStuck(RankLost):
    """The call is left to end by itself."""


class BusyGpu(Gpu):
    users: Mapping[int, int]
    """Bytes in use, by pid."""
    bus: int | None = None
    minor: int | None = None
    """Its file is /dev/nvidia and this number."""
    free: int = 0
    used: int = 0
    exclusive: bool = False
    """It takes one process's context at a time."""


class Inventory(Record):
    driver: str | None = None
    gpus: tuple[BusyGpu, ...] = ()

    def obstacle(self, needs: Mapping[str, int]) -> str | None:
        """Why a further process cannot have so many bytes on each of those GPUs."""
        for gpu in (gpu for gpu in self.gpus if gpu.uuid in needs):
            if gpu.exclusive or gpu.free < needs[gpu.uuid]:
                return f"{gpu.uuid} {'is in exclusive mode' if gpu.exclusive else 'is nearly full'}"
        return None


class Driver:
    def __init__(self, tools: Path, call_seconds: float) -> None:
        self._tools = tools
        self._call_seconds = call_seconds
        self._stuck: dict[int | None, subprocess.Popen[str]] = {}
        self._adopted: dict[int | None, tuple[int, int]] = {}
        self._binary = tools / "bin/cuda-checkpoint"
        self._version: str | None = None

    @cached_property
    def _folder(self) -> Path | None:
        """Where `libcuda` is. Never the job's copy: this runs as root, and the job is not trusted."""
        multiarch = f"usr/lib/{platform.machine()}-linux-gnu"
        folders = (
            self._tools / "driver",
            *(Path(p) for p in os.environ.get("LD_LIBRARY_PATH", "").split(":") if p.startswith("/")),
            *(Path(root, lib) for root in ("/", "/run/nvidia/driver") for lib in (multiarch, "usr/lib64")),
            Path("/usr/local/nvidia/lib64"),
            Path("/usr/local/nvidia/lib"),
            Path("/usr/lib"),
        )
        # A toolkit's stubs and forward-compatibility folders hold a libcuda, but no NVML beside it.
        libraries = ("libcuda.so.1", "libnvidia-ml.so.1")
        return next((f for f in folders if all((f / name).exists() for name in libraries)), None)

    @property
    def installed(self) -> bool:
        return self._folder is not None

    @property
    def environment(self) -> dict[str, str]:
        """For a program that is to load this driver."""
        return {"LD_LIBRARY_PATH": str(self._folder), "LC_ALL": "C"}

    def inventory(self) -> Inventory:
        if not self.installed:
            return Inventory()
        found = Inventory.model_validate_json(self._run(_script("inventory.py"), None))
        self._version = found.driver
        return found

    def fastest_first(self) -> list[str]:
        return self._run([*_script("inventory.py"), "--order"], None).split()

    @property
    def version(self) -> str | None:
        return self._version or self.inventory().driver

    def capture(self) -> Capture:
        return choose_capture(self.version, platform.machine(), self._binary.is_file())

    def state(self, pid: int) -> State | None:
        """None for a process that has not initialised CUDA, as a forked child has not."""
        try:
            answer = self._ask(pid, ["--get-state"])
        except NoContext:
            return None
        if answer not in _STATES:
            raise CallFailed(f"unknown state {answer!r}")
        return _STATES[answer]

    def act(
        self, action: Action, pid: int, timeout: float | None = None, device_map: Mapping[str, str] = {}
    ) -> None:
        arguments = ["--toggle"] if action == "toggle" else ["--action", action]
        if timeout is not None and supports(self.version, "lock timeout"):
            arguments += ["--timeout", str(max(1, math.ceil(timeout * 1000)))]  # 0 would mean for ever
        if device_map:
            arguments += ["--device-map", ",".join(f"{old}={new}" for old, new in device_map.items())]
        self._ask(pid, arguments, timeout or 0)

    def adopt(self, pid: int, pidfd: int) -> bool:
        """Whether that program of a dead keeper is a call on a rank. It then counts as a stuck one."""
        match processes.read(pid, "cmdline").split(b"\0"):
            case [*_, b"--pid", target, b""]:
                self._adopted[int(target)] = pid, pidfd
                return True
        return False

    def _ask(self, pid: int, arguments: list[str], extra_seconds: float = 0) -> str:
        program = [str(self._binary)]
        if not self._binary.is_file():
            program = _script("binding.py")
            try:
                self.capture()
            except Refused as error:
                raise CallFailed(str(error)) from None
        return self._run([*program, *arguments, "--pid", str(pid)], pid, extra_seconds)

    def _run(self, command: list[str], target: int | None, extra_seconds: float = 0) -> str:
        """Never signals the program, and keeps a terminal from doing so: that can destroy the job."""
        if adopted := self._adopted.get(target):
            if not processes.ends_within(adopted[1], 0):
                raise CallStuck(f"an earlier call (pid {adopted[0]}) has still not returned")
            os.close(self._adopted.pop(target)[1])
        if earlier := self._stuck.get(target):
            if earlier.poll() is None:
                raise CallStuck(f"an earlier call (pid {earlier.pid}) has still not returned")
            self._stuck.pop(target).communicate()
        try:
            call = subprocess.Popen(
                command,
                env=self.environment,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                text=True,
                errors="replace",
                start_new_session=True,
            )
        except OSError as error:
            raise CallFailed(f"{command[0]}: {error.strerror}") from None
        seconds = self._call_seconds + extra_seconds
        try:
            output, errors = call.communicate(timeout=seconds)
        except subprocess.TimeoutExpired:
            self._stuck[target] = call
            raise CallStuck(f"the call (pid {call.pid}) has not returned after {seconds:g} s") from None
        if call.returncode:
            said = " ".join((errors + output).split()) or f"status {call.returncode}"
            raise next((kind for words, kind in _DRIVERS_WORDS.items() if words in said), CallFailed)(said)
        return output.strip()


def _script(name: str) -> list[str]:
    return [sys.executable, "-I", "-S", str(Path(__file__).with_name(name))]
