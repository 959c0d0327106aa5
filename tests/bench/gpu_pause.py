"""The pause and the restore of GPU jobs, against NVIDIA's cuda-checkpoint and CRIU driven by a script.

Needs a GPU, PyTorch, transformers and JAX. Both sides are timed by the job itself, and keep their images in
memory. A restore lasts from its request to the job's first step. A cold one fetches and checks every byte.
One job serves all of a row's repeats, but no checkpoint finds an earlier one's image or chunks.
"""

import json
import os
import shutil
import signal
import sys
import tempfile
import time
import traceback
from contextlib import ExitStack
from pathlib import Path
from statistics import median

from ranksnap import paths
from ranksnap.node.gpu.driver import Driver
from ranksnap.node.linux import syscalls
from ranksnap.node.state.image import Image
from tests.bench.resident import Resident, medians, step_seconds
from tests.cluster import Cluster
from tests.exchange import LabJob

ROWS = ("sizes", "stock", "large", "trainer", "jax")
RESTORES = ("warm restore", "cold restore")
LARGE = 3
"""The row `large` has this many times the first size."""


def _say(*words):
    print(*words, file=sys.stderr, flush=True)


def _summary(runs):
    each = {kind: [round(seconds, 2) for seconds in times] for kind, times in runs.items()}
    return {kind: round(median(times), 2) for kind, times in runs.items()} | {"each": each}


def stock(rank, repeats, on_gpu):
    pid, runs = rank.start_bare().pid, {"pause": [], "restore": []}

    def gpu(*actions):
        for action in actions if on_gpu else ():
            Driver(paths.tools(), 600).act(action, pid)

    for _ in range(repeats):
        shutil.rmtree(rank.folder / "images", ignore_errors=True)
        rank.settle()
        gpu("lock", "checkpoint")
        rank.criu("dump", "-t", pid, "--leave-running")
        gpu("restore", "unlock")
        runs["pause"].append(rank.pause())
        _say("  stock", runs)
    for _ in range(repeats):
        os.kill(pid, signal.SIGKILL)
        os.waitpid(pid, 0)
        rank.forget()
        started = time.time()
        rank.criu("restore", "--restore-detached", "--restore-sibling")
        gpu("restore", "unlock")
        runs["restore"].append(rank.longest_gap()[1] - started)
        _say("  stock", runs)
    rank.finish()
    os.waitpid(pid, 0)
    shutil.rmtree(rank.folder)
    return _summary(runs)


class Row:
    """One job under ranksnap."""

    def __init__(self, cluster, rank):
        self.cluster, self.rank, self.job = cluster, rank, LabJob(cluster)
        self.saved, self.runs, self.steps, self.warnings = None, {}, {}, set()

    def _note(self, kind, operation, **figures):
        for name, seconds in figures.items():
            self.runs.setdefault(name, []).append(seconds)
        self.steps.setdefault(kind, []).append(steps := step_seconds(operation))
        self.warnings |= set(operation.warnings)
        _say(f"  {kind}", json.dumps(medians([figures | steps])), *operation.warnings)
        _say("   ", json.dumps({step.step: step.note for step in operation.steps if step.note}))

    def _drop_warm_image(self):
        for kept in self.cluster.home.glob("node/images/warm-*"):
            Image(kept).remove()

    def _drop_checkpoint(self):
        self._drop_warm_image()
        if self.saved:
            self.job.api.remove_checkpoint(self.saved.id)
            self.saved = None

    def _checkpoint(self):
        self._drop_checkpoint()
        self.rank.settle()
        self.saved = self.job.do("checkpoint")
        self._note("checkpoint", self.saved, pause=self.rank.pause(), pause_seconds=self.saved.pause_seconds)

    def _restore(self, kind):
        self.job.do("kill")
        if kind == "cold restore":
            self._drop_warm_image()
        else:
            assert list(self.cluster.home.glob("node/images/warm-*")), "the node has not kept the image"
        self.rank.forget()
        started = time.time()
        restored = self.job.do("restore")
        self._note(kind, restored, **{kind: self.rank.longest_gap()[1] - started})

    def measure(self, checkpoints, restores):
        self.cluster.ranksnap("run", "--job", self.job.name, "--detach", "--", *self.rank.command)
        try:
            self.rank.settle(ended=lambda: not self.job.api.job(self.job.name).live)
            for _ in range(checkpoints):
                self._checkpoint()
            stored = round(self.saved.stored_bytes / 2**30, 2)
            for kind in restores:
                self._restore(kind)
            self.rank.finish()
            self.job.exit_codes()  # the next row needs the GPU to itself
        except AssertionError:
            _say(self.job.output()[-3000:])
            raise
        finally:
            self._drop_checkpoint()
            self.job.clean_up()
        steps = {kind: medians(runs) for kind, runs in self.steps.items()}
        return _summary(self.runs) | {"stored GiB": stored, "warnings": sorted(self.warnings), "steps": steps}


def _compare(figures, sizes):
    for gib in sizes:
        ours, theirs = figures.get(f"{gib:g} GiB", {}), figures.get(f"stock, {gib:g} GiB", {})
        if "pause" in ours and "pause" in theirs:
            kinds = ("pause", *RESTORES)
            ours["times shorter"] = {kind: round(theirs[kind.split()[-1]] / ours[kind], 1) for kind in kinds}
    small, large = (figures.get(f"{gib:g} GiB", {}) for gib in (sizes[0], LARGE * sizes[0]))
    if "pause" in small and "pause" in large:
        large[f"pause over that at {sizes[0]:g} GiB"] = round(large["pause"] / small["pause"], 2)


def _up(stack):
    folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="ranksnap-bench-")))
    syscalls.mount("tmpfs", str(folder), 0, "size=90%,mode=755")
    stack.callback(syscalls.detach, str(folder))
    cluster = Cluster(folder / "home", keep_warm_seconds=3600)
    stack.callback(cluster.ranksnap, "down")
    cluster.state = cluster.ranksnap("up", "--json").json
    cluster.share.mkdir(exist_ok=True)
    return folder, cluster


def measure(repeats, sizes=(16,), rows=ROWS, device="cuda"):
    """A row that fails has an `error`, and does not keep the others from being measured."""
    figures = {}
    with ExitStack() as stack:
        folder, cluster = _up(stack)

        def ours(*arguments, script="resident.py", restores=()):
            return Row(cluster, Resident(folder, *arguments, script=script)).measure(repeats, restores)

        def theirs(gib):
            return stock(Resident(folder, gib, device), repeats, device == "cuda")

        every_restore = [kind for kind in RESTORES for _ in range(repeats)]
        cold = ["cold restore"]
        cases = {
            "sizes": {f"{g:g} GiB": lambda g=g: ours(g, device, restores=every_restore) for g in sizes},
            "trainer": {"Trainer": lambda: ours(script="torch_trainer.py", restores=cold)},
            "jax": {"JAX": lambda: ours(1, "jax", restores=cold)},
            "large": {f"{LARGE * sizes[0]:g} GiB": lambda: ours(LARGE * sizes[0], device, restores=cold)},
            "stock": {f"stock, {g:g} GiB": lambda g=g: theirs(g) for g in sizes},
        }
        for name, case in (pair for row in rows for pair in cases[row].items()):
            _say(name)
            try:
                figures[name] = case()
            except Exception as error:
                _say(traceback.format_exc(), *cluster.log_tails().values())
                figures[name] = {"error": str(error)}
            _compare(figures, sizes)
            _say(name, json.dumps(figures[name]))
    return figures
