"""Two processes take turns to write one tensor, and each must see what the other wrote.

python3 torch_shared.py FOLDER native|expandable

PyTorch shares the tensor by legacy CUDA IPC, or with expandable segments by cuMem handles.
The processes wait for each other on a socket, never in a kernel.
"""

import os
import sys

os.environ["PYTORCH_CUDA_ALLOC_CONF"] = f"expandable_segments:{sys.argv[2] == 'expandable'}"

import torch
import torch.multiprocessing
from gpu_repeats import repeat


def answer(link):
    torch.zeros(1, device="cuda")  # PyTorch learns which kind of handle to expect from its first allocation
    shared = link.recv()
    while link.recv():
        seen = shared.sum().item()
        link.send((seen, shared.mul_(5).add_(1).sum().item()))


def main():
    context = torch.multiprocessing.get_context("spawn")
    link, theirs = context.Pipe()
    other = context.Process(target=answer, args=(theirs,), daemon=True)
    other.start()
    theirs.close()
    first = torch.arange(1 << 20, device="cuda")
    shared = first.clone()
    link.send(shared)

    def take_turns():
        shared.copy_(first)
        for step in range(50):
            written = shared.mul_(3).add_(step).sum().item()
            link.send(True)
            seen, answered = link.recv()
            assert seen == written, "the other process did not see this one's write"
            assert shared.sum().item() == answered != written, "this process did not see the other's write"
            yield answered

    repeat(take_turns)
    link.send(False)
    other.join()
    assert other.exitcode == 0


if __name__ == "__main__":
    main()
