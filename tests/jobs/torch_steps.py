"""For each line of input, trains a small transformer a little, and prints the seconds for one step."""

import sys
import time

import torch
from torch import nn

STEPS = 5

layer = nn.TransformerEncoderLayer(1024, 16, 4096, batch_first=True, device="cuda")
model = nn.TransformerEncoder(layer, 4)
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5)
inputs = torch.randn(8, 512, 1024, device="cuda")
for _ in sys.stdin:
    start = time.perf_counter()
    for _ in range(STEPS):
        optimizer.zero_grad()
        with torch.autocast("cuda", torch.bfloat16):
            loss = nn.functional.mse_loss(model(inputs), inputs)
        loss.backward()
        optimizer.step()
    torch.cuda.synchronize()
    print((time.perf_counter() - start) / STEPS, flush=True)
