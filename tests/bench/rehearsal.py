"""What a rehearsal adds to a `--stop` and to the pause of any other checkpoint, against a lab with none."""

import os
import tempfile
from contextlib import ExitStack

from tests.bench.resident import Resident, medians, step_seconds
from tests.cluster import Cluster
from tests.exchange import LabJob

GIB = 2


class Side:
    def __init__(self, stack, rehearses):
        lab = Cluster(stack.enter_context(tempfile.TemporaryDirectory()), rehearse=rehearses)
        stack.callback(lab.down)
        lab.up("--nodes", 1)
        self.rehearses, self.runs = rehearses, []
        self.rank, self.job = Resident(lab.share, GIB, "cpu"), LabJob(lab)
        lab.start(self.job.name, {"n1": self.rank.command})

    def checkpoint(self, stop):
        os.sync()
        self.rank.settle()
        saved = self.job.do("checkpoint", stop=stop)
        assert saved.rehearsed == self.rehearses and saved.stored_bytes >= GIB << 30
        if stop:
            self.job.do("restore")
        self.job.api.remove_checkpoint(saved.id)  # so that the next has all to upload
        return saved

    def run(self):
        stopped, resumed = self.checkpoint(stop=True), self.checkpoint(stop=False)
        whole = (stopped.finished - stopped.requested).total_seconds()
        self.runs.append({"stop": whole, "pause": resumed.pause_seconds, "steps": step_seconds(stopped)})

    def figures(self):
        self.rank.finish()
        return medians(self.runs) | {"each stop": [round(run["stop"], 1) for run in self.runs]}


def measure(repeats):
    with ExitStack() as stack:
        sides = [Side(stack, True), Side(stack, False)]
        for repeat in range(repeats):
            for side in sides[:: -1 if repeat % 2 else 1]:  # the second finds the disk still busy
                side.run()
        on, off = (side.figures() for side in sides)
    ratios = {figure: round(on[figure] / off[figure], 2) for figure in ("stop", "pause")}
    return {"with": on, "without": off, "ratios": ratios}
