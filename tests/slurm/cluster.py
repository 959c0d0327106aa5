"""Debian's Slurm in a lab: a `slurmd` on n1 and n2, and the rest on n3.

Where the machine has cgroups of version 1, Slurm tracks and confines its jobs with them. Each `slurmd` then
has cgroups of the test's as its roots. Slurm cannot be given a part of version 2 without systemd's help.
"""

import os
import re
import secrets
import shutil
import subprocess
from pathlib import Path

from ranksnap.lab.daemon import Daemon
from ranksnap.node.linux import cgroups, mounts
from ranksnap.toolchain import apt
from ranksnap.toolchain.commands import SYSTEM_PATH
from tests import cgroup
from tests.cluster import wait_until
from tests.fakes import gpu_files

EXAMPLES = Path(__file__).parents[2] / "infra/slurm"
NOBODY = 65534
WITH_CGROUPS = 1 in gpu_files.own_device_cgroups()
_CONTROLLERS = {"freezer", "devices", "cpuset", "memory"}
_CONFIGURATION = """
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
{tracking}
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU_Memory
DefMemPerCPU=1024
GresTypes=gpu
SchedulerParameters=sched_interval=1,batch_sched_delay=0,sched_min_interval=0
SlurmdParameters=config_overrides
FirstJobId={first}
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
NodeName=n[1-2] CPUs=2 RealMemory=4096 {gres}
PartitionName=low Nodes=n[1-2] Default=YES PriorityTier=1 GraceTime=300
PartitionName=high Nodes=n[1-2] PriorityTier=2
"""


class Slurm:
    def __init__(self, lab, home, portable):
        self.home, self.work = home, home / "work"
        self._holders = {node["name"]: node["pid"] for node in lab.state["nodes"]}
        self._sockets = {node: lab.home / "nodes" / node / "socket" for node in ("n1", "n2")}
        self._daemons, self._cgroups = [], []
        self.env = {
            "PATH": f"{home}/bin:{portable}/bin:{SYSTEM_PATH}",
            "SLURM_CONF": str(home / "slurm.conf"),
            "RANKSNAP_NODE_DIR": str(home / "agent"),
            "RANKSNAP_CONFIG": os.devnull,
        }

    def start(self, gpus=0, constrain_devices=True):
        apt.install(["slurmctld", "slurmd", "slurm-client", "munge"], print)
        (home := self.home).chmod(0o755)
        for name in ("work", "agent", "state", "bin"):
            (home / name).mkdir()
        shutil.copytree(EXAMPLES, self.work, dirs_exist_ok=True)
        os.chown(self.work, NOBODY, NOBODY)
        self._configure(gpus, constrain_devices)
        (home / "munge.key").write_bytes(secrets.token_bytes(128))
        (home / "munge.key").chmod(0o600)
        files = {"socket": "sock", "key-file": "key", "pid-file": "pid", "seed-file": "seed"}
        self._daemon("n3", "munged", "-F", "-f", *(f"--{k}={home}/munge.{v}" for k, v in files.items()))
        wait_until((home / "munge.sock").exists, "munged")
        self._daemon("n3", "slurmctld", "-D", "-s")
        for node, socket in self._sockets.items():
            # The lab's home is closed to other users.
            script = (
                f'mount --bind "$0" {home}/agent\n{self._own_cgroups()}exec unshare --cgroup slurmd -D -s'
            )
            self._daemon(node, "unshare", "--mount", "sh", "-ec", script, socket)
        wait_until(lambda: self.call("sinfo", "-hplow", "-o%D %t", check=False) == "2 idle", "the nodes")

    def _configure(self, gpus, constrain_devices):
        tracking = "ProctrackType=proctrack/linuxproc"
        limits = ["CgroupPlugin=disabled"] if self._major() >= 25 else []
        if WITH_CGROUPS:
            tracking = "ProctrackType=proctrack/cgroup\nTaskPlugin=task/cgroup"
            limits = ["CgroupPlugin=cgroup/v1", "ConstrainCores=yes", "ConstrainRAMSpace=yes"]
            limits += ["ConstrainDevices=yes"] * constrain_devices
        first = secrets.randbelow(10**7) + 1  # since the lab's ledger outlives this cluster
        terms = {"first": first, "tracking": tracking, "gres": f"Gres=gpu:{gpus}" if gpus else ""}
        files = f"NodeName=n[1-2] Name=gpu File=/dev/nvidia[0-{gpus - 1}] Flags=nvidia_gpu_env\n"
        (self.home / "slurm.conf").write_text(_CONFIGURATION.format(home=self.home, **terms))
        (self.home / "cgroup.conf").write_text("".join(f"{line}\n" for line in limits))
        (self.home / "gres.conf").write_text(files if gpus else "")

    def _own_cgroups(self):
        """Makes a child of each cgroup that Slurm uses. Returns a script that mounts them as the roots."""
        points = [
            m.point for m in mounts.table() if m.kind == "cgroup" and _CONTROLLERS & {*m.file_system_options}
        ]
        script, name = "", f"ranksnap-test-{secrets.token_hex(4)}"
        for point in dict.fromkeys(points if WITH_CGROUPS else ()):
            parent = next(folder for folder in cgroups.folders(os.getpid()) if folder.is_relative_to(point))
            (group := parent / name).mkdir()
            self._cgroups.append(group)
            for file in (group / "cpuset.cpus", group / "cpuset.mems"):
                if file.exists():
                    file.write_text((parent / file.name).read_text())
            script += f"echo $$ > {group}/cgroup.procs; mount --bind {group} {point}\n"
        return script

    def _major(self):
        return int(re.search(r"\d+", subprocess.getoutput("dpkg-query -Wf '${Version}' slurmd"))[0])

    def _on(self, node):
        return ["nsenter", f"--target={self._holders[node]}", "--net", "--mount", "--uts"]

    def _daemon(self, node, *command):
        self._daemons.append(Daemon(self.home, f"{node}-{command[0]}"))
        self._daemons[-1].start([*self._on(node), *command], self.env)

    def call(self, *command, user=0, check=True):
        argv = [*self._on("n3"), f"--setuid={user}", f"--setgid={user}", "env", "-C", self.work, *command]
        done = subprocess.run(list(map(str, argv)), env=self.env, capture_output=True, text=True, timeout=120)
        assert not check or done.returncode == 0, done.stderr
        return done.stdout.strip()

    def submit(self, *words, user=0):
        return self.call("sbatch", "--parsable", *words, user=user)

    def job(self, id):
        return dict(re.findall(r"(\w+)=(\S*)", self.call("scontrol", "show", "job", id)))

    def wait_for(self, id, field, value):
        wait_until(lambda: self.job(id)[field] == str(value), f"{field}={value} of job {id}", 240)

    def install(self, name, script):
        """Puts a program first on the users' PATH."""
        (self.home / "bin" / name).write_text(f"#!/bin/sh\n{script}\n")
        (self.home / "bin" / name).chmod(0o755)

    def stop(self):
        try:
            for name in ("end", "stop"):
                (self.work / name).touch()
            if self._daemons:
                self.call("scancel", "--state=PENDING", check=False)
                self.call("scancel", "--state=RUNNING", "--signal=KILL", check=False)
                wait_until(lambda: not self.call("squeue", "-h", check=False), "the jobs' end")
        finally:
            for daemon in reversed(self._daemons):
                daemon.stop()
                print(daemon.name, daemon.log.read_text()[-3000:])
            print(*(file.read_text() for file in self.work.glob("*.out")))
            for group in self._cgroups:
                cgroup.remove(group)
