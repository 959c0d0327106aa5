"""One NCCL rank whose collectives time out after two seconds. FOLDER is used as by gpu_rank.py."""

from datetime import timedelta

import torch
import torch.distributed as dist
from gpu_repeats import FOLDER, count

values, step = torch.ones(1024, device="cuda:0"), 0
dist.init_process_group(
    "nccl", f"file://{FOLDER}/meeting", timedelta(seconds=2), rank=0, world_size=1, device_id=values.device
)
while not (FOLDER / "stop").exists():
    for work in [dist.all_reduce(values, async_op=True) for _ in range(100)]:
        work.wait()
    assert values.sum().item() == 1024
    count(step := step + 1)
dist.destroy_process_group()
