"""The manual's tables of a job's variables, against real jobs and the code that reads them."""

import inspect
import re
import shutil
from pathlib import Path

from ranksnap.cli import attendant, run, scheduler
from ranksnap.node.agent import agent
from ranksnap.node.init import spawn
from ranksnap.node.job_files import temporary
from ranksnap.node.linux import processes
from ranksnap.node.pods import own_files
from ranksnap.node.ranks import nccl_timers, rdma_switches

PAGE = (Path(__file__).parents[2] / "docs/jobs.md").read_text()
SECRETS = {"RANKSNAP_TOKEN": "t", "RANKSNAP_DATABASE": "d", "RANKSNAP_TEMPORAL_API_KEY": "k"}
SECRETS |= {"RANKSNAP_RECOVERY_KEY": "r"}


def listed(heading):
    section = PAGE.partition(f"### {heading}\n")[2].partition("\n#")[0]
    return set(re.findall(r"`(\w+)`", " ".join(re.findall(r"^\| (`.*?) \|", section, re.M))))


def test_the_manual_lists_every_variable_that_a_job_gains_or_loses(lab, tmp_path):
    (tmp_path / "mpirun").symlink_to(shutil.which("env"))

    def environment(*command):
        script = f'PATH={tmp_path}:$PATH {" ".join(map("=".join, SECRETS.items()))} exec "$@"'
        printed = lab.exec("n1", "sh", "-c", script, "sh", *command, "-0").stdout
        return dict(entry.split("=", 1) for entry in printed.split("\0") if entry)

    def changed(before, after):
        return {name for name, value in after.items() if before.get(name) != value}

    plain = environment("env")
    job = environment("ranksnap", "run", "--job", "variables", "--", "env")
    mpi = environment("ranksnap", "mpirun", "--job", "mpi-variables", "--")
    (tmp_path / "mpiexec.hydra").write_text("#!/bin/bash\nexec env -u _ -u SHLVL -0\n")
    (tmp_path / "mpiexec.hydra").chmod(0o755)
    (tmp_path / "mpirun").unlink()
    (tmp_path / "mpirun").symlink_to("mpiexec.hydra")
    mpi |= environment("ranksnap", "mpirun", "--job", "mpich-variables", "--")

    assert changed(plain, job) == listed("What ranksnap sets")
    assert plain.keys() - job.keys() == listed("What ranksnap removes")
    assert changed(job, mpi) | set(agent._NODE_VARIABLES) == listed("What `mpirun` also sets")


def test_the_manual_lists_every_variable_that_is_read_from_a_job():
    readers = (run.launch, attendant, scheduler, spawn, temporary, processes, own_files)
    readers += (rdma_switches, nccl_timers)
    source = "".join(map(inspect.getsource, readers))
    assert set(re.findall(r'"([A-Z][A-Z_]{2,})"', source)) == listed("What ranksnap reads")
