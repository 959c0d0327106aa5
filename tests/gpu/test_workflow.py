"""GPU jobs through the command line, the workflows and CRIU, on the fake GPU and on a real one."""

import errno
import secrets
import socket
import subprocess
import sys

import pytest

from tests.cluster import wait_until
from tests.fakes.gpu import GPUS
from tests.gpu.machine import Job
from tests.gpu.ranks import JOBS, hook_log

pytestmark = pytest.mark.root

on_both = pytest.mark.parametrize(
    "machine", ["fake", pytest.param("real", marks=pytest.mark.gpu)], indirect=True
)
on_real = pytest.mark.parametrize(
    "machine",
    [pytest.param("fake", marks=pytest.mark.full), pytest.param("real", marks=pytest.mark.gpu)],
    indirect=True,
)
"""On the fake driver, these repeat what the fault matrix and the contract show."""
on_fake = pytest.mark.parametrize("machine", ["fake"], indirect=True)


@on_both
def test_two_ranks_are_stopped_and_restored_bit_for_bit(machine):
    job = machine.gpu_job()
    job.stop_and_restore()
    job.finish()


@on_both
def test_when_one_rank_cannot_be_dumped_both_gpus_run_again(machine):
    name = secrets.token_hex(8)
    with socket.create_server(f"\0{name}", family=socket.AF_UNIX):
        job = machine.gpu_job(wrapper=[JOBS / "gpu_saboteur.py", name])
        result = job.ranksnap("checkpoint", "--stop", check=False)

    assert (result.code, result.json["state"]) == (1, "rolled_back"), result
    assert result.json["error"].startswith("dump failed") and "rank 1" in result.json["error"], result
    assert machine.states() == ["running", "running"]
    job.finish()


@on_real
def test_gloo_ranks_with_loader_workers_survive_a_checkpoint_and_then_a_stop(machine):
    job = machine.gpu_job(workers=2)
    job.ranksnap("checkpoint")
    job.make_progress()
    job.stop_and_restore()
    job.finish()


@pytest.mark.gpu
@pytest.mark.parametrize("machine", ["real"], indirect=True)
def test_one_nccl_rank_with_loader_workers_survives_a_stop(machine):
    job = machine.gpu_job(ranks=1, backend="nccl", workers=2)
    job.stop_and_restore()
    job.finish()


@on_real
@pytest.mark.parametrize("owned", [True, False], ids=["owned", "staged"])
def test_the_job_outlives_an_agent_that_dies_while_its_gpus_are_held(machine, owned):
    job = machine.gpu_job(owned=owned)
    pids = list(machine.gpu_users())
    moves = {"--toggle": "checkpointed"} if owned else {"lock": "locked", "checkpoint": "checkpointed"}
    for action, state in moves.items():
        (machine.gates / action).touch()
        with machine.cluster.spawn("checkpoint", job.name) as command:
            wait_until(lambda state=state: all(machine.driver.state(pid) == state for pid in pids), state)
            machine.cluster.crash("agent")
            (machine.gates / action).unlink()
            job.make_progress()
            assert machine.states() == ["running", "running"]

            machine.cluster.ranksnap("up")
            output = command.communicate(timeout=120)
            assert command.returncode == 1, output
    job.finish()


@on_fake
def test_a_rank_that_polls_is_saved_and_restored_behind_its_gate(machine):
    job = machine.repeating_job("gpu_polling.py")
    job.stop_and_restore()
    job.finish()


@on_both
def test_without_owned_memory_an_exported_handle_is_refused_until_a_hook_releases_it(machine):
    job = Job(machine, 1, owned=False)
    job.start_each([JOBS / "gpu_puppet.py", job.folder])
    job.do("share = lambda: os.close(export(handles[-1])); handles = [create()]; share()")

    def fails(state):
        result = job.ranksnap("checkpoint", "--stop", check=False).json
        assert result["state"] == state, result
        assert "rank 0" in result["error"] and "NCCL_CUMEM_ENABLE=0" in result["error"]
        job.make_progress()

    fails("refused")
    job.do("from ranksnap import hooks; hooks.on_checkpoint(device.join)")
    fails("rolled_back")
    job.do("hooks.on_checkpoint(lambda: call('cuMemRelease', handles.pop()))")
    job.do("hooks.on_restore(lambda: (handles.append(create()), share()))")
    job.stop_and_restore()
    job.do("assert len(handles) == 1")
    job.finish()


@on_fake
def test_a_rank_without_the_gate_is_refused_unless_an_earlier_release_started_its_job(machine):
    job = Job(machine, 1)
    job.start(["env", "-u", "LD_PRELOAD", sys.executable, str(JOBS / "gpu_puppet.py"), str(job.folder)])
    result = job.ranksnap("checkpoint", check=False).json
    assert result["state"] == "refused" and "without ranksnap's gate" in result["error"]

    job.do("os.unlink(os.environ['RANKSNAP_CONTROL'] + '/gate.expected')")
    assert "an earlier release started it" in str(job.ranksnap("checkpoint", "--stop").json["warnings"])
    job.ranksnap("restore")
    job.finish()


@on_fake
def test_nccl_ranks_are_cut_stopped_and_restored(machine):
    job = Job(machine, 2)
    job.start_each([JOBS / "nccl_rank.py", job.folder, 2])
    job.ranksnap("checkpoint")
    job.stop_and_restore()
    job.finish()


@on_fake
def test_static_nccl_ranks_are_cut_and_then_restored_onto_each_others_gpus(machine):
    job, (first, second) = Job(machine, 2), GPUS[:2]
    job.environment["NCCL_RAS_ENABLE"] = "1"
    job.start_each([JOBS / "nccl_patterns.py", job.folder, 2, "static", "far_ahead"])
    assert "NCCL_RAS_ENABLE=1 can" in "".join(job.ranksnap("checkpoint", "--stop").json["warnings"])
    job.ranksnap("restore", "--gpu-map", f"{first}={second},{second}={first}")
    job.make_progress()
    assert [context.gpu for context in machine.fake.contexts()] == [second, first]


@on_fake
def test_nccl_ranks_that_share_a_gpu_are_refused_before_any_pause(machine):
    job = Job(machine, 3)
    job.start_each([JOBS / "nccl_rank.py", job.folder, 3])
    result = job.ranksnap("checkpoint", check=False).json
    assert result["state"] == "refused"
    assert "NCCL ranks that share" in result["error"]
    job.finish()


@on_fake
def test_hooks_run_in_order_and_one_that_raises_or_hangs_rolls_back(machine):
    job = Job(machine, 2)
    job.start_each([JOBS / "hooks_rank.py", job.folder])
    job.ranksnap("checkpoint", "--stop")
    job.ranksnap("restore")
    step = hook_log(job.folder, 0)[0][1]
    for rank in job.ranks:
        assert hook_log(job.folder, rank) == [(name, step) for name in ("flush", "close", "open", "greet")]

    for fault, words in (("raise", "close raised OSError"), ("hang", "close has not returned")):
        (job.folder / f"{fault}.close.1").touch()
        result = job.ranksnap("checkpoint", "--stop", check=False)
        assert (result.code, result.json["state"]) == (1, "rolled_back"), result
        assert "rank 1" in result.json["error"] and words in result.json["error"]
        job.make_progress()
        (job.folder / f"{fault}.close.1").unlink()
        wait_until(lambda: all(hook_log(job.folder, rank)[-1][0] == "greet" for rank in job.ranks))
    job.finish()


@on_fake
def test_a_job_finds_no_io_uring_unless_it_asks_for_it(machine):
    """torchrun opens one whatever the environment says."""
    code = "import ctypes as c; c.CDLL(None, use_errno=True).syscall(425, 0, 0); print(c.get_errno())"

    def error(**environment):
        run = ["run", "--job", f"ring-{secrets.token_hex(3)}", "--", sys.executable, "-c", code]
        return int(machine.cluster.ranksnap(*run, env=environment).stdout)

    assert error() == errno.ENOSYS
    assert error(RANKSNAP_IO_URING="1") == int(subprocess.check_output([sys.executable, "-c", code]))
