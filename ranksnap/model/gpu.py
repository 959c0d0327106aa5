"""A node's GPUs, what a job uses of them, and what each driver can do."""

from collections.abc import Mapping
from typing import Literal

from ranksnap.model.errors import Refused
from ranksnap.model.record import Record

Feature = Literal["checkpoints", "lock timeout", "driver API", "GPU remapping", "Arm", "multicast"]
Capture = Literal["cuda-checkpoint", "driver-binding"]

DRIVER_FLOORS: Mapping[Feature, int] = {
    "checkpoints": 550,
    "lock timeout": 570,
    "driver API": 570,
    "GPU remapping": 580,
    "Arm": 595,
    "multicast": 610,
}


class Gpu(Record):
    uuid: str
    name: str


class GpuUse(Record):
    """Empty on a node where the job does not use CUDA."""

    ranks: tuple[int, ...] = ()
    """The `job_pid` of each process that has initialised CUDA."""
    gpus: tuple[Gpu, ...] = ()
    """All that the node has, in the driver's order: a device map must name every one."""
    buses: Mapping[str, int] = {}
    """Their PCI bus ids, by UUID: the domain, and then 8 bits of bus, 5 of device and 3 of function."""
    driver: str | None = None
    bytes: int = 0
    """GPU memory that the driver saves, which a checkpoint moves into the ranks' host memory."""
    rank_bytes: Mapping[int, int] = {}
    """The same, by `job_pid`."""
    owned_bytes: int = 0
    """GPU memory that ranksnap owns, on top of that. Only the part that holds data takes any room."""
    capture: Capture | None = None
    problems: tuple[str, ...] = ()
    """Reasons to refuse a checkpoint, each with its remedy."""
    warnings: tuple[str, ...] = ()


def supports(driver: str | None, feature: Feature) -> bool:
    branch = (driver or "").partition(".")[0]
    return branch.isdecimal() and int(branch) >= DRIVER_FLOORS[feature]


def choose_capture(driver: str | None, machine: str, has_binary: bool) -> Capture:
    """The way to capture GPU processes on such a node. `Refused` says why there is none."""
    if driver is None:
        raise Refused("no NVIDIA driver was found. Install it, or see docs/gpu.md for where it is looked for")
    if machine not in ("x86_64", "aarch64"):
        raise Refused(f"NVIDIA's driver cannot checkpoint on {machine}. Use an x86-64 or aarch64 node")
    needed: Feature = "Arm" if machine == "aarch64" else "checkpoints"
    if not supports(driver, needed):
        raise Refused(
            f"driver {driver} cannot checkpoint on {machine}. Upgrade it to {DRIVER_FLOORS[needed]} or later"
        )
    if has_binary:
        return "cuda-checkpoint"
    if not supports(driver, "driver API"):
        raise Refused(
            f"driver {driver} needs NVIDIA's cuda-checkpoint, which is not installed. "
            f"Run `ranksnap setup`, or upgrade the driver to {DRIVER_FLOORS['driver API']} or later"
        )
    return "driver-binding"


def plan_devices(saved: GpuUse, here: GpuUse, asked: Mapping[str, str]) -> dict[str, str]:
    """The complete map from saved GPUs to this node's, by UUID. It is empty if no GPU changes.

    Pairs in `asked` that concern other nodes' GPUs are ignored. With no pair for this node, a GPU that
    is still here stays, and the others take free GPUs of the same model, in order.
    """
    if not saved.ranks:
        return {}
    if here.capture is None or not here.gpus:
        reason = "; ".join(here.problems) or "it has none. Choose a node with GPUs"
        raise Refused(f"the checkpoint holds GPU state, and the target cannot restore it: {reason}")
    if here.driver != saved.driver:
        raise Refused(
            f"the checkpoint was taken with driver {saved.driver} and the target has {here.driver}. "
            "The ranks keep the driver's library in memory, so choose a node with the same driver"
        )
    pairs = {gpu.uuid: asked[gpu.uuid] for gpu in saved.gpus if gpu.uuid in asked}
    pairs = pairs or _pair_by_model(saved.gpus, here.gpus)
    _check_pairs(pairs, saved.gpus, here.gpus)
    if all(old == new for old, new in pairs.items()):
        return {}
    if not supports(here.driver, "GPU remapping"):
        raise Refused(
            f"driver {here.driver} cannot restore onto other GPUs, which needs "
            f"{DRIVER_FLOORS['GPU remapping']} or later. Restore on the node that the job ran on"
        )
    return pairs


def _pair_by_model(saved: tuple[Gpu, ...], here: tuple[Gpu, ...]) -> dict[str, str]:
    free = [gpu for gpu in here if gpu not in saved]
    pairs = {}
    for gpu in saved:
        match = gpu if gpu in here else next((other for other in free if other.name == gpu.name), None)
        if match is None:
            raise Refused(f"the target has no {gpu.name} left for {gpu.uuid}. Choose a node with as many")
        if match in free:
            free.remove(match)
        pairs[gpu.uuid] = match.uuid
    return pairs


def _check_pairs(pairs: Mapping[str, str], saved: tuple[Gpu, ...], here: tuple[Gpu, ...]) -> None:
    if missing := [gpu.uuid for gpu in saved if gpu.uuid not in pairs]:
        raise Refused(f"the device map leaves out {', '.join(missing)}. Name all of a node's GPUs, or none")
    models = {gpu.uuid: gpu.name for gpu in here}
    taken: set[str] = set()
    for gpu in saved:
        new = pairs[gpu.uuid]
        if new not in models:
            raise Refused(f"the device map names {new}, but the target has only {', '.join(models)}")
        if new in taken:
            raise Refused(f"the device map names {new} twice. Give each GPU a target of its own")
        if models[new] != gpu.name:
            raise Refused(f"{gpu.uuid} is a {gpu.name} and {new} is a {models[new]}. Map to the same model")
        taken.add(new)
