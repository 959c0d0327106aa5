"""A UCX job's bandwidth after each of five restores with the nodes swapped, beside that before it."""

import statistics
import tempfile

from tests.cluster import Cluster
from tests.rdma.jobs import SMALL_UCX_POOLS, SWAPPED, Job, build_programs, ucx_perftest

RESTORES = 5


def _restores(lab):
    commands = {"tag_bw": ucx_perftest(7400, "tag_bw", 65536)}
    job = Job(lab, build_programs(lab.share / "programs"), commands, " ".join(SMALL_UCX_POOLS))
    job.start()
    for _ in range(RESTORES):
        job.wait_for_progress(1)
        job.stop()
        bandwidth = job.restore(*SWAPPED)["bandwidth"]
        yield {name: bandwidth[name] for name in ("before", "after", "ratio", "verdict", "basis")}


def measure(_repeats):
    with tempfile.TemporaryDirectory() as home:
        lab = Cluster(home)
        try:
            figures = list(_restores(lab.up("--rdma")))
        finally:
            lab.down()
    return {"restores": figures, "median ratio": statistics.median(figure["ratio"] for figure in figures)}
