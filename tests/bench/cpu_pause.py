"""The pause of a job on two nodes, as it sees it, against a bare `criu dump` of both ranks at once."""

import os
import shutil
import tempfile
from concurrent.futures import ThreadPoolExecutor

from tests.bench.resident import Resident, medians, step_seconds
from tests.cluster import Cluster
from tests.exchange import LabJob

SIZES = {"small": 0.004, "2 GiB a node": 2}


def settled(ranks):
    os.sync()
    for rank in ranks:
        rank.settle()
    for rank in ranks:
        rank.settle()


def bare(lab, gib):
    ranks = [Resident(lab.share, gib, "cpu") for _ in lab.nodes]
    children = [rank.start_bare() for rank in ranks]
    settled(ranks)
    with ThreadPoolExecutor() as pool:
        list(
            pool.map(
                lambda rank, child: rank.criu("dump", "-t", child.pid, "--leave-running"), ranks, children
            )
        )
    pause = max(rank.pause() for rank in ranks)
    for rank, child in zip(ranks, children, strict=True):
        rank.finish()
        child.wait()
        shutil.rmtree(rank.folder)
    return pause


def ranksnap(lab, gib):
    ranks, job = [Resident(lab.share, gib, "cpu") for _ in lab.nodes], LabJob(lab)
    lab.start(job.name, {node: rank.command for node, rank in zip(lab.nodes, ranks, strict=True)})
    settled(ranks)
    saved = job.do("checkpoint")
    pause = max(rank.pause() for rank in ranks)
    for rank in ranks:
        rank.finish()
    job.api.remove_checkpoint(saved.id)
    return {
        "pause": pause,
        "pause_seconds": saved.pause_seconds,
        "steps": {"checkpoint": step_seconds(saved)},
    }


def both(lab, gib, repeat):
    """Each goes first in turn, since the second finds the disk still busy."""
    if repeat % 2:
        return ranksnap(lab, gib) | {"bare criu dump": bare(lab, gib)}
    return {"bare criu dump": bare(lab, gib)} | ranksnap(lab, gib)


def measure(repeats):
    with tempfile.TemporaryDirectory() as home:
        lab, figures = Cluster(home), {}
        try:
            lab.up("--nodes", 2)
            for name, gib in SIZES.items():
                runs = [both(lab, gib, repeat) for repeat in range(repeats)]
                each = {kind: [round(run[kind], 2) for run in runs] for kind in ("bare criu dump", "pause")}
                figures[name] = medians(runs) | {"each": each}
        finally:
            lab.down()
    return figures
