"""Particular failures: what is undone, in which order, and what the operator is told."""

import re
import time

import pytest

from tests.cluster import wait_until
from tests.workflows.rig import LEASE_SECONDS, Independent
from tests.workflows.temporal_view import Workflow

pytestmark = pytest.mark.root

UNDONE = ("stage", "quiesce", "drain", "cuda-checkpoint", "dump", "upload")


def undos(job, result, node):
    return [e.body.step for e in job.events(result.id) if e.type == "step_undone" and e.body.node == node]


def test_a_failure_at_each_step_is_undone_in_reverse_on_every_node(rig):
    job = rig.start()
    for step in ("preflight", *UNDONE, "commit"):
        rig.trap(step, "fail")
        result = job.attempt("checkpoint", stop=True)
        rig.release()

        assert result.state == ("refused" if step == "preflight" else "rolled_back")
        assert result.error.startswith(f"{step} failed") and result.error.endswith("an injected fault")
        begun = UNDONE if step == "commit" else UNDONE[: UNDONE.index(step) + 1] if step in UNDONE else ()
        assert undos(job, result, "n1") == undos(job, result, "n2") == list(reversed(begun))
        assert rig.gpu.states() == ["running", "running"]
        job.advance()
    rig.assert_unharmed(job)


def test_a_failure_at_each_step_of_a_restore_leaves_nothing_running(rig):
    job = rig.start()
    job.do("checkpoint", stop=True)
    for step in ("check-target", "fetch", "restore", "connect", "release"):
        rig.trap(step, "fail")
        result = job.attempt("restore")
        rig.release()

        assert result.state == ("refused" if step == "check-target" else "rolled_back")
        assert undos(job, result, "n1") == undos(job, result, "n2") == ["fetch"] * (step != "check-target")
        assert rig.gpu.states() == []
    job.do("restore")
    rig.assert_unharmed(job)


@pytest.mark.full
def test_a_lock_that_times_out_on_one_rank_is_tried_again_and_then_named(rig, monkeypatch):
    monkeypatch.setitem(rig.cluster.env, "RANKSNAP_OWN_GPU_MEMORY", "false")  # or the gate alone would wait
    job = rig.start()
    rig.gpu.inject("lock", 1, "timeout")
    locks = rig.gpu.calls(1).count("lock")
    result = job.attempt("checkpoint")
    assert result.state == "rolled_back"
    # The lock gets what closing the gate has left of the second.
    assert "rank 1" in result.error and re.search(r"did not end within (1|0\.\d) s", result.error)
    assert rig.gpu.calls(1).count("lock") == locks + 4
    rig.gpu.clear()
    rig.assert_unharmed(job)


@pytest.mark.full
def test_a_lock_that_kills_its_rank_ends_in_code_3_with_the_other_released(rig):
    job = rig.start(Independent)
    rig.gpu.inject("lock", 1, "kill")
    result = rig.cluster.ranksnap("checkpoint", job.name, "--json", check=False)
    assert (result.code, result.json["state"]) == (3, "failed")
    assert "rank 1 (pid" in result.json["error"] and "on n2" in result.json["error"]
    job.finish_alone()


@pytest.mark.full
def test_a_gpu_call_that_never_returns_ends_in_code_3_with_the_other_released(rig):
    job = rig.start(Independent)
    rig.gpu.inject("checkpoint", 1, "hang")
    result = rig.cluster.ranksnap("checkpoint", job.name, "--json", check=False)
    assert (result.code, result.json["state"]) == (3, "failed")
    assert "rank 1 (pid" in result.json["error"] and "hangs" in result.json["error"]
    assert rig.gpu.states() == ["running", "locked"]

    rig.gpu.clear()  # should the call return after all, the keeper brings the rank back
    rig.assert_unharmed(job)


def test_a_cancel_in_mid_dump_lets_criu_finish(rig):
    job = rig.start()
    id = rig.hold(job, "mid-dump", stop=True)
    job.api.cancel(id)
    wait_until(lambda: rig.gpu.states() == ["running", "checkpointed"], "n1 to be rolled back meanwhile")
    rig.release()
    result = job.outcome(id)
    assert (result.state, result.error) == ("rolled_back", "the operation was cancelled")
    assert [s.state for s in result.steps if (s.step, s.node) == ("dump", "n2")] == ["completed", "undone"]
    rig.assert_unharmed(job)


@pytest.mark.full
def test_a_cancel_at_the_instant_that_a_step_completes_is_not_lost(rig):
    job = rig.start()
    for step in ("quiesce", "drain") * 3:
        id = rig.hold(job, step, stop=True)
        rig.release()
        job.api.cancel(id)
        assert job.outcome(id).state == "rolled_back"
    rig.assert_unharmed(job)


@pytest.mark.full
def test_a_node_whose_lease_runs_out_as_the_manifest_commits_is_still_stopped(rig):
    job = rig.start(Independent)  # or n2's rank would end by itself, for want of its peer
    id = rig.hold(job, "commit", stop=True)
    rig.cluster.crash("n2-agent")
    wait_until(lambda: rig.gpu.states() == ["checkpointed", "running"], "n2 to resume by itself")
    rig.release()
    wait_until(lambda: rig.gpu.states() == ["running"], "n1 to be stopped")
    rig.heal()
    assert job.outcome(id).state == "succeeded"
    assert rig.gpu.states() == []
    job.do("restore")
    rig.assert_unharmed(job)


def test_a_lease_is_renewed_for_as_long_as_a_step_takes(rig):
    job = rig.start()
    id = rig.hold(job, "dump")
    held = time.monotonic()
    wait_until(lambda: time.monotonic() - held > 1.3 * LEASE_SECONDS or rig.gpu.states()[0] == "running")
    assert {rank.pid for rank in rig.gpu.contexts()} < set(rig.stopped_processes())
    rig.release()
    assert job.outcome(id).state == "succeeded"
    job.finish()


def test_max_pause_lets_the_job_go_on(rig):
    job = rig.start()
    id = rig.hold(job, "quiesce", stop=True, max_pause_seconds=1)
    log = rig.cluster.home / "nodes/n1/jobs" / job.api.job(job.name).keepers["n1"] / "keeper.log"
    wait_until(lambda: "because the pause reached --max-pause" in log.read_text(), "n1 to let go")
    rig.release()
    result = job.outcome(id)
    assert result.state == "rolled_back" and "--max-pause (1 s)" in result.error
    rig.assert_unharmed(job)


@pytest.mark.full
def test_a_disk_that_is_too_small_is_refused_and_one_that_fills_rolls_back(rig):
    job = rig.start()
    images = rig.cluster.home / "nodes/n2/images"
    images.mkdir(exist_ok=True)
    rig.inside("n2", "mount", "-t", "tmpfs", "-o", "size=1m", "small", images)
    try:
        refused = job.attempt("checkpoint")
        rig.inside("n2", "mount", "-o", "remount,size=200m", images)
        results = []
        for taken in ("195m", "199m"):  # with room for all but the pages, and with less
            id = rig.hold(job, "cuda-checkpoint")
            rig.inside("n2", "fallocate", "--length", taken, images.joinpath("filler"))
            rig.release()
            results.append(job.outcome(id))
            rig.inside("n2", "rm", images.joinpath("filler"))
    finally:
        rig.inside("n2", "umount", "--lazy", images)
    assert refused.state == "refused" and "n2 has 1 MiB free" in refused.error
    assert [result.state for result in results] == ["rolled_back"] * 2
    assert ".img: No space left on device" in results[0].error
    assert results[1].error.startswith("dump failed on n2: ")
    rig.assert_unharmed(job)


@pytest.mark.parametrize("outage", [0, pytest.param(60, marks=pytest.mark.full)])
def test_a_rollback_needs_no_postgresql_and_is_recorded_when_it_is_back(rig, outage):
    job = rig.start()
    id = rig.hold(job, "drain", stop=True)
    rig.trap("dump", "fail")
    rig.cluster.crash("postgres")
    down = time.monotonic()
    (rig.traps / "n2.drain").unlink()
    job.advance()
    wait_until(lambda: time.monotonic() - down > outage and rig.holds_nothing(), timeout=outage + 30)
    rig.heal()
    result = job.outcome(id)
    assert result.state == "rolled_back"
    assert undos(job, result, "n2") == list(reversed(UNDONE[:-1]))
    rig.assert_unharmed(job)


@pytest.mark.full
def test_an_upload_waits_a_minute_for_a_store_that_is_away_while_the_job_runs(rig):
    outage = 60
    job = rig.start()
    store = rig.cluster.home / "store"
    store.mkdir(exist_ok=True)
    id = rig.hold(job, "dump")
    rig.inside("n2", "mount", "-t", "tmpfs", "-o", "ro", "away", store)
    try:
        down = time.monotonic()
        rig.release()
        job.advance()
        wait_until(lambda: time.monotonic() - down > outage, timeout=outage + 30)
        assert job.api.operation(id).state == "running"
    finally:
        rig.inside("n2", "umount", "--lazy", store)
    assert job.outcome(id).state == "succeeded"
    rig.assert_unharmed(job)


@pytest.mark.full
def test_a_chunk_that_is_truncated_altered_or_missing_never_reaches_criu(rig):
    job = rig.start()
    saved = job.do("checkpoint", stop=True)
    pack = max(rig.cluster.home.glob(f"store/packs/{saved.id}/*"), key=lambda file: file.stat().st_size)
    whole = pack.read_bytes()
    for damaged in (whole[: len(whole) // 2], bytes(byte ^ 1 for byte in whole), None):
        pack.unlink() if damaged is None else pack.write_bytes(damaged)
        result = job.attempt("restore")
        assert result.state == "rolled_back" and "chunk" in result.error, result.error
        assert "restore" not in [step.step for step in result.steps]
    pack.write_bytes(whole)
    job.do("restore")
    rig.assert_unharmed(job)


@pytest.mark.full
def test_a_rank_that_never_comes_back_from_a_restore_takes_the_whole_copy_with_it(rig):
    job = rig.start()
    job.do("checkpoint", stop=True)
    rig.gpu.inject("restore", 1, "hang")
    result = job.attempt("restore")
    assert result.state == "rolled_back" and "rank 1 (pid" in result.error
    assert rig.gpu.states() == []
    rig.gpu.clear()
    job.do("restore")
    rig.assert_unharmed(job)


def test_a_migration_whose_restore_fails_brings_the_job_back_where_it_was(rig):
    job = rig.start()
    rig.trap("restore", "fail")
    result = job.attempt("migrate", node_map={"n1": "n2", "n2": "n1"})
    assert result.state == "rolled_back" and "on the nodes that it came from" in result.error
    assert [member.node for member in job.api.job(job.name).live] == ["n1", "n2"]
    rig.assert_unharmed(job)


@pytest.mark.full
@pytest.mark.full
def test_a_terminated_workflow_is_caught_by_the_leases_and_closed_in_the_ledger(rig):
    job = rig.start()
    id = rig.hold(job, "dump")
    Workflow(job, id).terminate()
    rig.release()
    job.advance()
    assert "terminated" in job.outcome(id).error
    rig.assert_unharmed(job)


@pytest.mark.full
def test_a_second_operation_on_a_busy_job_is_refused_in_one_line(rig):
    job = rig.start()
    id = rig.hold(job, "bandwidth")
    result = rig.cluster.ranksnap("checkpoint", job.name, check=False)
    rig.release()
    assert result.code == 1 and result.stdout == ""
    assert len(result.stderr.splitlines()) == 1 and id in result.stderr, result
    assert job.outcome(id).state == "succeeded"
    job.finish()


@pytest.mark.full
@pytest.mark.parametrize("daemon", ["n2-agent", "temporal"])
def test_an_upload_outlasts_a_restart_that_is_shorter_than_a_lease(rig, daemon):
    with rig.cluster.server_with(lease_seconds=40):
        job = rig.start()
        id = rig.hold(job, "upload")
        rig.cluster.crash(daemon)
        rig.release()
        rig.heal()
        assert (result := job.outcome(id)).state == "succeeded", result.error
    rig.assert_unharmed(job)
