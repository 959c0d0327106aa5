"""A keeper dies within a step. The fault matrix has its death at the end of each."""

import pytest

from ranksnap.node.linux import processes
from tests.cluster import wait_until
from tests.workflows.rig import Independent

pytestmark = pytest.mark.root


def kill_in_a_gpu_call(rig, job):
    """Returns the operation's id, and the call, which hangs."""
    keeper = job.keeper("n2")
    before = rig.gpu.calls(1).count("checkpoint")
    rig.gpu.inject("checkpoint", 1, "hang")
    id = job.begin("checkpoint", stop=True)
    wait_until(lambda: rig.gpu.calls(1).count("checkpoint") > before, "the call")
    (call,) = (child for child in keeper.children() if "--pid" in child.cmdline())
    job.kill_keeper("n2")
    return id, call


def test_a_gpu_call_that_outlives_its_keeper_is_waited_for(rig):
    job = rig.start()
    id, call = kill_in_a_gpu_call(rig, job)
    wait_until(lambda: rig.gpu.states()[0] == "running", "n1 to be rolled back meanwhile")
    assert call.is_running() and rig.gpu.calls(1)[-1] == "checkpoint"
    rig.gpu.clear()
    result = job.outcome(id)
    assert result.state == "rolled_back" and "keeper died" in result.error, result.error
    rig.assert_unharmed(job)


@pytest.mark.full
def test_one_that_never_returns_is_named_and_left_alone(rig):
    job = rig.start(Independent)
    id, call = kill_in_a_gpu_call(rig, job)
    result = job.outcome(id)
    assert result.state == "failed" and f"pid {call.pid}" in result.error, result.error
    assert call.is_running()
    rig.gpu.clear()
    rig.assert_unharmed(job)


@pytest.mark.full
def test_the_job_stays_frozen_until_criu_has_let_go_of_it(rig):
    job = rig.start()
    id = rig.hold(job, "mid-dump", stop=True)
    rank = rig.gpu.contexts()[1].pid
    criu = int(processes.read_status(rank)["TracerPid"])
    assert criu
    job.kill_keeper("n2")
    assert job.outcome(id).state == "rolled_back"
    assert not processes.read_status(criu)
    rig.assert_unharmed(job)


@pytest.mark.full
def test_a_successor_that_dies_in_its_undo_is_succeeded_too(rig):
    job = rig.start()
    id = rig.hold(job, "dump")
    before = rig.gpu.calls(1).count("restore")
    rig.gpu.inject("restore", 1, "hang")
    job.kill_keeper("n2")
    wait_until(lambda: rig.gpu.calls(1).count("restore") > before, "the undo")
    job.kill_keeper("n2")
    rig.gpu.clear()
    assert (result := job.outcome(id)).state == "rolled_back", result.error
    rig.assert_unharmed(job)


@pytest.mark.full
def test_a_job_that_is_being_stopped_never_runs_again(rig):
    job = rig.start()
    id = rig.hold(job, "winding-up", stop=True)
    calls = rig.gpu.calls(1)
    job.kill_keeper("n2", rig.keeper_folder(job))
    assert (result := job.outcome(id)).state == "succeeded", result.error
    assert [member.left for member in job.api.job(job.name).members] == ["stopped", "stopped"]
    assert rig.gpu.calls(1) == calls and rig.gpu.states() == []
