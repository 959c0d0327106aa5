"""Tells a restored job's processes which GPUs have taken the place of those that they know.

Both files go with the job from checkpoint to checkpoint, and gain a line each time. They are written after
CRIU, which wants any file that a rank had open to be as it was, and before the ranks go on.
"""

from collections.abc import Collection, Mapping, Sequence
from pathlib import Path

from ranksnap.model.gpu import GpuUse
from ranksnap.node.ranks.control import Channel

_NOTHING = "-"


def record(control: Path, saved: GpuUse, here: GpuUse, device_map: Mapping[str, str]) -> None:
    """For `native/gpu_gate/identity.h`: each GPU's old UUID and bus id, and then its new ones."""
    moved = [(gpu.uuid, device_map[gpu.uuid]) for gpu in saved.gpus]
    if any(old not in saved.buses or new not in here.buses for old, new in moved):
        return  # a checkpoint of an earlier release, whose ranks would not read it, or GPUs without bus ids
    _append(control, "moves", [f"{old} {saved.buses[old]} {new} {here.buses[new]}" for old, new in moved])


def renumber(
    control: Path, old: Sequence[str], new: Sequence[str], pairs: Mapping[str, str], allowed: Collection[str]
) -> None:
    """For `native/gpu_gate/grants.h`. `old` and `new` are what the job can open, in CUDA's order."""
    numbers = {uuid: str(new.index(pairs[uuid])) for uuid in old if pairs.get(uuid) in allowed}
    unchanged = list(numbers.values()) == list(map(str, range(len(new))))
    if_unset = _NOTHING if unchanged else ",".join(numbers.values()) or "-1"
    gpus = (f"{uuid} {pairs.get(uuid, _NOTHING)} {numbers.get(uuid, _NOTHING)}" for uuid in old)
    _append(control, "grants", [if_unset, *gpus])


def _append(control: Path, name: str, words: Sequence[str]) -> None:
    channel = Channel(control, "gate")
    channel.write(name, (channel.read(name) or b"") + " ".join(words).encode() + b"\n")
