"""A UCX job's bandwidth after each of five restores with the nodes swapped, beside that before it.

    python -m tests.bench.rdma_bandwidth

It uses the RDMA lab that is up in $RANKSNAP_HOME (`ranksnap lab up --rdma`).
"""

import json
import statistics

from ranksnap import paths
from tests.cluster import Cluster
from tests.rdma.jobs import SWAPPED, Job, build_programs, ucx_perftest


def measure(restores=5):
    lab = Cluster(paths.home())
    job = Job(lab, build_programs(lab.share / "programs"), {"tag_bw": ucx_perftest(7400, "tag_bw", 65536)})
    job.start()
    try:
        figures = []
        for _ in range(restores):
            job.wait_for_progress(1)
            job.stop()
            bandwidth = job.restore(*SWAPPED)["bandwidth"]
            figures.append({name: bandwidth[name] for name in ("before", "after", "ratio", "verdict")})
    finally:
        job.kill()
    return {"restores": figures, "median_ratio": statistics.median(figure["ratio"] for figure in figures)}


if __name__ == "__main__":
    print(json.dumps(measure(), indent=2))
