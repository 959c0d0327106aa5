"""One machine under `ranksnap up`, with a fake or a real GPU, and the jobs that run on it."""

import functools
import os
import secrets
import shlex
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import psutil

from ranksnap.model.manifest import Manifest
from ranksnap.node.gpu.driver import Driver
from ranksnap.node.linux.processes import read
from tests.cluster import BRIEF_READINGS, Cluster, wait_until
from tests.fakes.gpu import FakeGpu
from tests.gpu.ranks import JOBS, Progress

# Lets a test catch the node in a state: after the action that has a gate, the call waits for it to go.
_GATED = """#!/bin/sh
{real} "$@" || exit
while [ -e {gates}/"$1" ] || [ -e {gates}/"$2" ]; do sleep 0.05; done
"""
_MARK = "JOB_OF_TEST_MACHINE"


class Machine:
    def __init__(self, folder: Path, tools: Path, real: bool, **settings):
        self.folder, self.real = folder, real
        self.gates = folder / "gates"
        self.gates.mkdir()
        self.environment, self.fake = {}, None
        if real:
            shutil.copytree(tools, folder / "tools")
        else:
            self.fake = FakeGpu(folder / "tools", like=tools)
            self.environment = self.fake.job_environment
        binary = folder / "tools/bin/cuda-checkpoint"
        binary.rename(folder / "cuda-checkpoint")
        places = {"real": folder / "cuda-checkpoint", "gates": self.gates}
        binary.write_text(_GATED.format(**{key: shlex.quote(str(path)) for key, path in places.items()}))
        binary.chmod(0o755)
        self.driver = Driver(folder / "tools", 60)
        # A real driver serves one process at a time, and other tests are waiting for it too.
        settings = {"lease_seconds": 4, "gpu_lock_seconds": 30 if real else 4, **BRIEF_READINGS, **settings}
        self.cluster = Cluster(folder / "home", tools=folder / "tools", **settings)

    def gpu_users(self) -> dict[int, int]:
        """Bytes of GPU memory of its jobs' processes, by pid. Other tests may be using the GPU too."""
        users = {pid: size for gpu in self.driver.inventory().gpus for pid, size in gpu.users.items()}
        mark = f"{_MARK}={self.folder}\0".encode()
        return {pid: size for pid, size in users.items() if mark in read(pid, "environ")}

    def holders(self) -> list[int]:
        words = (b"ranksnap.node.holder", bytes(self.folder) + b"/")
        return [pid for pid in psutil.pids() if all(word in read(pid, "cmdline") for word in words)]

    def states(self) -> list[str]:
        return [self.driver.state(pid) for pid in self.gpu_users()]

    def repeating_job(self, script: str, *arguments) -> "Job":
        """One of those on gpu_repeats.py. It must end with the results of a run outside ranksnap."""
        job, reference = Job(self, 1), Job(self, 1)
        (reference.folder / "stop").touch()
        # The job compiles nothing twice, and shares no files with those of other tests.
        job.environment["TORCHINDUCTOR_CACHE_DIR"] = str(reference.folder / "inductor")
        command = [sys.executable, JOBS / script, reference.folder, *arguments]
        subprocess.run(command, env=os.environ | job.environment, check=True, timeout=300)
        job.losses = reference.read_losses()
        job.start_each([JOBS / script, job.folder, *arguments])
        return job

    def gpu_job(self, ranks=2, backend="gloo", workers=0, wrapper=(), owned=True) -> "Job":
        """PyTorch training on a real GPU, and ranks that check their own memory on the fake one."""
        job = Job(self, ranks, owned=owned)
        if self.real:
            job.losses = self._uninterrupted(ranks, backend)
            job.start(_torchrun(job.folder, ranks, backend, workers, wrapper))
        else:
            job.start_each([*wrapper, JOBS / "gpu_rank.py", job.folder, *(["--fork"] if workers else [])])
        return job

    @functools.cache  # noqa: B019 (a machine lasts as long as the tests)
    def _uninterrupted(self, ranks: int, backend: str) -> list[str]:
        reference = Job(self, ranks)
        (reference.folder / "stop").touch()
        subprocess.run(_torchrun(reference.folder, ranks, backend), check=True, timeout=300)
        return reference.read_losses()


def _torchrun(folder, ranks, backend, workers=0, wrapper=()) -> list[str]:
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    launcher = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--nproc-per-node",
        ranks,
        "--master-port",
        port,
    ]
    return list(
        map(str, [*launcher, *wrapper, JOBS / "torch_training.py", folder, backend, "--workers", workers])
    )


class Job(Progress):
    def __init__(self, machine: Machine, ranks: int, name: str | None = None, owned: bool = True):
        self.name = name or f"job-{secrets.token_hex(3)}"
        super().__init__(machine.folder / self.name)
        self.folder.mkdir(exist_ok=True)
        self.owned = owned
        """Whether ranksnap is to own its GPU memory, as it does by default."""
        self.environment = machine.environment | ({} if owned else {"RANKSNAP_OWN_GPU_MEMORY": "false"})
        self.ranks = range(ranks)
        self.losses = None
        self._machine = machine

    def ranksnap(self, verb, *options, **keywords):
        return self._machine.cluster.ranksnap(verb, self.name, *options, "--json", **keywords)

    def start(self, command) -> None:
        # Its exit status goes to a file, because a restored job has no `run` to report it.
        script = f"{command if isinstance(command, str) else shlex.join(command)}; echo $? > status"
        run = ["run", "--job", self.name, "--detach", "--", "sh", "-c", script]
        environment = self.environment | {_MARK: str(self._machine.folder)}
        self._machine.cluster.ranksnap(*run, env=environment, cwd=self.folder)
        self.make_progress()

    def start_each(self, arguments, program=sys.executable) -> None:
        command = shlex.join(map(str, [program, *arguments]))
        starts = "".join(f"RANK={rank} {command} & p{rank}=$!; " for rank in self.ranks)
        self.start(starts + " && ".join(f"wait $p{rank}" for rank in self.ranks))

    def make_progress(self) -> None:
        for rank in self.ranks:
            self.advance(rank, self._status)
        assert not self._status(), self._machine.cluster.logs(self.name)

    def save(self, *options) -> None:
        """A checkpoint with no warning, such as one of memory that ranksnap does not own."""
        saved = self.ranksnap("checkpoint", *options).json
        print(self.name, "paused for", saved["pause_seconds"], flush=True)
        assert (saved["state"], saved["rehearsed"], saved["warnings"]) == ("succeeded", True, [])
        (file,) = self._machine.cluster.home.glob(f"store/**/{saved['id']}/commit/manifest.json")
        (image,) = Manifest.model_validate_json(file.read_bytes()).images
        assert bool(image.footprint.gpu.owned_bytes) == self.owned

    def stop(self) -> None:
        self.save("--stop")
        machine = self._machine
        wait_until(lambda: not machine.gpu_users() and not machine.holders(), "the GPU's memory to be freed")
        assert not list(machine.cluster.home.glob("node/images/*/gpu*")), "its copy was kept on the node"

    def stop_and_restore(self, gpu_users: int | None = None) -> None:
        running = ["running"] * (gpu_users or len(self.ranks))
        assert self._machine.states() == running
        self.stop()
        self.ranksnap("restore")
        assert self._machine.states() == running

    def finish(self) -> None:
        """It goes on, and ends with the right result."""
        self.make_progress()
        (self.folder / "stop").touch()
        assert wait_until(self._status, "the job's end", 180) == "0", self._machine.cluster.logs(self.name)
        if self.losses:
            assert self.read_losses() == self.losses

    def read_losses(self) -> list[str]:
        return [(self.folder / f"losses.{rank}").read_text() for rank in self.ranks]

    def _status(self) -> str:
        file = self.folder / "status"
        return file.read_text().strip() if file.exists() else ""
