"""PyTorch training that keeps all its data on the GPU, and gives its cache back after each run.

python3 torch_layers.py FOLDER native|expandable|pools|graphs

`pools` is the cudaMallocAsync backend, and `graphs` is torch.compile with CUDA graphs.
"""

import os
import sys

MODE = sys.argv[2]
ALLOCATORS = {"expandable": "expandable_segments:True", "pools": "backend:cudaMallocAsync"}
os.environ["PYTORCH_CUDA_ALLOC_CONF"] = ALLOCATORS.get(MODE, "expandable_segments:False")
os.environ["CUBLAS_WORKSPACE_CONFIG"] = ":4096:8"
os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "1"

import torch  # noqa: E402
from gpu_repeats import repeat  # noqa: E402
from torch import nn  # noqa: E402

torch.use_deterministic_algorithms(True)
torch.manual_seed(0)
samples = torch.randn(64, 256, 64).cuda()
wanted = samples.sin().sum(2, keepdim=True)
# Random data around a stretch of zeros that begins and ends within a page.
ballast = torch.randint(1 << 40, (12 << 20,)).cuda()
ballast[3_000_001:9_000_001] = 0
model = nn.Sequential(nn.Linear(64, 1024), nn.GELU(), nn.LayerNorm(1024), nn.Linear(1024, 1)).cuda()
initial = {name: value.clone() for name, value in model.state_dict().items()}


def loss_of(inputs, outputs):
    return nn.functional.mse_loss(model(inputs), outputs)


if MODE == "graphs":
    loss_of = torch.compile(loss_of, mode="reduce-overhead")


def train():
    model.load_state_dict(initial)
    optimizer = torch.optim.Adam(model.parameters())
    for step in range(len(samples)):
        if MODE == "graphs":
            torch.compiler.cudagraph_mark_step_begin()
        loss = loss_of(samples[step], wanted[step])
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        result = loss.item(), (ballast ^ step).sum().item()
        del loss
        yield result
    torch.cuda.empty_cache()


for _ in train():  # compiles, and records the graphs
    pass
if MODE == "pools":
    assert torch.cuda.get_allocator_backend() == "cudaMallocAsync"
else:
    segments = torch.cuda.memory_snapshot()
    assert any(segment["is_expandable"] for segment in segments) == (MODE == "expandable")
if MODE == "graphs":
    from torch._inductor.cudagraph_trees import get_manager

    assert list(get_manager(0, create_if_none_exists=False).get_roots()), "no graph was recorded"
repeat(train)
