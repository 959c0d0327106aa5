"""Holds GIB of random data, takes a short step every millisecond or so, and notes each gap.

    python3 resident.py FOLDER GIB cpu|cuda

FOLDER is used as by gpu_rank.py. FOLDER/gaps gets the wall-clock start and end of every gap between steps.
"""

import os
import sys
import time
import zlib
from pathlib import Path

folder, size, device = Path(sys.argv[1]), int(float(sys.argv[2]) * 2**30), sys.argv[3]
if device == "cuda":
    import torch

    data = torch.empty(size // 8, dtype=torch.int64, device=device).random_(-(2**63), None)
    counter = torch.zeros((), dtype=torch.int64, device=device)
else:
    data = [os.urandom(1 << 20) for _ in range(size >> 20)]


def checksum():
    return data.sum().item() if device == "cuda" else sum(map(zlib.crc32, data))


expected, step, last = checksum(), 0, time.time()
while not (folder / "stop").exists():
    step += 1
    assert device != "cuda" or counter.add_(1).item() == step
    if (now := time.time()) - last > 0.01:
        with open(folder / "gaps", "a") as gaps:
            print(last, now, file=gaps)
    last = now
    if step % 20 == 0:
        (draft := folder / "draft.0").write_text(str(step))
        draft.rename(folder / "step.0")
    time.sleep(0.001)
assert checksum() == expected, "its memory has changed"
(folder / "intact").touch()
