"""A UCX job's bandwidth after each of five restores with the nodes swapped, beside that before it."""

import statistics
import tempfile

from tests.cluster import Cluster
from tests.rdma.jobs import SMALL_UCX_POOLS, SWAPPED, Job, install_programs, ucx_perftest

RESTORES = 5
WINDOW_SECONDS = 10
"""ranksnap's own reading is taken as the job starts up again. It is reported too."""
_COUNTER = "cat /proc/uptime /sys/class/net/eth0/statistics/tx_bytes"


def _sent_per_second(job):
    """By both guests, on their own clocks."""
    outputs = job.on_both(f"{_COUNTER}; sleep {WINDOW_SECONDS}; {_COUNTER}")
    readings = [map(float, output.split()) for output in outputs]
    return round(sum((last - first) / (end - start) for start, _, first, end, _, last in readings))


def _restores(lab):
    commands = {"tag_bw": ucx_perftest(7400, "tag_bw", 65536)}
    with Job(lab, install_programs(lab), commands, " ".join(SMALL_UCX_POOLS)) as job:
        job.wait_for_progress(1)
        before = _sent_per_second(job)
        for _ in range(RESTORES):
            job.stop()
            own = job.restore(*SWAPPED)["bandwidth"]
            after = _sent_per_second(job)
            job.wait_for_progress(1)
            yield {
                "before": before,
                "after": after,
                "ratio": round(after / before, 2),
                "own ratio": round(own["ratio"], 2),
                "own interval": [own["low"], own["high"]],
                "verdict": own["verdict"],
            }
            before = after


def measure(_repeats):
    with tempfile.TemporaryDirectory() as home:
        lab = Cluster(home)
        try:
            figures = list(_restores(lab.up("--rdma")))
        finally:
            lab.down()
    return {"restores": figures} | {
        f"median {name}": statistics.median(figure[name] for figure in figures)
        for name in ("ratio", "own ratio")
    }
