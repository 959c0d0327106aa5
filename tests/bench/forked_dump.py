"""The dump and the restore of a process with and without forked workers, against CRIU alone. On tmpfs."""

import json
import math
import subprocess
import tempfile
import time
from pathlib import Path
from unittest import mock

from ranksnap import paths
from ranksnap.node.criu import refill
from tests.bench.resident import medians
from tests.node.forked import Forked

MIB = 700
WORKERS = {"one process": 0, "five forked workers": 4}
"""The last worker forks another."""


def timed(call, *arguments):
    start = time.perf_counter()
    return call(*arguments), time.perf_counter() - start


def compared(plain, ours):
    return {"by CRIU": plain, "by ranksnap": ours, "times shorter": plain / ours}


def dumps(job):
    image, plain = timed(job.dump, "plain", False)
    image.remove()
    image, pooled = timed(job.dump, "pooled", True)
    _, later = timed(image.pool.empty)
    image.remove()
    return compared(plain, pooled) | {"after the pause": later}


def restores(job, image):
    job.make_way(image)
    with mock.patch.object(refill, "_LEAST_BYTES", math.inf):
        _, plain = timed(job.restore, image)
    job.make_way(image)
    return compared(plain, timed(job.restore, image)[1])


def measure(repeats):
    figures = {}
    for name, workers in WORKERS.items():
        with tempfile.TemporaryDirectory() as folder:
            subprocess.run(["mount", "-t", "tmpfs", "images", folder], check=True)
            try:
                with Forked(paths.tools(), Path(folder)) as job:
                    job.start(MIB, workers).dump("first", True).remove()
                    dump, image = medians([dumps(job) for _ in range(repeats)]), job.save()
                    figures[name] = {
                        "dump": dump,
                        "restore": medians([restores(job, image) for _ in range(repeats)]),
                    }
                    job.finish()
            finally:
                subprocess.run(["umount", "--lazy", folder], check=True)
    return figures


if __name__ == "__main__":
    print(json.dumps(measure(3), indent=2))
