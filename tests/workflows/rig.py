"""A lab for faults: two nodes with the fake GPU, short deadlines, and traps in its steps."""

import os
import signal
import subprocess
from pathlib import Path

from ranksnap.lab.daemon import Daemon
from ranksnap.node.linux import processes
from ranksnap.node.sandbox import shm
from ranksnap.node.state.job_folder import JobFolder
from tests.cluster import BRIEF_READINGS, Cluster, wait_until
from tests.exchange import JOBS, Exchange
from tests.fakes.gpu import FakeGpu

LEASE_SECONDS = 5
STEP_SECONDS = 20
"""A test of a hang waits this long. A rehearsal gets 0.6 of it, which must be enough on a busy machine."""


class Rig:
    def __init__(self, folder, tools):
        self.gpu = FakeGpu(folder / "tools", like=tools)
        self.traps = folder / "traps"
        self.traps.mkdir()
        deadlines = {"step_seconds": STEP_SECONDS, "transfer_seconds": STEP_SECONDS, "gpu_lock_seconds": 1}
        self.cluster = Cluster(
            folder / "home", tools=self.gpu.tools, lease_seconds=LEASE_SECONDS, **deadlines, **BRIEF_READINGS
        )
        self.cluster.env |= {
            "STEP_TRAPS": str(self.traps),
            "PYTHONPATH": str(Path(__file__).with_name("trap")),
        }
        self.jobs = []

    def start(self, kind=None):
        self.jobs.append((kind or Exchange)(self.cluster))
        self.jobs[-1].start(env=["GPU=1", *(f"{k}={v}" for k, v in self.gpu.job_environment.items())])
        self.assert_both_ranks_run()
        return self.jobs[-1]

    def reset(self):
        self.release()
        self.gpu.clear()
        self.heal()
        while self.jobs:
            job = self.jobs.pop()
            # A test that fails can leave an operation running, and a busy job refuses to be killed.
            for each in list(job.api.jobs()):
                if each.name == job.name and each.operation:
                    job.outcome(each.operation)
            job.clean_up()
        for mark in self.traps.iterdir():
            mark.unlink()

    def trap(self, step, how):
        """On n2, or on the server. Returns the file that appears when the step gets there."""
        name = f"{'server' if step == 'commit' else 'n2'}.{step}"
        (reached := self.traps / f"{name}.reached").unlink(missing_ok=True)
        (self.traps / "draft").write_text(how)
        (self.traps / "draft").rename(self.traps / name)
        return reached

    def hold(self, job, step, kind="checkpoint", **options):
        """Starts an operation, and returns its id once it is held in that step."""
        reached = self.trap(step, "hold")
        id = job.begin(kind, **options)
        wait_until(reached.exists, f"{kind} to reach {step}")
        return id

    def release(self):
        for trap in self.traps.iterdir():
            if trap.suffix not in (".reached", ".abandoned"):
                trap.unlink()

    def inside(self, holder, *command):
        """Runs a command among the network and mounts of a node, or of the lab's `hub`."""
        enter = ["nsenter", f"--target={Daemon(self.cluster.home, holder).pid}", "--net", "--mount"]
        return subprocess.run([*enter, *map(str, command)], check=True, capture_output=True, text=True).stdout

    def partition(self):
        self.inside("hub", "ip", "link", "set", "n2", "nomaster")

    def heal(self):
        self.inside("hub", "ip", "link", "set", "n2", "master", "lab")
        daemons = ("temporal", "postgres", "server", "n1-agent", "n2-agent")
        if not all(Daemon(self.cluster.home, name).process for name in daemons):
            self.cluster.up()

    def kill_rank(self, rank):
        (context,) = (context for context in self.gpu.contexts() if context.rank == rank)
        os.kill(context.pid, signal.SIGKILL)
        wait_until(lambda: "VmSize" not in processes.read_status(context.pid), "the rank's end")

    def keeper_folder(self, job):
        """On n2. That of a restore's keeper too, which the ledger may not know of yet."""
        sockets = self.cluster.home.glob("nodes/n2/jobs/*/keeper.sock")
        folders = [JobFolder(socket.parent) for socket in sockets]
        (folder,) = (f for f in folders if f.stay().job == job.name and not f.departure())
        return folder.path

    def kill_job(self, *ranks):
        """Every process of the job on those ranks' nodes, as a scheduler would."""
        doomed = []
        for pid in [context.pid for context in self.gpu.contexts() if context.rank in ranks]:
            while processes.inner_pid(status := processes.read_status(pid)) != 1:
                pid = int(status["PPid"])
            doomed += processes.descendants(pid)
        assert len(doomed) > len(ranks)
        processes.send_signal(doomed, signal.SIGKILL)
        wait_until(lambda: not any(map(processes.read_status, doomed)), "the job's processes to go")

    def processes(self):
        """All that the keepers have started. A keeper is known by its child, PID 1 of a job."""
        statuses = filter(None, (processes.read_status(int(p)) for p in os.listdir("/proc") if p.isdigit()))
        parents = {int(status["PPid"]) for status in statuses if processes.inner_pid(status) == 1}
        return [pid for keeper in filter(self._is_ours, parents) for pid in processes.descendants(keeper)]

    def _is_ours(self, pid):
        try:
            return pid > 1 and processes.environment(pid).get("STEP_TRAPS") == str(self.traps)
        except PermissionError:  # whatever adopts orphans on this machine
            return False

    def stopped_processes(self):
        return [pid for pid in self.processes() if processes.read_status(pid).get("State", "R")[0] in "Tt"]

    def assert_both_ranks_run(self):
        """The driver finds them by other means, so `processes` cannot come up empty unnoticed."""
        ranks = self.gpu.contexts()
        assert [rank.state for rank in ranks] == ["running", "running"]
        assert {rank.pid for rank in ranks} <= set(self.processes()), "their keepers were not found"

    def holds_nothing(self):
        """A rank that owns its memory is held by the gate alone, and the driver calls it running."""
        gates = (f"/proc/{rank.pid}/root{shm.CONTROL}/gate.hold" for rank in self.gpu.contexts())
        held = any(map(os.path.exists, gates)) or self.stopped_processes()
        return set(self.gpu.states()) <= {"running"} and not held

    def leftovers(self, job):
        """Firewall rules, images, and what the store holds of operations that made no checkpoint."""
        kept = {checkpoint.id for checkpoint in job.api.checkpoints(job.name)}
        stored = self.cluster.home / "store"
        partial = [
            path
            for operation in job.api.operations(job.name)
            if operation.id not in kept
            for path in (
                *stored.glob(f"packs/{operation.id}/*"),
                *stored.glob(f"checkpoints/{operation.id}/offers/*"),
            )
        ]
        rules = [table for node in ("n1", "n2") if (table := self.inside(node, "nft", "list", "tables"))]
        return [*rules, *self.cluster.home.glob(f"nodes/*/images/*.{job.name}"), *partial]

    def assert_tidy(self, job):
        assert self.holds_nothing(), (self.gpu.states(), self.stopped_processes())
        found = []
        try:
            wait_until(lambda: found.append(self.leftovers(job)) or not found[-1], "leftovers to go")
        except AssertionError:
            raise AssertionError(f"left over: {found[-1]}") from None

    def assert_unharmed(self, job):
        """One copy runs and nothing is left over; the next checkpoint works; the job ends correctly."""
        job.advance()
        self.assert_both_ranks_run()
        self.assert_tidy(job)
        job.do("checkpoint")
        job.finish()


class Independent(Exchange):
    """Two ranks that do not talk, so that one can go on when the other dies."""

    def start(self, env=()):
        script = self.cluster.put(JOBS / "gpu_rank.py")
        self.cluster.put(JOBS / "gpu_memory.py")
        command = ["python3", script, self.folder, "--megabytes", 1]
        self.cluster.start(self.name, {f"n{r + 1}": ["env", f"RANK={r}", *env, *command] for r in (0, 1)})
        self.advance()
        return self

    def steps(self, rank):
        file = self.folder / f"step.{rank}"
        return file.read_text() if file.exists() else None

    def finish_alone(self):
        """Rank 0 goes on, and ends correctly."""
        before = self.steps(0)
        wait_until(lambda: self.steps(0) != before, "a step of rank 0")
        (self.folder / "stop").touch()
        assert sorted(self.exit_codes()) == [0, 128 + signal.SIGKILL], self.output()
