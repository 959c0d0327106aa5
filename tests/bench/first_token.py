"""The time to a compiled language model's first token: from a cold start, and in two replicas of it.

It is saved twice: as it is, and once PyTorch's idle compile workers have been ended.
"""

import sys
import tempfile
from pathlib import Path
from statistics import median

from ranksnap.toolchain import cuda_checkpoint
from tests.cluster import Cluster
from tests.gpu.language_model import Serving
from tests.stacks import installed


def slower_of_two(serving, tokens):
    serving.save()
    replicas = [serving.start_replica() for _ in range(2)]
    assert all(theirs == tokens for _, theirs, _ in replicas)
    return max(seconds for seconds, _, _ in replicas)


def once(cluster, folder, python, device):
    with Serving(cluster, folder, python, device) as serving:
        cold, tokens = serving.start_cold()
        seconds = {"cold": cold, "as it is": slower_of_two(serving, tokens)}
        serving.end_compile_workers()
        seconds["without compile workers"] = slower_of_two(serving, tokens)
    print(seconds, file=sys.stderr, flush=True)
    return seconds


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
    sooner = {name: round(seconds["cold"] / seconds[name], 1) for name in seconds if name != "cold"}
    return {"device": device, "seconds": seconds, "times sooner": sooner}
