"""A restore streams GPU memory from the store to the holders while CRIU runs."""

import os
import signal

import pytest

from ranksnap.node.linux import processes
from ranksnap.storage import _tree
from tests.cluster import wait_until
from tests.fakes.gpu import GPUS, HOLDER

pytestmark = pytest.mark.root


@pytest.fixture
def job(rig):
    started = rig.start()
    started.saved = started.do("checkpoint", stop=True).id
    return started


def in_mid_stream(rig, job):
    """Starts a restore, and returns its id once CRIU and the driver are done and no page has arrived."""
    rig.gpu.inject("copy", HOLDER, "hang")
    id = job.begin("restore")
    wait_until(lambda: rig.gpu.reached("copy", HOLDER) and rig.gpu.states() == ["running"] * 2, "the ranks")
    return id


def holder_on_n2(rig):
    return next((pid for pid in rig.gpu.holders() if b"/n2/" in processes.read(pid, "cmdline")), None)


def assert_gone(rig, job):
    wait_until(lambda: not (rig.processes() or rig.gpu.holders()), "the copy to go")
    wait_until(lambda: not any(map(rig.gpu.used_bytes, GPUS[:2])), "the GPUs to be free")
    rig.assert_tidy(job)


def assert_restores(job):
    job.do("restore")
    job.advance()
    job.finish()


def test_ranks_are_restored_beside_the_stream_and_wait_for_it_and_no_page_is_in_a_file(rig, job):
    steps = [job.steps(rank) for rank in (0, 1)]
    id = in_mid_stream(rig, job)
    files = rig.inside("n2", "find", rig.cluster.home / "nodes/n2/images")
    assert "gpu-memory/0.map" in files and ".pages" not in files
    assert job.api.operation(id).state == "running" and steps == [job.steps(rank) for rank in (0, 1)]
    rig.gpu.clear()
    assert (result := job.outcome(id)).state == "succeeded", result.error
    job.advance()
    job.finish()


@pytest.mark.full
@pytest.mark.parametrize(
    ("victim", "told"),
    [
        ("holder", "has died"),
        ("keeper", "the job was lost on n2"),
        ("agent", "the agent on n2 does not answer"),
        ("stream", "an injected fault"),
    ],
)
def test_a_death_in_mid_stream_leaves_no_copy_and_frees_the_gpus(rig, job, victim, told):
    id = in_mid_stream(rig, job)
    holder = holder_on_n2(rig)
    if victim == "agent":
        rig.cluster.crash("n2-agent")
    elif victim == "stream":
        rig.trap("mid-stream", "fail")
    else:
        os.kill(holder if victim == "holder" else int(processes.read_status(holder)["PPid"]), signal.SIGKILL)
    rig.gpu.clear()
    wait_until(lambda: not rig.processes(), "the copy to go")
    rig.heal()

    result = job.outcome(id)
    assert result.state == "rolled_back" and told in result.error, result.error
    assert_gone(rig, job)
    assert_restores(job)


@pytest.mark.full
def test_a_holder_that_fails_ends_a_fetch_with_its_own_reason(rig, job):
    rig.gpu.inject("create", HOLDER, "fail")
    result = job.attempt("restore")
    assert result.state == "rolled_back" and "cuMemCreate" in result.error, result.error
    rig.gpu.clear()
    assert_gone(rig, job)


@pytest.mark.full
def test_a_damaged_page_is_named_by_a_restore_and_by_verify(rig, job):
    store = rig.cluster.home / "store"
    offer = next(store.glob(f"checkpoints/{job.saved}/offers/*")).name.rpartition("-")[2]
    index = _tree.decode((store / "trees" / offer).read_bytes(), offer)
    extent = index.only(["gpu-memory/0.pages"]).extents[0]
    sound = (pack := store / index.packs[extent["pack"]][0]).read_bytes()
    at = extent["start"] + extent["stored"] // 2
    altered = sound[:at] + bytes([sound[at] ^ 1]) + sound[at + 1 :]
    pack.write_bytes(altered)

    told = "of gpu-memory/0.pages is altered in the store"
    result = job.attempt("restore")
    assert result.state == "rolled_back" and told in result.error, result.error
    assert_gone(rig, job)
    pack.write_bytes(sound)
    for mark in store.glob("damaged/*/*"):
        mark.unlink()
    assert rig.cluster.ranksnap("verify", job.saved).code == 0
    pack.write_bytes(altered)
    assert told in str(rig.cluster.ranksnap("verify", job.saved, "--json", check=False))
    pack.write_bytes(sound)


@pytest.mark.full
def test_a_fetch_that_is_tried_again_streams_anew(rig, job):
    failed = rig.trap("chunk", "fail")
    assert_restores(job)
    assert failed.exists()


@pytest.mark.full
def test_a_signal_calls_a_waiting_run_off_during_the_stream(rig, job):
    rig.trap("chunk", "hold")
    command = ["ranksnap", "run", "--job", job.name, "--nodes", 2, "--restore", "--checkpoint-on", "term"]
    runs = [rig.cluster.spawn("lab", "exec", node, "--", *command, "--", "false") for node in ("n1", "n2")]
    try:
        wait_until(lambda: holder_on_n2(rig), "the holder")
        runs[1].send_signal(signal.SIGTERM)
        assert runs[1].wait(60) == os.EX_TEMPFAIL
        assert "has gone" in runs[0].communicate(timeout=60)[1]
    finally:
        for run in runs:
            run.kill()
            run.communicate()
    rig.release()
    assert_gone(rig, job)
