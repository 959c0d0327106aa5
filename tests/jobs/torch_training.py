"""Deterministic data-parallel training, under torchrun. Nothing in it knows of ranksnap.

    torchrun --nproc-per-node 2 torch_training.py FOLDER gloo [--workers N]

Each rank keeps FOLDER/step.RANK at its step count and ends by writing every loss, exactly, to
FOLDER/losses.RANK. It dawdles until FOLDER/stop exists, so that there is time to checkpoint it.
"""

import argparse
import os
import time
from pathlib import Path

os.environ["CUBLAS_WORKSPACE_CONFIG"] = ":4096:8"

import torch
import torch.distributed as dist
from torch import nn

STEPS, BATCH, WIDTH = 1000, 32, 64


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("folder", type=Path)
    parser.add_argument("backend")
    parser.add_argument("--workers", type=int, default=0)
    options = parser.parse_args()
    device = "cuda" if torch.cuda.is_available() else "cpu"
    torch.use_deterministic_algorithms(True)
    dist.init_process_group(options.backend)
    rank = dist.get_rank()
    torch.manual_seed(rank)

    samples = torch.randn(STEPS * BATCH, WIDTH)
    data = torch.utils.data.TensorDataset(samples, samples.sin().sum(1, keepdim=True))
    loader = torch.utils.data.DataLoader(
        data, BATCH, shuffle=True, num_workers=options.workers, pin_memory=device == "cuda"
    )
    layers = nn.Sequential(nn.Linear(WIDTH, 256), nn.ReLU(), nn.Dropout(0.1), nn.Linear(256, 1))
    model = nn.parallel.DistributedDataParallel(layers.to(device))
    optimizer = torch.optim.Adam(model.parameters())

    losses = []
    for inputs, wanted in loader:
        optimizer.zero_grad()
        loss = nn.functional.mse_loss(model(inputs.to(device, non_blocking=True)), wanted.to(device))
        loss.backward()
        optimizer.step()
        losses.append(loss.item().hex())
        (draft := options.folder / f"draft.{rank}").write_text(str(len(losses)))
        draft.rename(options.folder / f"step.{rank}")
        if not (options.folder / "stop").exists():
            time.sleep(0.2)
    (options.folder / f"losses.{rank}").write_text("\n".join(losses))
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
