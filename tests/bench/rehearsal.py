"""What a rehearsal adds to a `--stop` and to the pause of any other checkpoint, against a lab with none."""

import os
import tempfile
from contextlib import ExitStack

from tests.bench.resident import Resident, medians, step_seconds
from tests.cluster import Cluster
from tests.exchange import LabJob

GIB = 2


def checkpoint(lab, stop):
    """Each has a new job, whose data the store has never seen."""
    rank, job = Resident(lab.share, GIB, "cpu"), LabJob(lab)
    lab.start(job.name, {"n1": rank.command})
    os.sync()
    rank.settle()
    saved = job.do("checkpoint", stop=stop)
    if stop:
        job.do("restore")
    rank.finish()
    job.api.remove_checkpoint(saved.id)
    return saved


def side(lab, rehearses):
    stopped, resumed = checkpoint(lab, stop=True), checkpoint(lab, stop=False)
    assert stopped.rehearsed == resumed.rehearsed == rehearses
    whole = (stopped.finished - stopped.requested).total_seconds()
    return {"stop": whole, "pause": resumed.pause_seconds, "steps": step_seconds(stopped)}


def measure(repeats):
    with ExitStack() as stack:
        labs, runs = {}, {True: [], False: []}
        for rehearses in runs:
            labs[rehearses] = Cluster(stack.enter_context(tempfile.TemporaryDirectory()), rehearse=rehearses)
            stack.callback(labs[rehearses].down)
            labs[rehearses].up("--nodes", 1)
        for repeat in range(repeats):
            for rehearses in sorted(runs, reverse=bool(repeat % 2)):  # the second finds the disk still busy
                runs[rehearses].append(side(labs[rehearses], rehearses))
    on, off = (medians(runs[rehearses]) for rehearses in (True, False))
    return {
        "with": on | {"each stop": [round(run["stop"], 1) for run in runs[True]]},
        "without": off | {"each stop": [round(run["stop"], 1) for run in runs[False]]},
        "ratios": {figure: round(on[figure] / off[figure], 2) for figure in ("stop", "pause")},
    }
