"""For each line of input, launches small kernels through PyTorch, and prints the seconds for one."""

import sys
import time

import torch

LAUNCHES = 5000

values = torch.zeros(8, device="cuda")
for _ in sys.stdin:
    start = time.perf_counter()
    for _ in range(LAUNCHES):
        values.add_(1)
    torch.cuda.synchronize()
    print((time.perf_counter() - start) / LAUNCHES, flush=True)
