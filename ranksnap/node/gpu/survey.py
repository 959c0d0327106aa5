"""What a node has, and what stands in the way of saving a running job's GPU state."""

import time
from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from ranksnap.model.errors import Refused
from ranksnap.model.gpu import Gpu, GpuUse
from ranksnap.model.process import Process
from ranksnap.node.gpu import blocks, traces
from ranksnap.node.gpu.access import VISIBLE, Access
from ranksnap.node.gpu.driver import CallFailed, CallStuck, Driver, Inventory
from ranksnap.node.gpu.gate import Gate, without_gate
from ranksnap.node.gpu.memory import Memory
from ranksnap.node.linux.processes import alive
from ranksnap.node.ranks.parallel import on_each

INVENTORY_SECONDS = 60.0
_PATIENCE_SECONDS = 1.0


def local_gpus(tools: Path, access: Access | None = None) -> GpuUse:
    """The node's GPUs and driver. `capture` is None, and `problems` says why, if it cannot save them."""
    return inspect(Driver(tools, INVENTORY_SECONDS), access)[0]


def inspect(
    driver: Driver, access: Access | None, users: Sequence[Process] | None = None
) -> tuple[GpuUse, Inventory]:
    """With the `users` of a job, the GPUs are only those that it can open."""
    try:
        found = driver.inventory()
        grant = access.grant(driver, found, users) if access and found.gpus else None
    except (CallFailed, CallStuck) as error:
        problem = f"the NVIDIA driver does not answer ({error}). Check it with nvidia-smi"
        return GpuUse(problems=(problem,)), Inventory()
    own = [gpu for gpu in found.gpus if not grant or users is None or gpu.uuid in grant.reachable]
    gpus = tuple(Gpu(uuid=gpu.uuid, name=gpu.name) for gpu in own)
    buses = {gpu.uuid: gpu.bus for gpu in found.gpus if gpu.bus is not None}
    node = GpuUse(gpus=gpus, grant=grant, driver=found.driver)
    try:
        return node.replace(buses=buses, capture=driver.capture()), found
    except Refused as error:
        return node.replace(problems=(str(error),)), found


def survey(
    driver: Driver,
    gate: Gate | None,
    memory: Memory | None,
    candidates: Sequence[Process],
    nccl_ranks: Collection[int],
    with_hooks: Collection[int],
    access: Access | None = None,
) -> GpuUse:
    """`candidates` are the processes that have the driver's library loaded."""
    if not candidates:
        named = access and VISIBLE in access.env
        return GpuUse(grant=inspect(driver, access, ())[0].grant if named else None)
    node, found = inspect(driver, access, candidates)
    if node.capture is None:
        # The driver cannot be asked who has a context, so only what it lists counts.
        users = [p for p in candidates if not found.gpus or any(p.pid in gpu.users for gpu in found.gpus)]
        instead = "Until then, `checkpoint --files-only` can save the job's --include files"
        refusals = tuple(
            f"{p} uses CUDA, but {reason}. {instead}" for p in users[:1] for reason in node.problems
        )
        return node.replace(ranks=tuple(p.job_pid for p in users), problems=refusals)

    # Each question starts a program, which takes seconds on a large node. So a forked worker is not asked.
    gated = gate.members(candidates) if gate else []
    listed = {pid for gpu in found.gpus for pid in gpu.users}
    candidates = [p for p in candidates if p in gated or p.pid in listed or traces.has_driver_thread(p)]
    obstacles = on_each(candidates, lambda process: _obstacles(driver, process))
    ranks = [process for process, reasons in obstacles.items() if reasons is not None]
    if not ranks:
        return GpuUse(grant=node.grant)
    problems = [reason for reasons in obstacles.values() for reason in reasons or ()]
    reachable = [p for p in ranks if not obstacles[p]]
    reports = gate.survey(reachable) if gate else {}
    ungated = [p for p in reachable if p not in reports and alive(p)]
    warnings = []
    if gate and gate.expected:
        problems += map(without_gate, ungated)
    elif gate and ungated:
        warnings.append(
            f"{ungated[0]} has no gate on its CUDA calls, since an earlier release started it. A checkpoint "
            "can crash a thread that polls the GPU, and shared GPU memory goes unseen. Restart the job soon"
        )
    for p in ranks:
        if p in reports and (problem := reports[p].problem(hooks_to_come=p.job_pid in with_hooks)):
            problems.append(problem)
        elif p.job_pid not in with_hooks and (kind := traces.unsavable_memory(p)):
            remedy = "Do without, or release it in a hook (docs/hooks.md)"
            problems.append(f"{p} has {kind}, which the driver cannot save. {remedy}")
    problems += _shared_gpus(found, [p for p in ranks if p.job_pid in nccl_ranks])
    warnings += dict.fromkeys(warning for report in reports.values() for warning in report.warnings())
    if older := [p for p, report in reports.items() if report.version < 2]:
        warnings.append(
            f"ranksnap does not own the GPU memory of {older[0]}, since an earlier release started it. "
            "The pause is longer until the job is started afresh"
        )
    owned = _owned(memory, reachable, with_hooks) if memory else _Owned(0, {}, [])
    problems += owned.problems
    used = {p.job_pid: sum(gpu.users.get(p.pid, 0) for gpu in found.gpus) for p in ranks}
    used = {pid: max(size - owned.counted.get(pid, 0), 0) for pid, size in used.items()}
    return node.replace(
        ranks=tuple(used),
        bytes=sum(used.values()),
        rank_bytes=used,
        owned_bytes=owned.size,
        problems=tuple(problems),
        warnings=tuple(warnings),
    )


class _Owned(NamedTuple):
    size: int
    counted: Mapping[int, int]
    """How much of it the driver lists for each `job_pid`."""
    problems: list[str]


def _owned(memory: Memory, ranks: Sequence[Process], with_hooks: Collection[int]) -> _Owned:
    """Memory that is on its way from one rank to another looks wrong for a moment."""
    deadline = time.monotonic() + _PATIENCE_SECONDS
    while True:
        with memory.listed(ranks) as groups:
            problems = [f"{p} {why}" for p, why in blocks.problems(groups) if p.job_pid not in with_hooks]
        if not problems or time.monotonic() > deadline:
            break
        time.sleep(0.1)
    counted: Counter[int] = Counter()
    for item in (same[0] for same in groups if same[0].kind == "device"):
        if "created" in item.flags and "borrowed" not in item.flags:
            counted[item.process.job_pid] += item.size
    size = sum(same[0].size for same in groups if same[0].kind != "multicast")
    return _Owned(size, counted, list(dict.fromkeys(problems)))


def _obstacles(driver: Driver, process: Process) -> list[str] | None:
    """None if the process has no CUDA context."""
    if traces.stopped(process):
        return [f"{process} is stopped or being traced, so the GPU driver cannot reach it. Continue it"]
    try:
        state = driver.state(process.pid)
    except (CallFailed, CallStuck) as error:
        if not alive(process):
            return None
        return [f"the GPU state of {process} cannot be read ({error}). Run `ranksnap doctor` on that node"]
    if state is None:
        return None
    if state != "running":
        return [f"the GPU state of {process} is {state}, not running. End what else uses cuda-checkpoint"]
    return []


def _shared_gpus(found: Inventory, nccl_ranks: Sequence[Process]) -> Iterator[str]:
    # Such ranks pass all four calls, and then their next collective faults the GPU.
    remedy = "which does not survive a checkpoint. Give each NCCL rank a GPU of its own, or use gloo"
    homes = {p: max(found.gpus, key=lambda gpu: gpu.users.get(p.pid, -1), default=None) for p in nccl_ranks}
    unplaced = [p for p, gpu in homes.items() if gpu is None or p.pid not in gpu.users]
    if unplaced and len(nccl_ranks) > len(found.gpus):
        # In another PID namespace the driver may not list them, but they cannot all fit.
        yield f"{' and '.join(map(str, nccl_ranks))} are NCCL ranks that share GPUs, {remedy}"
        return
    for gpu in found.gpus:
        sharing = [p for p, home in homes.items() if home is gpu and p not in unplaced]
        if len(sharing) > 1:
            yield f"{' and '.join(map(str, sharing))} are NCCL ranks that share {gpu.uuid}, {remedy}"
