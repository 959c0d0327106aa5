"""Two ranks that reduce all the time, and make a new group in each turn."""

import time
from pathlib import Path

import torch
import torch.distributed as dist
from turns import TURNS, done


def work_until(name):
    seen = torch.zeros(1)
    while not seen:
        time.sleep(0.05)
        seen = torch.tensor([float(Path(name).exists())])
        dist.all_reduce(seen)


dist.init_process_group("gloo")
rank, groups = dist.get_rank(), []
value = torch.full((1000,), rank + 1)
for turn in TURNS:
    work_until(f"go.{turn}")
    groups.append(dist.new_group())
    for group in groups:
        dist.all_reduce(value, group=group)
    done(turn)
work_until("end")
print(f"rank {rank} ends with {value.sum().item()}")
dist.destroy_process_group()
