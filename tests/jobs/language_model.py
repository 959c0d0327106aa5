"""language_model.py PORT DEVICE: a compiled language model with random weights, behind HTTP.

`GET /?prompt=1,2,3&count=8` answers with a line of JSON for each token, as it comes. `GET /state` tells how
many requests this process has served, and how many graphs it has compiled. `GET /lean` ends PyTorch's idle
compile workers. On `cuda` it replays CUDA graphs. The weights are not seeded, so only a copy of this very
process gives its tokens.
"""

import json
import sys
from http.server import BaseHTTPRequestHandler, HTTPServer
from urllib.parse import parse_qs, urlsplit

import torch
from torch import nn
from torch._dynamo.utils import counters

PORT, DEVICE = int(sys.argv[1]), sys.argv[2]
ON_GPU = DEVICE == "cuda"
WORDS, WIDTH, HEADS, LAYERS, WINDOW = (32_000, 2048, 16, 24, 256) if ON_GPU else (512, 64, 4, 2, 16)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.before, self.between = nn.LayerNorm(WIDTH), nn.LayerNorm(WIDTH)
        self.split, self.merge = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)
        self.feed = nn.Sequential(nn.Linear(WIDTH, 4 * WIDTH), nn.GELU(), nn.Linear(4 * WIDTH, WIDTH))

    def forward(self, x):
        parts = self.split(self.before(x)).view(1, WINDOW, 3, HEADS, -1).permute(2, 0, 3, 1, 4).unbind()
        attended = nn.functional.scaled_dot_product_attention(*parts, is_causal=True)
        x = x + self.merge(attended.transpose(1, 2).flatten(2))
        return x + self.feed(self.between(x))


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.places = nn.Embedding(WORDS, WIDTH), nn.Parameter(torch.randn(WINDOW, WIDTH))
        self.blocks = nn.Sequential(*(Block() for _ in range(LAYERS)), nn.LayerNorm(WIDTH))
        self.head = nn.Linear(WIDTH, WORDS)

    def forward(self, window):
        scores = self.head(self.blocks(self.words(window) + self.places)[:, -1])
        return scores.scatter(1, window, -torch.inf).argmax()  # or random weights may repeat one token


with torch.device(DEVICE):
    model = Model().to(torch.bfloat16 if ON_GPU else torch.float32).eval()
# Inductor's code for the processor needs a C++ compiler, and minutes.
step = torch.compile(
    model, fullgraph=True, **({"mode": "reduce-overhead"} if ON_GPU else {"backend": "aot_eager"})
)
served = 0


def generate(prompt, count):
    tokens = [0] * WINDOW + prompt
    for _ in range(count):
        with torch.no_grad():
            tokens.append(step(torch.tensor([tokens[-WINDOW:]], device=DEVICE)).item())
        yield tokens[-1]


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        global served
        url = urlsplit(self.path)
        if url.path == "/state":
            skipped = counters["inductor"]["cudagraph_skips"]
            lines = [{"served": served, "graphs": counters["stats"]["unique_graphs"], "skipped": skipped}]
        elif url.path == "/lean":
            from torch._inductor.async_compile import shutdown_compile_workers

            lines = [shutdown_compile_workers()]
        else:
            served, asked = served + 1, parse_qs(url.query)
            lines = generate([int(word) for word in asked["prompt"][0].split(",")], int(asked["count"][0]))
        self.send_response(200)
        self.end_headers()
        for line in lines:
            self.wfile.write(f"{json.dumps(line)}\n".encode())


list(generate([1], 4))  # it compiles, and then records its CUDA graph
HTTPServer(("127.0.0.1", PORT), Handler).serve_forever()
