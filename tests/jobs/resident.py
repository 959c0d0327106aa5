"""Holds GIB of random data, takes a short step every millisecond or so, and notes each gap.

    python3 resident.py FOLDER GIB cpu|cuda|jax

FOLDER is used as by gpu_rank.py and gaps.py. `cuda` is PyTorch. JAX takes its default pool, which is three
quarters of the GPU's memory.
"""

import os
import sys
import time
import zlib

from gaps import FOLDER, Gaps

size, device = int(float(sys.argv[2]) * 2**30), sys.argv[3]
if device == "cuda":
    import torch

    data = torch.empty(size // 8, dtype=torch.int64, device=device).random_(-(2**63), None)
    counter = torch.zeros((), dtype=torch.int64, device=device)
elif device == "jax":
    import jax

    assert jax.default_backend() == "gpu"
    data = jax.random.bits(jax.random.key(0), (size // 4,), "uint32")
    counter = jax.numpy.zeros((), "int32")
else:
    data, counter = [os.urandom(1 << 20) for _ in range(size >> 20)], 0


def checksum():
    return sum(map(zlib.crc32, data)) if device == "cpu" else data.sum().item()


expected, gaps = checksum(), Gaps()
while gaps.step():
    time.sleep(0.001)
    counter += 1
    assert int(counter) == gaps.steps
assert checksum() == expected, "its memory has changed"
(FOLDER / "intact").touch()
