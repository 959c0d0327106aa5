"""A job of an ordinary user under Debian's Slurm, with a `slurmd` on each of two lab nodes."""

import os
import re
import secrets
import shutil
import subprocess
import tempfile
from pathlib import Path

import pytest

from ranksnap.lab.daemon import Daemon
from ranksnap.toolchain import apt
from ranksnap.toolchain.commands import SYSTEM_PATH
from tests.cluster import wait_until
from tests.exchange import api

SCRIPT = Path(__file__).parents[2] / "infra/slurm/preemptible.sbatch"
NOBODY = 65534
CONFIGURATION = """
ClusterName=lab
SlurmctldHost=n3
SlurmUser=root
AuthInfo=socket={home}/munge.sock,cred_expire=6
StateSaveLocation={home}/state
SlurmdSpoolDir={home}/spool-%n
SlurmctldPidFile={home}/slurmctld.pid
SlurmdPidFile={home}/slurmd-%n.pid
MailProg=/bin/true
MpiDefault=none
ProctrackType=proctrack/linuxproc
SelectType=select/linear
SchedulerParameters=sched_interval=1,batch_sched_delay=0,sched_min_interval=0
SlurmdParameters=config_overrides
FirstJobId={first}
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
NodeName=n[1-2] CPUs=1
PartitionName=low Nodes=ALL Default=YES PriorityTier=1 GraceTime=120
PartitionName=high Nodes=ALL PriorityTier=2
"""
COUNTER = """
i=$SLURM_NODEID; echo start >> starts.$i; n=0; sum=0
until [ -e end ]; do n=$((n + 1)); sum=$((sum + n)); echo $n >> steps.$i; sleep 0.2; done
echo "node $i of $(id -u): $n steps, which sum to $sum"; exit 7
"""


class Slurm:
    def __init__(self, lab, home, portable):
        self.home, self.work = home, home / "work"
        self._holders = {node["name"]: node["pid"] for node in lab.state["nodes"]}
        self._sockets = {node: lab.home / "nodes" / node / "socket" for node in ("n1", "n2")}
        self._daemons = []
        self._env = {
            "PATH": f"{portable}/bin:{SYSTEM_PATH}",
            "SLURM_CONF": str(home / "slurm.conf"),
            "RANKSNAP_NODE_DIR": str(home / "agent"),
            "RANKSNAP_CONFIG": os.devnull,
        }

    def start(self):
        home = self.home
        home.chmod(0o755)
        for name in ("work", "agent", "state"):
            (home / name).mkdir()
        os.chown(self.work, NOBODY, NOBODY)
        shutil.copy(SCRIPT, home)
        first = secrets.randbelow(10**7) + 1  # since the lab's ledger outlives this cluster
        (home / "slurm.conf").write_text(CONFIGURATION.format(home=home, first=first))
        (home / "cgroup.conf").write_text("CgroupPlugin=disabled\n" if self._major() >= 25 else "")
        (home / "munge.key").write_bytes(secrets.token_bytes(128))
        (home / "munge.key").chmod(0o600)
        files = {"socket": "sock", "key-file": "key", "pid-file": "pid", "seed-file": "seed"}
        self._daemon("n3", "munged", "-F", "-f", *(f"--{k}={home}/munge.{v}" for k, v in files.items()))
        wait_until((home / "munge.sock").exists, "munged")
        self._daemon("n3", "slurmctld", "-D", "-s")
        for node, socket in self._sockets.items():
            # The lab's home is closed to other users.
            script = f'mount --bind "$0" {home}/agent; exec slurmd -D -s'
            self._daemon(node, "unshare", "--mount", "sh", "-ec", script, socket)
        wait_until(lambda: self.call("sinfo", "-hplow", "-o%D %t", check=False) == "2 idle", "the nodes")

    def _major(self):
        return int(re.search(r"\d+", subprocess.getoutput("dpkg-query -Wf '${Version}' slurmd"))[0])

    def _on(self, node):
        return ["nsenter", f"--target={self._holders[node]}", "--net", "--mount", "--uts"]

    def _daemon(self, node, *command):
        self._daemons.append(Daemon(self.home, f"{node}-{command[0]}"))
        self._daemons[-1].start([*self._on(node), *command], self._env)

    def call(self, *command, user=0, check=True):
        argv = [*self._on("n3"), f"--setuid={user}", f"--setgid={user}", "env", "-C", self.work, *command]
        done = subprocess.run(
            list(map(str, argv)), env=self._env, capture_output=True, text=True, timeout=120
        )
        assert not check or done.returncode == 0, done.stderr
        return done.stdout.strip()

    def job(self, id):
        return dict(re.findall(r"(\w+)=(\S*)", self.call("scontrol", "show", "job", id)))

    def steps(self, node):
        return (
            list(map(int, log.read_text().split())) if (log := self.work / f"steps.{node}").exists() else []
        )

    def advance(self):
        before = [len(self.steps(node)) for node in (0, 1)]
        wait_until(lambda: all(len(self.steps(node)) > before[node] for node in (0, 1)), "steps", 180)

    def stop(self):
        (self.work / "end").touch()
        self.call("scancel", "--partition=low", check=False)
        for daemon in reversed(self._daemons):
            daemon.stop()
            print(daemon.name, daemon.log.read_text()[-3000:])
        print(*(file.read_text() for file in self.work.glob("*.out")))


@pytest.fixture
def slurm(lab, portable):
    apt.install(["slurmctld", "slurmd", "slurm-client", "munge"], print)
    with tempfile.TemporaryDirectory(prefix="ranksnap-slurm-") as home:
        slurm = Slurm(lab, Path(home), portable)
        try:
            slurm.start()
            yield slurm
        finally:
            slurm.stop()


@pytest.mark.full
def test_a_job_goes_on_where_it_was_after_a_preemption_and_after_its_time_limit(lab, slurm):
    submit = ("sbatch", "--parsable", "--nodes=2")
    id = slurm.call(*submit, "--time=60", slurm.home / SCRIPT.name, "sh", "-c", COUNTER, user=NOBODY)
    slurm.advance()

    def requeued(times):
        wait_until(lambda: slurm.job(id)["Restarts"] == str(times), "a requeue", 180)

    urgent = slurm.call(*submit, "--partition=high", "--wrap=true")
    requeued(1)
    slurm.advance()
    assert slurm.job(urgent)["JobState"] == "COMPLETED"

    # Now it is within the script's ten minutes of its limit.
    slurm.call("scontrol", "update", f"JobId={id}", "TimeLimit=4")
    requeued(2)
    wait_until(lambda: slurm.job(id)["JobState"] == "PENDING", "the job to wait")
    slurm.call("scontrol", "update", f"JobId={id}", "TimeLimit=60")
    slurm.advance()

    (slurm.work / "end").touch()
    wait_until(lambda: slurm.job(id)["JobState"] == "FAILED", "the job's end")
    assert slurm.job(id)["ExitCode"] == "7:0"
    output = (slurm.work / f"slurm-{id}.out").read_text()
    for node in (0, 1):
        steps = slurm.steps(node)
        assert steps == list(range(1, len(steps) + 1))
        assert (slurm.work / f"starts.{node}").read_text() == "start\n"
        assert f"node {node} of {NOBODY}: {len(steps)} steps, which sum to {sum(steps)}" in output
    with api(lab) as client:
        done = [(operation.kind, operation.actor) for operation in client.operations(f"slurm-{id}")]
    assert done == [("restore", "nobody"), ("checkpoint", "nobody")] * 2
