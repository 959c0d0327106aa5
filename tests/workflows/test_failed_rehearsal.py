"""What becomes of a checkpoint whose image does not restore, or cannot be tried."""

import os
import signal

import pytest

from ranksnap.lab.daemon import Daemon
from ranksnap.node.linux import processes
from tests.node.script import Script

pytestmark = pytest.mark.root


def criu_folder(rig, job, id):
    return rig.cluster.home / f"nodes/n2/images/{id}.{job.name}/criu"


def spoilt(rig, job, spoil, stop):
    id = rig.hold(job, "dump", stop=stop)
    spoil(criu_folder(rig, job, id))
    rig.release()
    result = job.outcome(id)
    assert result.state == "rolled_back"
    assert result.error.startswith("rehearse failed on n2: the image would not restore: ")
    job.advance()
    return result


def test_an_image_that_does_not_restore_is_never_committed_and_the_job_goes_on(rig):
    job = rig.start()

    result = spoilt(rig, job, lambda folder: next(folder.glob("utsns-*")).unlink(), stop=True)
    assert "criu restore failed" in result.error and "Error (criu/" in rig.cluster.logs(result.id)

    def cut_short(folder):
        """Leaves out the last stretch of a file that is yet to be written from the pool."""
        largest = max(folder.glob("pages-*.pooled"), key=os.path.getsize)
        os.truncate(largest, largest.stat().st_size - 16)

    assert "bytes, and should have" in spoilt(rig, job, cut_short, stop=False).error
    assert list(job.api.checkpoints(job.name)) == []
    rig.assert_tidy(job)
    job.finish()


@pytest.mark.full
def test_a_rehearsal_that_never_ends_is_given_up_once(rig):
    job = rig.start()
    (fork_server,) = processes.children(Daemon(rig.cluster.home, "n2-agent").pid)
    try:
        result = spoilt(rig, job, lambda _: os.kill(fork_server, signal.SIGSTOP), stop=True)
    finally:
        os.kill(fork_server, signal.SIGCONT)
    assert "did not finish within" in result.error
    rig.assert_unharmed(job)


def test_an_image_that_the_node_has_no_memory_for_is_committed_and_says_so(rig):
    job = rig.start()
    id = rig.hold(job, "dump")
    with open(criu_folder(rig, job, id) / "ghost-file-999.img", "wb") as holes:
        holes.truncate(os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"))
    rig.release()

    result = job.outcome(id)
    assert result.state == "succeeded", result.error
    assert {s.node: s.state for s in result.steps if s.step == "rehearse"} == {
        "n1": "completed",
        "n2": "skipped",
    }
    assert any("not rehearsed on n2: it needs" in warning for warning in result.warnings)
    assert [saved.rehearsed for saved in job.api.checkpoints(job.name)] == [False]


@pytest.mark.full
def test_a_setting_turns_rehearsals_off(new_cluster):
    job = Script(new_cluster(rehearse="false").up("--nodes", 1)).start("")
    assert "rehearse" not in [step.step for step in job.do("checkpoint", stop=True).steps]
    assert [saved.rehearsed for saved in job.api.checkpoints(job.name)] == [False]
    job.clean_up()
