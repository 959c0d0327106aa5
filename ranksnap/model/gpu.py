"""A node's GPUs, what a job uses of them, and what each driver can do."""

import re
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import suppress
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


class Grant(Record):
    """Which of a node's GPUs are a job's, by UUID."""

    reachable: tuple[str, ...]
    """Those that its cgroups and its /dev let it open, in the order in which CUDA numbers them."""
    granted: tuple[str, ...]
    """Those of them that CUDA_VISIBLE_DEVICES leaves it, in that variable's order."""
    used: tuple[str, ...] = ()
    """Those on which it has a context, if the driver tells. On a target: those on which anyone has."""


class GpuUse(Record):
    """Empty on a node where the job does not use CUDA, but for `grant`: it may do so later."""

    ranks: tuple[int, ...] = ()
    """The `job_pid` of each process that has initialised CUDA."""
    gpus: tuple[Gpu, ...] = ()
    """A node's, or those that a job can open, in the driver's order: a device map must name every one."""
    grant: Grant | None = None
    """None from an earlier release, whose `gpus` are all of the node's."""
    buses: Mapping[str, int] = {}
    """The node's PCI bus ids, by UUID: the domain, and then 8 bits of bus, 5 of device and 3 of function."""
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


def visible(value: str | None, reachable: Sequence[str]) -> tuple[str, ...]:
    """What CUDA makes of that value of CUDA_VISIBLE_DEVICES. The list ends at a word that names no GPU."""
    if value is None:
        return tuple(reachable)
    found: list[str] = []
    for word in map(str.strip, value.split(",")):
        if number := re.match(r"\+?([0-9]{1,9})", word):
            named = reachable[int(number[1]) :][:1]
        else:
            named = [uuid for uuid in reachable if word.startswith("GPU-") and _begins(uuid, word)]
        if len(named) != 1:
            break
        if named[0] in found:
            return ()
        found.append(named[0])
    return tuple(found)


def _begins(uuid: str, word: str) -> bool:
    return uuid.lower().startswith(word.lower())


def plan_devices(saved: GpuUse, here: GpuUse, asked: Mapping[str, str]) -> dict[str, str]:
    """The complete map from saved GPUs to this node's, by UUID. It is empty if no GPU changes.

    Pairs in `asked` that concern other nodes' GPUs are ignored. With no pair for this node, the GPUs that
    the job was granted go to those that it is granted here. One that it still has stays, and the others
    take GPUs of the same model, in order.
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
    old, new = _whole(saved), _whole(here)
    if saved.grant and here.grant:
        old, new = saved.grant, here.grant
    models = {gpu.uuid: gpu.name for gpu in (*saved.gpus, *here.gpus)}
    pairs = {uuid: asked[uuid] for uuid in old.reachable if uuid in asked}
    _check_pairs(pairs, old, new, models)
    pairs = _complete(pairs or _pair_granted(old, new, models), old, new, models)
    if all(before == after for before, after in pairs.items()):
        return {}
    if not supports(here.driver, "GPU remapping"):
        raise Refused(
            f"driver {here.driver} cannot restore onto other GPUs, which needs "
            f"{DRIVER_FLOORS['GPU remapping']} or later. Restore on the node and the GPUs that the job ran on"
        )
    return {gpu.uuid: pairs[gpu.uuid] for gpu in saved.gpus}


def plan_replica(saved: GpuUse, here: GpuUse, asked: Mapping[str, str]) -> dict[str, str]:
    """As `plan_devices`, but onto idle GPUs if there are enough: the job's own have its original on them."""
    if here.grant and not any(gpu.uuid in asked for gpu in saved.gpus):
        idle = tuple(uuid for uuid in here.grant.granted if uuid not in here.grant.used)
        with suppress(Refused):
            return plan_devices(saved, here.replace(grant=here.grant.replace(granted=idle)), {})
    return plan_devices(saved, here, asked)


def sharing(saved: GpuUse, here: GpuUse, device_map: Mapping[str, str]) -> Iterator[str]:
    if saved.ranks and saved.grant and here.grant:
        taken = (device_map.get(uuid, uuid) for uuid in saved.grant.used)
        if busy := [uuid for uuid in taken if uuid in here.grant.used]:
            yield f"the replica shares {', '.join(busy)} with what already runs there"


def plan_unused(old: Grant, new: Grant) -> dict[str, str]:
    """For a job that has yet to use CUDA, so any model will do. GPUs that find no pair are left out."""
    offered = _offer(old.granted, old, new)
    pairs = dict(zip(old.granted, offered, strict=False))
    return pairs | _pair(old.reachable, new.reachable, pairs, lambda _: "")


def cautions(saved: GpuUse, here: GpuUse, device_map: Mapping[str, str], *, scheduled: bool) -> Iterator[str]:
    """`scheduled` says that the grant is a caller's, and not simply all that the node has."""
    if not (saved.ranks and (new := here.grant)):
        return
    if not (old := saved.grant):
        if len(new.granted) < len(here.gpus):
            yield "an earlier release took the checkpoint, so its GPUs are paired by their places on the node"
        return
    taken = [device_map.get(uuid, uuid) for uuid in _own(old)]
    if scheduled and (lost := sum(uuid not in new.granted for uuid in taken)):
        yield f"the job is granted {lost} fewer of its GPUs than before. It had not used them, and now cannot"
    elif not scheduled and len(taken) < len(here.gpus):
        yield f"the job takes {', '.join(taken)}, for which no scheduler was asked"


def _whole(node: GpuUse) -> Grant:
    uuids = tuple(gpu.uuid for gpu in node.gpus)
    return Grant(reachable=uuids, granted=uuids)


def _own(grant: Grant) -> list[str]:
    """A job can set CUDA_VISIBLE_DEVICES itself, and so use more than it was granted."""
    return list(dict.fromkeys((*grant.granted, *grant.used)))


def _offer(wanted: Sequence[str], old: Grant, new: Grant) -> list[str]:
    """The granted GPUs. If there is a choice, the job's own come first, then idle ones, then same places."""
    if len(new.granted) <= len(wanted):
        return list(new.granted)
    alike = len(old.reachable) == len(new.reachable)
    places = [new.reachable[old.reachable.index(uuid)] for uuid in wanted if alike]
    return sorted(
        new.granted,
        key=lambda uuid: (
            (wanted.index(uuid) if uuid in wanted else len(wanted)),
            uuid in new.used,
            (places.index(uuid) if uuid in places else len(places)),
        ),
    )


def _pair(
    old: Sequence[str], new: Sequence[str], done: Mapping[str, str], model: Callable[[str], str]
) -> dict[str, str]:
    """As many as can be, of those that are not `done`."""
    left, free = [uuid for uuid in old if uuid not in done], [u for u in new if u not in done.values()]
    pairs = {uuid: uuid for uuid in left if uuid in free}
    for uuid in (uuid for uuid in left if uuid not in free):
        alike = (other for other in free if model(other) == model(uuid) and other not in pairs.values())
        if match := next(alike, None):
            pairs[uuid] = match
    return pairs


def _pair_granted(old: Grant, new: Grant, models: Mapping[str, str]) -> dict[str, str]:
    """With fewer GPUs than it had, a job can still go on if there is one for each that it uses."""
    own = _own(old)
    for needed in (own, old.used or own):
        pairs = _pair(needed, _offer(needed, old, new), {}, models.__getitem__)
        if not (lacking := [uuid for uuid in needed if uuid not in pairs]):
            return pairs | _pair(own, new.granted, pairs, models.__getitem__)
    raise Refused(
        f"the job needs {len(needed)} of the target's GPUs, and is granted {_named(new.granted)}, with no "
        f"{models[lacking[0]]} left for {lacking[0]}. Choose a node with as many, or ask the scheduler for "
        "them, and check CUDA_VISIBLE_DEVICES"
    )


def _complete(pairs: dict[str, str], old: Grant, new: Grant, models: Mapping[str, str]) -> dict[str, str]:
    """The driver wants a pair for each GPU that a process could open, whatever CUDA_VISIBLE_DEVICES hid."""
    pairs = pairs | _pair(old.reachable, new.reachable, pairs, models.__getitem__)
    if lacking := [uuid for uuid in old.reachable if uuid not in pairs]:
        raise Refused(
            f"the job could open {len(old.reachable)} GPUs, and the driver needs one for each, used or not. "
            f"Here it can open {len(new.reachable)}, with no {models[lacking[0]]} left for {lacking[0]}. "
            "Choose a node, a cgroup or a container that shows as many"
        )
    return pairs


def _check_pairs(pairs: Mapping[str, str], old: Grant, new: Grant, models: Mapping[str, str]) -> None:
    if pairs and (missing := [uuid for uuid in _own(old) if uuid not in pairs]):
        raise Refused(
            f"the device map leaves out {', '.join(missing)}. Name all of the job's GPUs on a node, or none"
        )
    taken: set[str] = set()
    for before, after in pairs.items():
        if after not in (allowed := new.granted if before in _own(old) else new.reachable):
            raise Refused(f"the device map names {after}, but the target has only {_named(allowed)}")
        if after in taken:
            raise Refused(f"the device map names {after} twice. Give each GPU a target of its own")
        if models[after] != models[before]:
            raise Refused(
                f"{before} is a {models[before]} and {after} is a {models[after]}. Map to the same model"
            )
        taken.add(after)


def _named(uuids: Collection[str]) -> str:
    return ", ".join(uuids) or "no GPU"
