"""Prints CUDA_VISIBLE_DEVICES and the UUIDs of the GPUs that CUDA then shows, as JSON."""

import ctypes
import json
import os
import subprocess
import sys
import uuid


def seen():
    cuda, count, raw = ctypes.CDLL("libcuda.so.1"), ctypes.c_int(), ctypes.create_string_buffer(16)
    gpus = []
    if not cuda.cuInit(0) and not cuda.cuDeviceGetCount(ctypes.byref(count)):
        for device in range(count.value):
            assert not cuda.cuDeviceGetUuid_v2(raw, device)
            gpus.append(f"GPU-{uuid.UUID(bytes=raw.raw)}")
    return [os.environ.get("CUDA_VISIBLE_DEVICES"), gpus]


def by_a_child(**variables):
    """Through a shell, as a launcher might start it. The variable must not be translated twice."""
    env = {name: value for name, value in os.environ.items() if name != "RANK"} | variables
    command = ["bash", "-c", '"$@"; exit', "bash", sys.executable, __file__]
    return json.loads(subprocess.check_output(command, env=env))


if __name__ == "__main__":
    print(json.dumps(seen()))
