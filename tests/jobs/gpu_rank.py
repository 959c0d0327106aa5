"""A rank whose state lives only in GPU memory, and which checks that state at every step.

    RANK=0 python3 gpu_rank.py FOLDER [--megabytes N] [--fork]

It keeps FOLDER/step.RANK at its step count, ends with status 0 once FOLDER/stop exists, and keeps its
stream busy for as long as FOLDER/busy.RANK does. With --fork it has a child, as a data loader's owner has.
"""

import argparse
import ctypes
import os
import random
import time
from pathlib import Path

from gpu_memory import HOST_FUNCTION, Device

parser = argparse.ArgumentParser()
parser.add_argument("folder", type=Path)
parser.add_argument("--megabytes", type=int, default=8)
parser.add_argument("--device", type=int, default=0)
parser.add_argument("--fork", action="store_true")
options = parser.parse_args()
rank = int(os.environ.get("RANK", 0))
size = options.megabytes << 20
stop, busy = options.folder / "stop", options.folder / f"busy.{rank}"


def contents():
    return random.Random(rank).randbytes(size)


@HOST_FUNCTION
def occupy(_):
    (options.folder / f"occupied.{rank}").touch()
    while busy.exists():
        time.sleep(0.01)


device = Device(size, options.device)
device.write(bytes(8) + contents()[8:])
if options.fork and os.fork() == 0:
    parent = os.getppid()
    while os.getppid() == parent:
        time.sleep(0.05)
    os._exit(0)

step = 0
while not stop.exists():
    if busy.exists():
        device.call("cuLaunchHostFunc", ctypes.c_void_p(), occupy, None)
        while busy.exists():
            time.sleep(0.01)
    assert int.from_bytes(device.read(8)) == step, "the GPU's step count is wrong"
    step += 1
    device.write(step.to_bytes(8))
    (draft := options.folder / f"draft.{rank}").write_text(str(step))
    draft.rename(options.folder / f"step.{rank}")
    time.sleep(0.02)
assert device.read(size)[8:] == contents()[8:], "GPU memory has changed"
print(f"rank {rank} finished with its GPU memory intact", flush=True)
