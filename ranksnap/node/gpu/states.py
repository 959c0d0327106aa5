"""The driver's state machine: running, locked, checkpointed, locked, running.

Any other move is illegal, a repeat included. A start of `cuda-checkpoint` can take seconds on a large node,
so the state that a move has led to is remembered, and the driver is asked only when that is in doubt.
The processes must not be stopped: a thread of theirs does the work.
Their gate is closed before the first move and opened after the last.

A rank whose memory ranksnap owns is never left locked, since it must call the driver to part with that memory
and to take it back. Its gate is what holds it.
"""

import time
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import ExitStack, nullcontext
from pathlib import Path
from typing import NamedTuple

from ranksnap.model.errors import NotQuiet, RankLost, StepError
from ranksnap.model.gpu import GpuUse
from ranksnap.model.process import Process
from ranksnap.node.gpu import traces
from ranksnap.node.gpu.access import Access
from ranksnap.node.gpu.driver import Action, CallFailed, CallStuck, Driver, State, TimedOut
from ranksnap.node.gpu.gate import Gate, Report, without_gate
from ranksnap.node.gpu.loading import Loading
from ranksnap.node.gpu.memory import Memory, MemoryMemo
from ranksnap.node.gpu.saving import Saving
from ranksnap.node.gpu.staging import Staging
from ranksnap.node.gpu.survey import survey
from ranksnap.node.gpu.transfer import Transfer
from ranksnap.node.linux.processes import alive
from ranksnap.node.ranks.parallel import on_each

_LEAST_LOCK_SECONDS = 0.5
_STUCK = "Do not kill the call; look for an Xid in that node's kernel log"
_NO_TRANSFER = Transfer()


class GpusMemo(NamedTuple):
    owning: set[int]
    memory: MemoryMemo | None


class Gpus:
    def __init__(
        self,
        tools: Path,
        call_seconds: float = 600.0,
        gate: Gate | None = None,
        changed: Callable[[], None] = lambda: None,
    ) -> None:
        """A call that outlasts `call_seconds` is left alone, and its rank counts as lost until it ends."""
        self._driver = Driver(tools, call_seconds)
        self._seconds = call_seconds
        self._gate = gate
        self.memory = Memory(gate.control, call_seconds, changed) if gate else None
        self._known: dict[int, State] = {}
        """By pid, from the survey until the unlock."""
        self._owning: set[int] = set()
        self._off_gpu: set[int] = set()
        """The pids that are checkpointed, or may be. A call into the driver would crash them."""
        self._any_gpu = ""

    def memo(self) -> GpusMemo:
        return GpusMemo(self._owning, self.memory.memo() if self.memory else None)

    def take_over(self, memo: GpusMemo) -> None:
        """In a keeper's successor. It asks the driver for every state."""
        self._owning = memo.owning
        if self.memory and memo.memory:
            self.memory.take_over(memo.memory)

    def doubt(self, processes: Sequence[Process]) -> None:
        """Their gates stay closed until they are seen to be on the GPU."""
        self._off_gpu |= {process.pid for process in processes}

    def adopt_call(self, pid: int, pidfd: int) -> bool:
        return self._driver.adopt(pid, pidfd)

    def survey(
        self,
        processes: Sequence[Process],
        nccl_ranks: Collection[int] = (),
        with_hooks: Collection[int] = (),
        access: Access | None = None,
    ) -> GpuUse:
        """While the job runs. `nccl_ranks` and `with_hooks` are from `Cut.nccl_ranks` and `Hooks.ranks`."""
        loaded = [p for p in processes if traces.loads_cuda(p)] if self._driver.installed else []
        use = survey(self._driver, self._gate, self.memory, loaded, nccl_ranks, with_hooks, access)
        self._known = {p.pid: "running" for p in loaded if p.job_pid in use.ranks and not use.problems}
        own = (*use.grant.used, *use.grant.granted) if use.grant else ()
        self._any_gpu = next(iter((*own, *(gpu.uuid for gpu in use.gpus))), "")
        return use

    def saving(self, folder: Path, wanted: Callable[[], bool] = lambda: True) -> Saving:
        assert self._gate and self.memory
        return Saving(self._driver, self._gate, self.memory, folder, self._seconds, wanted)

    def loading(
        self, folder: Path, device_map: Mapping[str, str], remainder: int = 0, feed: Path | None = None
    ) -> Loading:
        assert self._gate and self.memory
        terms = device_map, remainder, self._seconds, feed
        return Loading(self._driver, self._gate, self.memory, folder, *terms)

    def lock(self, processes: Sequence[Process], timeout: float) -> tuple[int, ...]:
        """Returns the `job_pid` of each that is held. After an error some may be: call `unlock`."""
        started = time.monotonic()
        reports = self._gate.close(processes, timeout) if self._gate else {}
        # Preflight's answer is old, and hooks have run since. Behind the closed gate this one stays true.
        if problems := list(filter(None, (report.problem() for report in reports.values()))):
            raise StepError("; ".join(problems))
        left = max(timeout - round(time.monotonic() - started, 1), min(timeout, _LEAST_LOCK_SECONDS))
        self._note_owners(reports)

        def lock(process: Process) -> bool:
            state = self._state(process)
            if state == "running" and process.pid not in self._owning:
                if self._gate and process not in reports and self._gate.expected:
                    raise StepError(without_gate(process))
                if process in reports and reports[process].owns:
                    raise StepError(
                        f"the driver cannot wait for the GPU work of {process}, which may have failed"
                    )
                self._act("lock", process, "locked", timeout=left)
            return state is not None

        return _job_pids(on_each(self._candidates(processes), lock))

    def _note_owners(self, reports: Mapping[Process, Report]) -> None:
        self._owning = {process.pid for process, report in reports.items() if report.idle}

    def checkpoint(
        self,
        processes: Sequence[Process],
        staging: Staging | None = None,
        saving: Saving | None = None,
        renewing: Collection[Process] = (),
    ) -> tuple[int, ...]:
        """Takes all of them off the GPU. Returns the `job_pid` of each process that had any state.

        `saving` copies the memory that they own, and goes on after the return. `renewing` may use a NIC.
        """

        def checkpoint(process: Process) -> bool:
            state, owns = self._state(process), process.pid in self._owning
            if state == "running" and not owns:
                raise NotQuiet(f"{process} began to use CUDA after the GPUs were locked")
            if state in ("running", "locked"):
                # An IPC trace outlives its handles, so only this shows whether a hook did its part.
                if traces.unsavable_memory(process) == "managed memory":
                    raise StepError(f"{process} has managed memory, which the driver cannot save")
                with staging.saving(process) if staging else nullcontext():
                    self._off_gpu.add(process.pid)
                    self._act("toggle" if state == "running" else "checkpoint", process, "checkpointed")
            return state is not None

        ranks = self._candidates(processes)
        owners = [p for p in ranks if p.pid in self._owning and self._state(p) == "running"]
        if self.memory and owners and not self.memory.absent:
            self.memory.take(owners, renewing, self._any_gpu or self._driver.inventory().gpus[0].uuid)
            if saving:
                saving.begin()
            self.memory.part(owners)
            if saving:
                saving.ranks_have_let_go()
        saved = _job_pids(on_each(ranks, checkpoint))
        if saving and owners:
            saving.ranks_have_left()
        return saved

    def restored(self, ranks: Sequence[Process]) -> None:
        """For processes that CRIU has brought back, which run again, and were saved with GPU state."""
        self._known = {rank.pid: "checkpointed" for rank in ranks}
        self._off_gpu = set(self._known)
        self._note_owners(self._gate.survey(ranks) if self._gate else {})

    def restore(
        self,
        processes: Sequence[Process],
        device_map: Mapping[str, str],
        staging: Staging | None = None,
        transfer: Transfer = _NO_TRANSFER,
    ) -> None:
        """Brings them back to the GPUs, still held. What went through staging returns through it.

        One rank's trouble does not keep the others from their memory.
        """

        def restore(process: Process) -> None:
            state, owns = self._state(process), process.pid in self._owning
            if state == "checkpointed":
                with staging.restoring(process) if staging else nullcontext():
                    if owns and not device_map:
                        self._act("toggle", process, "running")
                    else:
                        self._act("restore", process, "locked", device_map=device_map)
                    self._off_gpu.discard(process.pid)
            if owns and self._state(process) == "locked":
                self._act("unlock", process, "running")

        ranks = self._candidates(processes)
        with ExitStack() as afterwards:
            afterwards.callback(self._drop_descriptors)
            afterwards.callback(transfer.finish)
            transfer.make_way()
            afterwards.callback(self._give_back, ranks, transfer)
            on_each(ranks, restore)

    def _give_back(self, ranks: Sequence[Process], transfer: Transfer) -> None:
        if self.memory and self.memory.absent:
            running = [p for p in ranks if self._known.get(p.pid) == "running"]
            stuck = [p.job_pid for p in ranks if p not in running and alive(p)]
            transfer.provide()
            self.memory.give_back(running, stuck, transfer.let_go)

    def _drop_descriptors(self) -> None:
        if self.memory and not self.memory.absent:
            self.memory.forget()

    def forget(self) -> None:
        """Once the job has ended: frees the memory that it had parted with."""
        if self.memory:
            self.memory.forget()

    def wake(self, processes: Sequence[Process]) -> None:
        """Returns only if the driver takes calls from each, and each has its memory. Gates stay closed."""
        absent = self.memory.absent if self.memory else set()

        def unlock(process: Process) -> None:
            if self._state(process) == "locked":
                self._act("unlock", process, "running")
            if (state := self._state(process)) not in ("running", None):
                raise RankLost(f"the GPU state of {process} is still {state}. See docs/gpu.md to recover it")
            if state and process.job_pid in absent:
                raise RankLost(f"{process} is still without its GPU memory. See docs/gpu.md to recover it")

        on_each(processes, unlock)

    def unlock(self, processes: Sequence[Process]) -> None:
        """Returns only if every process runs again. Gates open in any case, where it is safe."""
        absent = self.memory.absent if self.memory else set()
        try:
            self.wake(self._candidates(processes))
        finally:
            self._known.clear()
            if self._gate:
                self._gate.open(
                    [p for p in processes if p.pid not in self._off_gpu and p.job_pid not in absent]
                )

    def demand_released(self, processes: Sequence[Process]) -> None:
        """For the dump, with the processes stopped: CRIU would save a live context as dead descriptors."""
        if late := [p for p in processes if self._driver.installed and traces.holds_a_gpu(p)]:
            raise NotQuiet(f"{late[0]} began to use CUDA after the GPUs were saved")

    def _candidates(self, processes: Sequence[Process]) -> list[Process]:
        """Those that may have initialised CUDA."""
        if not self._driver.installed:
            return []
        gated = self._gate.members(processes) if self._gate else []
        likely = (p for p in processes if p.pid in self._known or p in gated or traces.has_driver_thread(p))
        return [p for p in likely if traces.loads_cuda(p)]

    def _state(self, process: Process) -> State | None:
        if process.pid in self._known:
            return self._known[process.pid]
        try:
            state = self._driver.state(process.pid)
        except CallFailed as error:
            if not alive(process):
                return None
            raise StepError(f"the GPU state of {process} cannot be read: {error}") from None
        except CallStuck as error:
            raise RankLost(f"the GPU state of {process} is unknown: {error}. {_STUCK}") from None
        if state == "checkpointed":
            self._off_gpu.add(process.pid)
        else:
            self._off_gpu.discard(process.pid)
        if state == "failed":
            raise RankLost(f"the driver has given up on the GPU state of {process}. Restore a checkpoint")
        if state:
            self._known[process.pid] = state
        return state

    def _act(
        self,
        action: Action,
        process: Process,
        outcome: State,
        timeout: float | None = None,
        device_map: Mapping[str, str] = {},
    ) -> None:
        self._known.pop(process.pid, None)
        name = {"checkpointed": "checkpoint", "running": "restore"}[outcome] if action == "toggle" else action
        try:
            self._driver.act(action, process.pid, timeout, device_map)
        except CallFailed as error:
            if self._state(process) is None or not alive(process):
                raise RankLost(f"{process} died during the GPU {name}") from None
            if action == "lock" and isinstance(error, TimedOut):
                raise NotQuiet(f"the GPU work of {process} did not end within {timeout:g} s") from None
            raise StepError(f"the GPU {name} of {process} failed: {error}") from None
        except CallStuck as error:
            raise RankLost(f"the GPU {name} of {process} hangs: {error}. {_STUCK}") from None
        self._known[process.pid] = outcome


def _job_pids(chosen: Mapping[Process, bool]) -> tuple[int, ...]:
    return tuple(process.job_pid for process, yes in chosen.items() if yes)
