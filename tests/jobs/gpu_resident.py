"""Holds GIB of random data on the GPU, takes a short step every millisecond or so, and notes each gap.

    python3 gpu_resident.py FOLDER GIB

FOLDER is used as by gpu_rank.py. FOLDER/gaps gets the wall-clock start and end of every gap between steps.
"""

import sys
import time
from pathlib import Path

import torch

folder, words = Path(sys.argv[1]), int(float(sys.argv[2]) * 2**27)
device = "cuda" if torch.cuda.is_available() else "cpu"
data = torch.empty(words, dtype=torch.int64, device=device).random_(-(2**63), None)
counter = torch.zeros((), dtype=torch.int64, device=device)
expected = data.sum().item()

step, last = 0, time.time()
while not (folder / "stop").exists():
    step += 1
    assert counter.add_(1).item() == step
    if (now := time.time()) - last > 0.2:
        with open(folder / "gaps", "a") as gaps:
            print(last, now, file=gaps)
    last = now
    if step % 20 == 0:
        (draft := folder / "draft.0").write_text(str(step))
        draft.rename(folder / "step.0")
    time.sleep(0.001)
assert data.sum().item() == expected, "GPU memory has changed"
(folder / "intact").touch()
