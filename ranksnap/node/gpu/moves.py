"""Tells a restored job's processes which GPUs have taken the place of those that they know.

`native/gpu_gate/identity.h` is their end. The file goes with the job from checkpoint to checkpoint, and has a
line for each move: for each GPU its old UUID and bus id, and then its new ones.
"""

from collections.abc import Mapping
from pathlib import Path

from ranksnap.model.gpu import GpuUse
from ranksnap.node.ranks.control import Channel


def record(control: Path, saved: GpuUse, here: GpuUse, device_map: Mapping[str, str]) -> None:
    """After CRIU, which wants any file that a rank had open to be as it was, and before the ranks go on."""
    moved = [(gpu.uuid, device_map[gpu.uuid]) for gpu in saved.gpus]
    if any(old not in saved.buses or new not in here.buses for old, new in moved):
        return  # a checkpoint of an earlier release, whose ranks would not read it, or GPUs without bus ids
    pairs = (f"{old} {saved.buses[old]} {new} {here.buses[new]}" for old, new in moved)
    channel = Channel(control, "gate")
    channel.write("moves", (channel.read("moves") or b"") + " ".join(pairs).encode() + b"\n")
