"""A rank of `jobs/resident.py`, or of another script that times its own pauses."""

import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from ranksnap import paths
from tests.cluster import wait_until
from tests.gpu.ranks import JOBS, Progress


class Resident(Progress):
    def __init__(self, folder, *arguments, script="resident.py"):
        super().__init__(Path(tempfile.mkdtemp(dir=folder)))
        self.command = [sys.executable, *map(str, [JOBS / script, self.folder, *arguments])]

    def start_bare(self):
        streams = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.DEVNULL)
        return subprocess.Popen(self.command, start_new_session=True, **streams)

    def criu(self, *arguments):
        (images := self.folder / "images").mkdir(exist_ok=True)
        criu = [paths.tools() / "bin/criu", "--no-default-config", "--manage-cgroups=ignore", "-D", images]
        subprocess.run([*criu, *map(str, arguments)], check=True)

    def settle(self, ended=lambda: False):
        """Waits for it to run, and forgets the gaps so far."""
        self.advance(0, ended)
        assert not ended(), "the job has ended"
        (self.folder / "gaps").unlink(missing_ok=True)

    def forget(self):
        """For one that is gone, and will be restored to an earlier step."""
        for name in ("gaps", "step.0"):
            (self.folder / name).unlink(missing_ok=True)

    def longest_gap(self):
        wait_until((self.folder / "gaps").exists)
        self.advance(0, lambda: False)
        gaps = [tuple(map(float, line.split())) for line in (self.folder / "gaps").read_text().splitlines()]
        (self.folder / "gaps").unlink()
        return max(gaps, key=lambda gap: gap[1] - gap[0])

    def pause(self):
        start, end = self.longest_gap()
        return end - start

    def finish(self):
        (self.folder / "stop").touch()
        wait_until((self.folder / "intact").exists, "the job to find its memory intact")


def step_seconds(operation):
    """Of each step, on its slowest node."""
    return {s.step: max(o.seconds for o in operation.steps if o.step == s.step) for s in operation.steps}


def medians(runs):
    """Of each figure, also within a group of them."""
    return {
        name: medians([run[name] for run in runs])
        if isinstance(first, dict)
        else round(statistics.median(run[name] for run in runs), 2)
        for name, first in runs[0].items()
    }
