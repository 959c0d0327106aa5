"""A two-rank job of `jobs/exchange.py` in a lab, and the operations on it, through the API."""

import os
import secrets
import signal
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

from ranksnap.api import schemas
from ranksnap.api.client import Client
from ranksnap.model.audit import EventFilter
from ranksnap.model.errors import NotFound, Unavailable
from ranksnap.node.linux import processes
from tests.cluster import wait_until

JOBS = Path(__file__).with_name("jobs")


def api(cluster):
    return Client(cluster.state["api"], cluster.state["token"])


def patiently(call):
    """For a condition: None while a service is away."""
    try:
        return call()
    except Unavailable:
        return None


@contextmanager
def stalled(lab, node):
    """The node's agent is stopped meanwhile."""
    pid = next(entry["agent_pid"] for entry in lab.state["nodes"] if entry["name"] == node)
    os.kill(pid, signal.SIGSTOP)
    try:
        yield
    finally:
        os.kill(pid, signal.SIGCONT)


class LabJob:
    def __init__(self, cluster):
        self.cluster = cluster
        self.api = api(cluster)
        self.name = f"job-{secrets.token_hex(4)}"
        self.folder = cluster.share / self.name
        self.folder.mkdir()

    def begin(self, kind, **options):
        """Starts an operation, and returns its id."""
        body = {"checkpoint": schemas.NewCheckpoint, "restore": schemas.NewRestore, "kill": schemas.NewKill}
        return getattr(self.api, kind)(self.name, body.get(kind, schemas.NewMigration)(**options)).id

    def outcome(self, id, timeout=180):
        def ended():
            with suppress(NotFound):  # until its workflow has taken its first step
                operation = patiently(lambda: self.api.wait(id))
                return operation if operation and operation.state != "running" else None

        return wait_until(ended, f"the end of {id}", timeout)

    def attempt(self, kind, **options):
        return self.outcome(self.begin(kind, **options))

    def do(self, kind, **options):
        operation = self.attempt(kind, **options)
        assert operation.state == "succeeded", operation.error
        return operation

    def events(self, operation=None):
        return list(self.api.events(EventFilter(job=self.name, operation=operation)))

    def output(self):
        return "".join(log.text for log in self.api.logs(self.name))

    def exit_codes(self):
        job = wait_until(lambda: (job := self.api.job(self.name)) and not job.live and job, "the job's end")
        return [member.exit_code for member in job.members]

    def node_folder(self, node):
        return self.cluster.home / "nodes" / node / "jobs" / self.api.job(self.name).keepers[node]

    def keeper(self, node, folder=None):
        """Waits for one. `folder` is for a copy that the ledger does not know of yet."""
        log = (1, str((folder or self.node_folder(node)) / "keeper.log"))

        def found():
            keepers = (p for p in psutil.process_iter(["name"]) if p.info["name"] == "ranksnap-keeper")
            return next((p for p in keepers if log in processes.descriptors(p.pid)), None)

        return wait_until(found, f"a keeper on {node}")

    def kill_keeper(self, node, folder=None):
        (keeper := self.keeper(node, folder)).kill()
        wait_until(lambda: not keeper.is_running(), "the keeper's end")

    def clean_up(self):
        if self.name in (job.name for job in self.api.jobs() if job.live):
            self.attempt("kill")
        self.api.close()


class Exchange(LabJob):
    def start(self, nodes=("n1", "n2"), env=(), options=()):
        script = self.cluster.put(JOBS / "exchange.py")
        self.cluster.put(JOBS / "gpu_memory.py")
        commands = {
            node: ["env", f"RANK={rank}", *env, "python3", script, self.folder, rank, nodes[0]]
            for rank, node in enumerate(nodes)
        }
        self.cluster.start(self.name, commands, options)
        self.advance()
        return self

    def steps(self, rank):
        log = self.folder / f"steps.{rank}"
        return (log.stat().st_mtime_ns, log.stat().st_size) if log.exists() and log.stat().st_size else None

    def advance(self):
        """Returns once both ranks have taken a step."""
        for rank in (0, 1):
            before = self.steps(rank)
            wait_until(lambda rank=rank, before=before: self.steps(rank) != before, f"a step of rank {rank}")

    def finish(self):
        (self.folder / "stop").touch()
        assert self.exit_codes() == [0, 0], self.output()
