"""Two NCCL ranks' collectives, sends and receives, each checked. FOLDER is used as by gpu_rank.py."""

import os
import sys
from pathlib import Path

import torch
import torch.distributed as dist

folder, rank = Path(sys.argv[1]), int(os.environ["RANK"])
device = torch.device("cuda", rank % torch.cuda.device_count())
torch.cuda.set_device(device)
dist.init_process_group("nccl", f"file://{folder}/meeting", rank=rank, world_size=2, device_id=device)
second = dist.new_group()


def total(value, group=None):
    values = torch.full((1024,), value, device=device)
    dist.all_reduce(values, group=group)
    return values[-1].item()


step = 0
while not total(int((folder / "stop").exists())):
    step += 1
    mine, theirs = torch.full((8,), step + rank, device=device), torch.zeros(8, dtype=int, device=device)
    pair = [dist.P2POp(dist.isend, mine, 1 - rank), dist.P2POp(dist.irecv, theirs, 1 - rank)]
    for request in dist.batch_isend_irecv(pair):
        request.wait()
    assert theirs[0].item() == step + 1 - rank
    assert total(step, second) == 2 * step
    (draft := folder / f"draft.{rank}").write_text(str(step))
    draft.rename(folder / f"step.{rank}")
dist.destroy_process_group()
