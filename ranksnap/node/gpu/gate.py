"""The gate on a process's CUDA calls. `native/gpu_gate/gate.h` is the rank's end.

It is closed from before the driver's lock until after its unlock, and is saved closed in a checkpoint.
"""

import math
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from ranksnap.model.errors import NotQuiet, StepError
from ranksnap.model.gpu import DRIVER_FLOORS
from ranksnap.model.process import Process
from ranksnap.node.ranks.control import Answer, Busy, Channel, printable
from ranksnap.node.ranks.parallel import on_each

GATE_LIBRARY = "libranksnap_gpu_gate.so"

_SHARED = {
    "exported": "exported cuMem handles",
    "imported": "imported cuMem handles",
    "host": "exported host cuMem",
    "multicast": "multicast objects",
    "pool": "exported or imported memory pools",
    "ipc": "CUDA IPC handles",
    "external": "memory or semaphores imported from another API",
    "descriptor": "open descriptors of exported memory",
}
NCCL_WITHOUT_SHARING = {
    "NCCL_P2P_DISABLE": "1",
    "NCCL_NVLS_ENABLE": "0",
    "NCCL_CUMEM_ENABLE": "0",
    "NCCL_CUMEM_HOST_ENABLE": "0",
    "NCCL_SHM_DISABLE": "1",
}
"""Only ever suggested: they cost a job its fast paths."""
_OWNERS_REMEDY = (
    "ranksnap carries only cuMem and CUDA IPC memory that is shared within the job. Do without the rest, or "
    "release it in a hook (docs/hooks.md)"
)
MULTICAST_IS_HIDDEN = (
    f"multicast (NVLS) is hidden from jobs, because a driver before {DRIVER_FLOORS['multicast']} cannot "
    "restore it. NCCL uses P2P instead. Upgrade the driver to get it back"
)
_REMEDY = (
    "Start the job with the setting own_gpu_memory on, or with "
    f"{' '.join(map('='.join, NCCL_WITHOUT_SHARING.items()))} (for vLLM, add "
    "--disable-custom-all-reduce --enforce-eager and VLLM_ALLREDUCE_USE_SYMM_MEM=0), or release the memory "
    "in a hook (docs/hooks.md)"
)


@dataclass(frozen=True)
class Report:
    """What one process's gate has seen."""

    process: Process
    version: int
    calls: int
    """How many calls have passed it."""
    shares: tuple[str, ...]
    """The kinds of memory that the process shares with others now."""
    fault: str | None
    """Why it may have missed something."""
    owns: bool = False
    """Whether ranksnap owns its GPU memory."""
    idle: bool = False
    """If so: its gate is closed and its GPUs are idle, so it can part with that memory."""
    missed: tuple[str, ...] = ()
    """Why some of its memory is left to the driver."""
    hid_multicast: bool = False

    def warnings(self) -> list[str]:
        found = [
            f"ranksnap does not own some of the GPU memory of {self.process}, so the pause is longer: {why}"
            for why in self.missed
        ]
        return [*found, MULTICAST_IS_HIDDEN] if self.hid_multicast else found

    def problem(self, hooks_to_come: bool = False) -> str | None:
        if self.fault:
            remedy = "`checkpoint --files-only` can still save the job's --include files"
            return f"the gate of {self.process} cannot hold all its CUDA calls: {self.fault}. {remedy}"
        if not self.shares or hooks_to_come:
            return None
        kinds = ", ".join(_SHARED.get(kind, printable(kind)) for kind in self.shares)
        remedy = _OWNERS_REMEDY if self.owns else _REMEDY
        return f"{self.process} shares GPU memory ({kinds}), which the driver cannot save. {remedy}"


class Gate:
    def __init__(self, control: Path) -> None:
        self.control = control
        self._channel = Channel(control, "gate")

    def expect(self) -> None:
        """Notes, for the job's life and its checkpoints', that its processes are started with the library."""
        self._channel.write("expected", b"")

    @property
    def expected(self) -> bool:
        """False in a job that an earlier release started."""
        return self._channel.read("expected") is not None

    def own_memory(self) -> None:
        """Before the job starts. See `native/gpu_gate/owning.h`."""
        self._channel.write("owns", b"")

    def note_crowded(self, crowded: bool) -> None:
        """While holders take up GPU memory, a rank that runs out of it waits for them to go."""
        self._channel.remove("cramped")
        if crowded:
            self._channel.write("crowded", b"")
        else:
            self._channel.remove("stashed")
            self._channel.remove("crowded")

    def note_stash(self) -> None:
        """Until the holders have gone, a rank that asks how much GPU memory is free waits for that too."""
        self._channel.write("stashed", b"")

    @property
    def cramped(self) -> bool:
        """Whether a rank is waiting so."""
        return self._channel.read("cramped") is not None

    def members(self, processes: Sequence[Process]) -> list[Process]:
        return self._channel.members(processes)

    def survey(self, processes: Sequence[Process]) -> dict[Process, Report]:
        """Holds nothing. A process that has made no call through the gate has no report."""
        answers = self._channel.ask(processes, "survey")
        return {answer.process: _parse(answer) for answer in answers}

    def close(self, processes: Sequence[Process], timeout: float) -> dict[Process, Report]:
        """Returns once no thread is in the driver. Whatever happens, `open` is owed.

        All drain before any closes, since one rank's kernel may need another's proxy thread.
        """
        deadline = time.monotonic() + timeout

        def ask(process: Process, verb: str) -> Answer | None:
            left = max(deadline - time.monotonic(), min(timeout, 0.1))
            answer_by = time.monotonic() + left + self._channel.answer_seconds
            try:
                return self._channel.ask_one(process, verb, str(math.ceil(left * 1000)), answer_by)
            except Busy as busy:
                late = f"the GPU work of {process} did not end within {timeout:g} s"
                raise NotQuiet(f"{late} (it was waiting for {busy.words})") from None

        self._channel.close_gate()
        members = self._channel.members(processes)
        on_each(members, lambda process: ask(process, "drain"))
        closed = on_each(members, lambda process: ask(process, "close"))
        return {process: _parse(answer) for process, answer in closed.items() if answer}

    def open(self, processes: Sequence[Process]) -> None:
        """Only for processes whose memory is on the GPU. Also lets new ones start to use CUDA."""
        try:
            self._channel.open_gate()
        finally:
            self._channel.ask(processes, "open")


def without_gate(process: Process) -> str:
    """Why a process with a CUDA context and no report cannot be saved, in a job that expects a gate."""
    return (
        f"{process} uses CUDA without ranksnap's gate, so a checkpoint could crash it. Have whatever starts "
        "it pass on LD_PRELOAD and RANKSNAP_CONTROL, and leave the descriptors that it did not open alone"
    )


def _parse(answer: Answer) -> Report:
    calls, shares, missed, fault, owns, hid = 0, [], [], None, None, False
    for line in answer.body.splitlines():
        match line.split(" ", 1):
            case ["calls", count] if count.isdecimal() and len(count) <= 20:
                calls = int(count)
            case ["shares", kind]:
                shares.append(kind)
            case ["fault", reason]:
                fault = printable(reason)
            case ["missed", reason]:
                missed.append(printable(reason))
            case ["owns", "running" | "idle" as how]:
                owns = how
            case ["hid", "multicast"]:
                hid = True
            case _:
                raise StepError(f"{answer.process} answered {line[:80]!r}, which is no report of a gate")
    shared = tuple(dict.fromkeys(shares))[: len(_SHARED)]
    owning = bool(owns), owns == "idle", tuple(missed[:4]), hid
    return Report(answer.process, answer.version, calls, shared, fault, *owning)
