"""Every step of every operation, crossed with every fault. By default, four cases.

Each fault is arranged so that no race is left, and so each case has one right outcome.
"""

import itertools
import signal
from contextlib import nullcontext

import pytest

from ranksnap.node.linux import processes
from tests.cluster import wait_until
from tests.exchange import stalled
from tests.fakes.gpu import GPUS, HOLDER
from tests.workflows.rig import Independent
from tests.workflows.temporal_view import Workflow

pytestmark = pytest.mark.root

PAUSE = ("quiesce", "drain", "cuda-checkpoint", "dump")
STEPS = {
    # Up to the dump the two are one procedure, which is tried where a mistake would end the job.
    "checkpoint": ("dump", "resume", "upload", "rehearse", "commit", "bandwidth"),
    "stop": ("preflight", "stage", *PAUSE, "upload", "rehearse", "commit", "stop"),
    "restore": ("check-target", "fetch", "restore", "connect", "release", "bandwidth"),
}
OUTAGES = ("agent", "server", "temporal", "partition")
FAULTS = ("fails", "hangs", "cancelled", *OUTAGES, "rank", "keeper")
NO_RANK_YET = {("check-target", "rank"), ("fetch", "rank"), ("check-target", "keeper")}
DECIDED = ("commit", "stop", "bandwidth")
"""Once one of these has begun, no outage stops the operation."""
SAMPLE = {
    ("restore", "connect", "cancelled"),
    ("stop", "dump", "agent"),
    ("stop", "drain", "rank"),
    ("stop", "dump", "keeper"),
}


def cases():
    matrix = [
        (operation, step, fault)
        for operation, steps in STEPS.items()
        for fault, step in itertools.product(FAULTS, steps)
        if (step, fault) not in NO_RANK_YET
    ]
    assert set(matrix) > SAMPLE
    return [pytest.param(*case, marks=[] if case in SAMPLE else pytest.mark.full) for case in matrix]


def is_leased(operation, step):
    """Whether n2 has something left to undo when the step has done its work."""
    uploading = operation == "stop" and step in ("upload", "rehearse")
    return uploading or step in (*PAUSE, "fetch", "restore", "connect")


def provoke(rig, job, operation, step, fault):
    """Returns the operation's id, once the fault has struck and whatever it took away is back."""
    kind, options = ("checkpoint", {"stop": True}) if operation == "stop" else (operation, {})
    if (operation, step) == ("checkpoint", "bandwidth"):
        id = rig.hold(job, "commit")  # so that the trap misses the baseline
        reached = rig.trap(step, "fail" if fault == "fails" else "hold")
        (rig.traps / "server.commit").unlink()
    else:
        reached = rig.trap(step, "fail" if fault == "fails" else "hold")
        id = job.begin(kind, **options)
    wait_until(reached.exists, f"{operation} to reach {step}")
    if fault == "hangs":
        wait_until(lambda: list(rig.traps.glob("*.abandoned")), "the step's deadline")
    elif fault == "cancelled":
        job.api.cancel(id)
        Workflow(job, id).wait_until_cancelled()
    elif fault == "rank":
        rig.kill_rank(1)
    elif fault == "keeper":
        job.kill_keeper("n2", rig.keeper_folder(job))
    elif fault in OUTAGES:
        cause_outage(rig, Workflow(job, id), operation, step, fault)
    rig.release()
    return id


def cause_outage(rig, workflow, operation, step, fault):
    """It outlasts whatever could notice it: the nodes' leases, or else Temporal's patience with the step."""
    held = workflow.lone_activity()
    if fault == "partition":
        rig.partition()
    else:
        rig.cluster.crash("n2-agent" if fault == "agent" else fault)

    if not (is_leased(operation, step) or step in DECIDED or fault == "server"):
        with stalled(rig.cluster, "n2") if fault == "temporal" else nullcontext():
            if fault == "temporal":
                rig.cluster.services.start("temporal")
            workflow.wait_until_given_up(held)
    if step not in ("upload", "rehearse"):  # a keeper finishes its own step before it undoes anything
        rig.release()
    copy_must_go = operation == "restore" and is_leased(operation, step)
    wait_until(lambda: not rig.processes() if copy_must_go else rig.holds_nothing(), "the nodes to let go")
    rig.release()
    rig.heal()


def assert_told(job, result, step, fault):
    events = job.events(result.id)
    assert (events[0].type, events[0].actor) == ("operation_requested", "admin")
    assert [event.body.outcome for event in events if event.type == "operation_finished"] == [result.state]
    made = [event for event in events if event.type == "checkpoint_committed"]
    whole = result.state == "succeeded" or (fault == "rank" and step in ("dump", "resume"))
    assert len(made) == (result.kind == "checkpoint" and whole)
    assert bool(result.error) == (result.state != "succeeded")
    if fault == "fails" and step != "stop":
        assert any(s.state == "failed" and s.note == "an injected fault" for s in result.steps)
    if fault == "hangs" and result.error:
        assert f"{step} failed on n2: it did not finish by its deadline" in result.error


def expected_state(operation, step, fault):
    undone = "refused" if step in ("preflight", "check-target") else "rolled_back"
    if step in ("bandwidth", "stop") or (step == "commit" and fault != "fails"):
        return "succeeded"
    match fault:
        case "cancelled":
            return "rolled_back"
        case "hangs" if step in ("upload", "rehearse", "fetch"):  # a transfer is tried again
            return "succeeded"
        case "keeper" if step in ("upload", "rehearse"):  # the dump has passed the barrier
            return "succeeded"
        case "server" if not is_leased(operation, step):  # Temporal keeps the answer for the next one
            return "succeeded"
    return undone


@pytest.mark.parametrize(("operation", "step", "fault"), cases())
def test_a_fault_never_costs_the_job(rig, operation, step, fault):
    job = rig.start(Independent if fault == "rank" else None)
    if operation == "restore":
        job.do("checkpoint", stop=True)

    resumed = rig.gpu.calls(1).count("unlock")
    result = job.outcome(provoke(rig, job, operation, step, fault))

    if (operation, fault, result.state) == ("stop", "keeper", "succeeded"):
        assert rig.gpu.calls(1).count("unlock") == resumed, "the job came back to life"
    assert_told(job, result, step, fault)
    if fault == "rank":
        assert_others_released(rig, job, result, operation, step)
        return
    assert result.state == expected_state(operation, step, fault), result.error
    if (operation, result.state == "succeeded") in (("stop", True), ("restore", False)):
        assert rig.gpu.states() == []
        rig.assert_tidy(job)
        job.do("restore")
    rig.assert_unharmed(job)


def assert_others_released(rig, job, result, operation, step):
    """A rank that dies once its image is whole is in the checkpoint. Before that, the result names it."""
    if operation == "restore" and step != "bandwidth":
        assert result.state == "rolled_back" and "n2" in result.error, result.error
    elif step in ("upload", "rehearse", "commit", "stop", "bandwidth") or (operation, step) == (
        "stop",
        "dump",
    ):
        assert result.state == "succeeded", result.error
    else:
        assert result.state == "failed" and "n2" in result.error, result.error
    rig.assert_tidy(job)
    if (operation, result.state == "succeeded") in (("stop", True), ("restore", False)):
        assert rig.gpu.states() == []
        job.do("restore")
        rig.assert_unharmed(job)
    else:
        assert rig.gpu.states() == ["running"]
        job.finish_alone()


def kill_holders(rig):
    holders = wait_until(rig.gpu.holders, "a holder")
    processes.send_signal(holders, signal.SIGKILL)
    wait_until(lambda: not set(holders) & set(rig.gpu.holders()), "the holders' end")
    rig.gpu.clear()
    rig.release()


@pytest.mark.full
@pytest.mark.parametrize("step", ["quiesce", "drain"])
def test_holders_that_die_before_their_copy_are_replaced(rig, step):
    job = rig.start()
    id = rig.hold(job, step, stop=True)
    kill_holders(rig)
    assert (result := job.outcome(id)).state == "succeeded", result.error
    assert "a holder has died" in str(result.warnings)
    job.do("restore")
    rig.assert_unharmed(job)


@pytest.mark.parametrize(
    ("stop", "step"),
    [
        (True, "dump"),
        pytest.param(True, "cuda-checkpoint", marks=pytest.mark.full),
        pytest.param(False, "dump", marks=pytest.mark.full),
        pytest.param(False, "resume", marks=pytest.mark.full),
    ],
)
def test_holders_that_die_in_mid_copy_cost_only_the_checkpoint(rig, stop, step):
    job = rig.start()
    id = rig.hold(job, "drain", stop=stop)
    rig.gpu.inject("copy", HOLDER, "hang")
    reached = rig.trap(step, "hold")
    (rig.traps / "n2.drain").unlink()
    wait_until(lambda: reached.exists() and rig.gpu.reached("copy", HOLDER), f"a copy beside {step}")
    kill_holders(rig)
    assert (result := job.outcome(id)).state == "rolled_back" and "holder" in result.error, result.error
    rig.assert_unharmed(job)


@pytest.mark.full
def test_holders_that_die_in_a_restore_leave_nothing_on_the_gpu(rig):
    job = rig.start()
    job.do("checkpoint", stop=True)
    assert not any(map(rig.gpu.used_bytes, GPUS[:2]))
    rig.gpu.inject("copy", HOLDER, "hang")
    id = job.begin("restore")
    wait_until(lambda: len(rig.gpu.holders()) == 2 and rig.gpu.reached("copy", HOLDER), "the copies")
    kill_holders(rig)
    assert (result := job.outcome(id)).state == "rolled_back" and "holder" in result.error, result.error
    assert not any(map(rig.gpu.used_bytes, GPUS[:2]))
    job.do("restore")
    rig.assert_unharmed(job)
