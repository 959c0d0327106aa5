"""Ranks started directly, with the preloaded libraries but without a keeper."""

import os
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from ranksnap.model import cut
from ranksnap.model.errors import RankLost
from ranksnap.model.process import Process
from ranksnap.node.gpu import Gate
from tests.cluster import wait_until

JOBS = Path(__file__).parents[1] / "jobs"

each_driver = pytest.mark.parametrize(
    "node",
    ["fake cuda-checkpoint", pytest.param("real cuda-checkpoint", marks=pytest.mark.gpu)],
    indirect=True,
)


def agree(holder, nodes, seconds=30):
    """Rounds of `Cut.hold` over each node's processes, as the workflow makes them. Returns the reports."""
    deadline, peers = time.monotonic() + seconds, ()
    with ThreadPoolExecutor(len(nodes)) as pool:
        while True:
            reports = list(pool.map(lambda node, peers=peers: holder.hold(node, peers, seconds), nodes))
            if cut.agreed(reports) or time.monotonic() > deadline:
                return reports
            peers = [cut.lagging(reports)]


def round_trip(gpus, processes):
    """Through all four states."""
    if not gpus.lock(processes, 20) == gpus.checkpoint(processes) == tuple(p.job_pid for p in processes):
        raise RankLost("a rank has no CUDA context")
    gpus.restore(processes, {})
    gpus.unlock(processes)


def save(gpus, processes, folder, renewing=()):
    """The first half of a checkpoint of ranks that own their memory. Returns the copy that is under way."""
    assert gpus.survey(processes).problems == ()
    (saving := gpus.saving(folder)).prepare(processes, renewing)
    gpus.lock(processes, 20)
    gpus.checkpoint(processes, None, saving, renewing)
    return saving


def copy_and_go_on(gpus, processes, folder, renewing=()):
    saving = save(gpus, processes, folder, renewing)
    gpus.restore(processes, {}, None, saving)
    gpus.unlock(processes)
    saving.close()
    saving.demand_whole()
    return saving


def through_the_image(gpus, processes, folder, renewing=(), device_map=None, between=lambda: None):
    """As a --stop and a restore, without CRIU: the memory is freed, and comes back from `folder`."""
    saving = save(gpus, processes, folder, renewing)
    saving.close()
    saving.demand_whole()
    gpus.forget()
    between()
    loading = gpus.loading(folder, device_map or {})
    gpus.restored(processes)
    gpus.restore(processes, device_map or {}, None, loading)
    gpus.unlock(processes)
    loading.close()


class Progress:
    """The step counts that a job's ranks keep in their folder."""

    def __init__(self, folder: Path):
        self.folder = folder

    def step(self, rank: int) -> int:
        file = self.folder / f"step.{rank}"
        return int(file.read_text()) if file.exists() else 0

    def do(self, statements: str, rank: int = 0) -> None:
        """Has a rank of gpu_puppet.py run them."""
        (draft := self.folder / "orders").write_text(statements)
        orders = draft.rename(self.folder / f"do.{rank}")
        wait_until(lambda: not orders.exists(), f"rank {rank} to run {statements}", 30)

    def advance(self, rank: int, ended) -> None:
        goal = self.step(rank) + 2
        wait_until(lambda: ended() or self.step(rank) >= goal, f"step {goal} of rank {rank}", 120)


class Ranks(Progress):
    def __init__(self, folder: Path, tools: Path, environment: dict[str, str]):
        super().__init__(folder)
        # Not under `folder`, whose path may be too long for a socket.
        self._control = tempfile.TemporaryDirectory()
        self.control = Path(self._control.name)
        self.gate = Gate(self.control)
        libraries = sorted(tools.glob("preload/*.so"))
        self._environment = {
            **os.environ,
            "LD_PRELOAD": ":".join(map(str, libraries)),
            "RANKSNAP_CONTROL": str(self.control),
            **environment,
        }
        self.children: list[subprocess.Popen] = []

    def start(self, job: str | Path, count: int, *arguments, environment=lambda rank: {}) -> list[Process]:
        """`job` is a script in `JOBS`, or the path of a program."""
        for rank in range(count):
            program = [job] if isinstance(job, Path) else [sys.executable, JOBS / job]
            command = [*program, self.folder, *map(str, arguments)]
            variables = {**self._environment, "RANK": str(rank), **environment(rank)}
            self.children.append(subprocess.Popen(command, env=variables))
        self.make_progress()
        return [
            Process(node="n1", pid=child.pid, job_pid=child.pid, name="python", rank=rank)
            for rank, child in enumerate(self.children)
        ]

    def make_progress(self, *ranks: int) -> None:
        for rank in ranks or range(len(self.children)):
            self.advance(rank, lambda child=self.children[rank]: child.poll() is not None)
            assert self.children[rank].poll() is None, f"rank {rank} has exited"

    def finish(self) -> None:
        """Each rank makes progress, and then ends with its own checks passed."""
        self.make_progress()
        (self.folder / "stop").touch()
        assert [child.wait(60) for child in self.children] == [0] * len(self.children)

    def close(self) -> None:
        for child in self.children:
            child.kill()
            child.wait()
        self._control.cleanup()


def hook_log(folder: Path, rank: int) -> list[tuple[str, int]]:
    """The hooks that hooks_rank.py has run, each with its step."""
    lines = (line.split() for line in (folder / f"hooks.{rank}").read_text().splitlines())
    return [(name, int(step)) for name, step in lines]
