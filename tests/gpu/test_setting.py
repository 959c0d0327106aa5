"""Whether ranksnap owns a job's GPU memory is up to the job, or else to the agent."""

import sys

import pytest

from ranksnap.doctor import node as checks
from ranksnap.doctor.finding import Caution
from tests.gpu.machine import Job, Machine
from tests.gpu.ranks import JOBS

pytestmark = pytest.mark.root

VARIABLE = "RANKSNAP_OWN_GPU_MEMORY"


def starts_in_a_checkpoint(machine, owned, **variables):
    """Of cuda-checkpoint, beside preflight's one: two where the memory is owned, and four where it is not."""
    job = Job(machine, 1)
    job.environment |= variables
    job.start_each([JOBS / "gpu_rank.py", job.folder])
    (pid,) = machine.gpu_users()
    job.owned = owned
    job.save()
    starts = machine.fake.starts(pid) - 1
    job.stop_and_restore()
    job.finish()
    return starts


@pytest.mark.parametrize("machine", ["fake"], indirect=True)
def test_a_job_can_leave_its_memory_to_the_driver(machine):
    assert starts_in_a_checkpoint(machine, False, **{VARIABLE: "false"}) == 4
    result = machine.cluster.ranksnap(
        "run", "--job", "typo", "--", sys.executable, env={VARIABLE: "nein"}, check=False
    )
    assert result.code == 1 and "own_gpu_memory" in result.stderr, result


@pytest.mark.full
def test_an_agent_can_for_all_jobs_that_do_not_ask_otherwise(tmp_path, tools):
    machine = Machine(tmp_path, tools, real=False, own_gpu_memory=False)
    try:
        machine.cluster.ranksnap("up")
        del machine.cluster.env[VARIABLE]
        assert starts_in_a_checkpoint(machine, False) == 4
        assert starts_in_a_checkpoint(machine, True, **{VARIABLE: "true"}) == 2
    finally:
        machine.cluster.ranksnap("down")


def test_doctor_says_where_multicast_is_hidden(fake, monkeypatch):
    monkeypatch.setattr(checks.cuda_checkpoint, "has_driver", lambda: True)
    with pytest.raises(Caution, match=r"multicast \(NVLS\) is hidden"):
        checks.gpu(fake.tools)
    fake.install("610.1")
    assert checks.gpu(fake.tools).startswith("2 on driver 610.1")
