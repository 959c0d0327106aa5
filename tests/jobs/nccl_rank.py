"""A rank of the fake NCCL, with two communicators, grouped and plain sends, and uneven timing.

    RANK=0 python3 nccl_rank.py FOLDER SIZE [--safepoint] [--by-handle]

FOLDER is used as by gpu_rank.py. While FOLDER/late.RANK exists, the rank stalls before its next step.
"""

import ctypes
import os
import random
import sys
import time
from pathlib import Path

from gpu_memory import Device

from ranksnap import hooks

folder, size, rank = Path(sys.argv[1]), int(sys.argv[2]), int(os.environ["RANK"])
device = Device(index=rank % 2)
framework = ctypes.CDLL("libframework.so")
nccl = ctypes.CDLL("libnccl.so.2")
world, mirror = ctypes.c_void_p(), ctypes.c_void_p()


def call(name, *arguments):
    time.sleep(random.random() * 0.003)
    assert framework[name](*arguments) == 0, name


def total(comm, value):
    value = ctypes.c_uint64(value)
    if "--by-handle" in sys.argv:  # as vLLM does
        assert nccl.ncclAllReduce(ctypes.byref(value), ctypes.byref(value), 1, 5, 0, comm, None) == 0
    else:
        call("all_reduce", comm, ctypes.byref(value))
    device.call("cuCtxSynchronize")
    return value.value


call("join", ctypes.byref(world), bytes(folder / "world"), rank, size)
call("split", ctypes.byref(mirror), world, size - 1 - rank)
if "--safepoint" in sys.argv:

    @hooks.on_checkpoint
    def compare_steps():
        device.join()
        assert total(world, step) == size * step


step = 0
while not total(world, (folder / "stop").exists()):
    step += 1
    if "--safepoint" in sys.argv:
        hooks.safepoint()
    while (folder / f"late.{rank}").exists():
        (folder / f"stalled.{rank}").touch()
        time.sleep(0.01)
    call("exchange", world, (rank + 1) % size, (rank - 1) % size)
    if rank == 0:
        call("send_to", world, 1)
    if rank == 1:
        call("receive_from", world, 0)
    assert total(mirror, step) == size * step
    (draft := folder / f"draft.{rank}").write_text(str(step))
    draft.rename(folder / f"step.{rank}")
call("destroy", mirror)
call("destroy", world)
