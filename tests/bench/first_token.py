"""The time to a compiled language model's first token: from a cold start, and in two replicas of it."""

import sys
import tempfile
from pathlib import Path
from statistics import median

from ranksnap.toolchain import cuda_checkpoint
from tests.cluster import Cluster
from tests.gpu.language_model import Serving
from tests.stacks import installed


def once(cluster, folder, python, device):
    with Serving(cluster, folder, python, device) as serving:
        cold, tokens = serving.start_cold()
        serving.save()
        replicas = [serving.start_replica() for _ in range(2)]
    assert all(theirs == tokens for _, theirs, _ in replicas)
    return {"cold": cold, "first replica": replicas[0][0], "second replica": replicas[1][0]}


def measure(repeats):
    on_gpu = cuda_checkpoint.has_driver()
    python, device = (sys.executable, "cuda") if on_gpu else (installed.pytorch() / "python", "cpu")
    with tempfile.TemporaryDirectory() as folder:
        cluster = Cluster(Path(folder, "home"))
        try:
            cluster.ranksnap("up")
            runs = [once(cluster, Path(folder), python, device) for _ in range(repeats)]
        finally:
            cluster.ranksnap("down")
    seconds = {name: round(median(run[name] for run in runs), 2) for name in runs[0]}
    slower = max(seconds["first replica"], seconds["second replica"])
    return {"device": device, "seconds": seconds, "times sooner": round(seconds["cold"] / slower, 1)}
