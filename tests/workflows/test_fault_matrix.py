"""Every step of every operation, crossed with every fault. By default, a sample that has each of both."""

import itertools
import random

import pytest

from tests.cluster import wait_until
from tests.workflows.rig import Independent

pytestmark = pytest.mark.root

PAUSE = ("quiesce", "drain", "cuda-checkpoint", "dump")
STEPS = {
    "checkpoint": ("preflight", "stage", *PAUSE, "resume", "upload", "rehearse", "commit", "bandwidth"),
    "stop": ("preflight", "stage", *PAUSE, "upload", "rehearse", "commit", "stop"),
    "restore": ("check-target", "fetch", "restore", "connect", "release", "bandwidth"),
}
FAULTS = ("fails", "hangs", "cancelled", "agent", "server", "temporal", "partition", "rank")
NO_RANK_YET = {("check-target", "rank"), ("fetch", "rank")}


def cases():
    matrix = [
        (operation, step, fault)
        for operation, steps in STEPS.items()
        for step, fault in itertools.product(steps, FAULTS)
        if (step, fault) not in NO_RANK_YET
    ]
    shuffled = random.Random(4).sample(matrix, len(matrix))
    sample, faults = {}, itertools.cycle(FAULTS)
    for step in dict.fromkeys(step for _, step, _ in shuffled):
        fault = next(fault for fault in faults if (step, fault) not in NO_RANK_YET)
        sample[step] = next(case for case in shuffled if case[1:] == (step, fault))
    full = [pytest.mark.full]
    return [pytest.param(*case, marks=[] if case in sample.values() else full) for case in matrix]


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
    elif fault == "partition":
        rig.partition()
    elif fault == "rank":
        rig.kill_rank(1)
    elif fault != "fails":
        rig.cluster.crash("n2-agent" if fault == "agent" else fault)
    rig.release()
    if fault in ("agent", "server", "temporal", "partition"):
        wait_until(rig.holds_nothing, "the nodes to let go by themselves", timeout=30)
        rig.heal()
    return id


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


def expected_states(operation, step, fault):
    if step in ("bandwidth", "stop"):
        return {"succeeded"}
    undone = "refused" if step in ("preflight", "check-target") else "rolled_back"
    if fault == "fails":
        return {undone}
    if fault == "hangs":
        return {
            "succeeded" if step in ("upload", "rehearse", "commit") else undone,
            *(["succeeded"] * (step == "fetch")),
        }
    if fault == "cancelled":
        return {"succeeded"} if step == "commit" else {"rolled_back", *(["succeeded"] * (step == "release"))}
    if step in PAUSE[:-1] or (step == "dump" and operation == "stop"):
        return {"rolled_back"}
    return {undone, "succeeded"}


@pytest.mark.parametrize(("operation", "step", "fault"), cases())
def test_a_fault_never_costs_the_job(rig, operation, step, fault):
    job = rig.start(Independent if fault == "rank" else None)
    if operation == "restore":
        job.do("checkpoint", stop=True)

    result = job.outcome(provoke(rig, job, operation, step, fault))

    assert_told(job, result, step, fault)
    if fault == "rank":
        assert_others_released(rig, job, result, operation, step)
        return
    assert result.state in expected_states(operation, step, fault), result.error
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
        assert result.state in ("failed", "refused") and "n2" in result.error, result.error
    rig.assert_tidy(job)
    if (operation, result.state == "succeeded") in (("stop", True), ("restore", False)):
        assert rig.gpu.states() == []
        job.do("restore")
        rig.assert_unharmed(job)
    else:
        assert rig.gpu.states() == ["running"]
        job.finish_alone()
