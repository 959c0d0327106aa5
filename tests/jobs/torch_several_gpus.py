"""Data-parallel training on a GPU for each rank, with NCCL's own choice of transports, under torchrun.

    torchrun --nproc-per-node gpu torch_several_gpus.py FOLDER

It repeats one run, and every repeat must give the losses of the first, bit for bit. It counts its steps only
after the first, which no checkpoint therefore interrupts. A run outside ranksnap would be no reference: where
multicast is hidden, NCCL adds in another order.
"""

import os

os.environ["CUBLAS_WORKSPACE_CONFIG"] = ":4096:8"

import torch
import torch.distributed as dist
from gpu_repeats import FOLDER, RANK, count
from torch import nn

torch.use_deterministic_algorithms(True)
torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
dist.init_process_group("nccl")
size = dist.get_world_size()
torch.manual_seed(RANK)
samples = torch.randn(20, 64, 1024, device="cuda")
# Its gradients are large enough for NCCL to choose NVLS.
layers = nn.Sequential(nn.Linear(1024, 8192), nn.GELU(), nn.Linear(8192, 1024)).cuda()
model = nn.parallel.DistributedDataParallel(layers)
initial = {name: value.clone() for name, value in model.state_dict().items()}


def train():
    model.load_state_dict(initial)
    optimizer = torch.optim.Adam(model.parameters())
    for inputs in samples:
        optimizer.zero_grad()
        loss = nn.functional.mse_loss(model(inputs), inputs.sin())
        loss.backward()
        optimizer.step()
        # This connects every pair of GPUs, which a ring does not.
        everyones = torch.empty(size, device="cuda")
        dist.all_to_all_single(everyones, loss.detach().repeat(size))
        yield everyones.tolist()


def any_is_told_to_stop():
    dist.all_reduce(told := torch.tensor(int((FOLDER / "stop").exists()), device="cuda"))
    return told.item()


list(train())  # DistributedDataParallel arranges its buckets anew after its first step.
first, step = list(train()), 0
while not any_is_told_to_stop():
    for losses, wanted in zip(train(), first, strict=True):
        assert losses == wanted, f"step {step} has the losses {losses}, and not {wanted}"
        count(step := step + 1)
dist.destroy_process_group()
