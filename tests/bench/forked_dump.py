"""The dump of a process with and without forked workers, against CRIU writing the pages. Both to tmpfs."""

import json
import subprocess
import tempfile
import time
from pathlib import Path

from ranksnap import paths
from tests.bench.resident import medians
from tests.node.forked import Forked

MIB = 700
WORKERS = {"one process": 0, "five forked workers": 4}
"""The last worker forks another."""


def timed(call, *arguments):
    start = time.perf_counter()
    return call(*arguments), time.perf_counter() - start


def both(job):
    image, plain = timed(job.dump, "plain", False)
    image.remove()
    image, pooled = timed(job.dump, "pooled", True)
    _, later = timed(image.pool.empty)
    image.remove()
    return {
        "by CRIU": plain,
        "by ranksnap": pooled,
        "times shorter": plain / pooled,
        "after the pause": later,
    }


def measure(repeats):
    figures = {}
    for name, workers in WORKERS.items():
        with tempfile.TemporaryDirectory() as folder:
            subprocess.run(["mount", "-t", "tmpfs", "images", folder], check=True)
            try:
                with Forked(paths.tools(), Path(folder)) as job:
                    job.start(MIB, workers).dump("first", True).remove()
                    figures[name] = medians([both(job) for _ in range(repeats)])
            finally:
                subprocess.run(["umount", "--lazy", folder], check=True)
    return figures


if __name__ == "__main__":
    print(json.dumps(measure(3), indent=2))
