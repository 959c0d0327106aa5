"""PyTorch training with torch.compile, expandable segments and a data loader's workers.

python3 torch_compiled.py FOLDER
"""

import os

os.environ["CUBLAS_WORKSPACE_CONFIG"] = ":4096:8"
os.environ["PYTORCH_ALLOC_CONF"] = "expandable_segments:True"
os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "2"

import torch
from gpu_repeats import repeat
from torch import nn

torch.use_deterministic_algorithms(True)
torch.manual_seed(0)
samples = torch.randn(256 * 64, 64)
data = torch.utils.data.TensorDataset(samples, samples.sin().sum(1, keepdim=True))
loader = torch.utils.data.DataLoader(data, 64, num_workers=2, pin_memory=True, persistent_workers=True)
model = nn.Sequential(nn.Linear(64, 256), nn.GELU(), nn.LayerNorm(256), nn.Linear(256, 1)).cuda()
initial = {name: value.clone() for name, value in model.state_dict().items()}


@torch.compile
def loss_of(inputs, wanted):
    return nn.functional.mse_loss(model(inputs), wanted)


def train():
    model.load_state_dict(initial)
    optimizer = torch.optim.Adam(model.parameters())
    for inputs, wanted in loader:
        optimizer.zero_grad()
        loss = loss_of(inputs.cuda(non_blocking=True), wanted.cuda())
        loss.backward()
        optimizer.step()
        yield loss.item()


repeat(train)
