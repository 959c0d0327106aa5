"""The time to a compiled language model's first token: from a cold start, and in two replicas of it.

Each row has its own node and its own cold starts.
"""

import sys
import tempfile
from pathlib import Path
from statistics import median

from ranksnap.toolchain import cuda_checkpoint
from tests.cluster import Cluster
from tests.gpu.language_model import Serving
from tests.stacks import installed

ROWS = {
    "as it is": (False, 0),
    "without compile workers": (True, 0),
    "without them, and kept warm": (True, 3600),
}
"""Whether PyTorch's idle compile workers are ended before the checkpoint, and `keep_warm_seconds`."""


def once(serving, lean):
    with serving:
        cold, tokens = serving.start_cold()
        if lean:
            serving.end_compile_workers()
        serving.save()
        replicas = [serving.start_replica() for _ in range(2)]
    assert all(theirs == tokens for _, theirs, _ in replicas)
    print(
        f"  cold {cold:.2f} s, replicas {[round(seconds, 2) for seconds, _, _ in replicas]}", file=sys.stderr
    )
    return cold, max(seconds for seconds, _, _ in replicas)


def row(repeats, lean, keep_warm_seconds):
    on_gpu = cuda_checkpoint.has_driver()
    python, device = (sys.executable, "cuda") if on_gpu else (installed.pytorch() / "python", "cpu")
    with tempfile.TemporaryDirectory() as folder:
        cluster = Cluster(Path(folder, "home"), keep_warm_seconds=keep_warm_seconds)
        try:
            cluster.ranksnap("up")
            runs = [once(Serving(cluster, Path(folder), python, device), lean) for _ in range(repeats)]
        finally:
            cluster.ranksnap("down")
    cold, warm = (round(median(seconds), 2) for seconds in zip(*runs, strict=True))
    return {"device": device, "cold": cold, "the slower replica": warm, "times sooner": round(cold / warm, 1)}


def measure(repeats):
    return {name: row(repeats, *how) for name, how in ROWS.items()}
