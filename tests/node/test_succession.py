"""A keeper is killed, and another takes its job over."""

import os
import signal

import pytest

from ranksnap.model.attempt import Attempt
from ranksnap.node.keeper.deputy import MOST_SUCCESSORS
from ranksnap.node.linux import processes, wire
from ranksnap.node.state.keeper_protocol import Request
from tests.cluster import wait_until
from tests.node.script import Script
from tests.node.test_lease import LIMITS
from tests.node.test_run import run


def test_run_keeps_the_streams_signals_and_exit_code_of_a_job_that_ends_between_two_keepers(lab, new_job):
    job = new_job()
    script = "trap 'echo signalled' USR1; echo ready; until read word; do :; done; echo $word >&2; exit 7"
    with lab.spawn(*run(lab, job, "sh", "-c", script)) as handle:
        try:
            assert handle.stdout.readline() == "ready\n"
            job.do("checkpoint", dry_run=True)
            job.kill_keeper("n1")
            handle.send_signal(signal.SIGUSR1)
            assert handle.stdout.readline() == "signalled\n"

            keeper = job.keeper("n1")
            (init,) = (child for child in keeper.parent().children() if child != keeper)
            keeper.suspend()  # so the news of the job's end is in a socket that it never reads
            threads = [thread.id for thread in keeper.threads()]
            wait_until(
                lambda: all(processes.state(thread) == "T" for thread in threads), "the keeper to stop"
            )
            handle.stdin.write("last\n")
            handle.stdin.flush()
            wait_until(lambda: not init.children(), "the job's end")
            keeper.kill()
            assert (handle.wait(60), handle.stderr.read()) == (7, "last\n")
        finally:
            handle.kill()
    assert job.exit_codes() == [7] and job.output() == "ready\nsignalled\nlast\n"


def test_a_successor_saves_the_job_with_its_temporary_files_and_a_restored_copy_gets_one_too(lab, new_job):
    before = "import tempfile; path = tempfile.mkdtemp(); open('path', 'w').write(path)"
    job = new_job(Script).start(before, "os.rmdir(path)")
    job.kill_keeper("n1")
    job.do("checkpoint", stop=True)
    lab.exec("n1", "rmdir", (job.folder / "path").read_text())
    job.do("restore")
    job.kill_keeper("n1")
    job.finish()


def test_requests_outlive_a_keeper_so_that_nobody_takes_the_job_for_gone(new_job):
    job = new_job(Script).start("")
    attempt = Attempt(job=job.name, operation="op", actor="test", position=0, limits=LIMITS)
    keeper, path = job.keeper("n1"), job.node_folder("n1") / "keeper.sock"
    large = Request(verb="renew", attempt=attempt, argument={"padding": " " * (1 << 20)}).model_dump_json()
    with wire.connect(path) as waiting, wire.connect(path) as cut_short, wire.connect(path) as last:
        wire.send(waiting, Request(verb="wait").model_dump_json().encode())
        cut_short.sendall(wire.HEADER.pack(wire.MESSAGE, len(large)) + large.encode()[:-1])
        wire.send(last, Request(verb="census").model_dump_json().encode())
        assert wire.receive(last)
        keeper.kill()
        assert "keeper died" in wire.receive(cut_short).json()["error"]
        job.do("checkpoint", dry_run=True)
        job.do("kill")
        assert wire.receive(waiting).json()["result"]["departure"]["body"]["reason"] == "killed"


@pytest.mark.parametrize("whom", ["successor", pytest.param("deputy", marks=pytest.mark.full)])
def test_sigterm_ends_the_job(new_job, whom):
    job = new_job(Script).start("")
    job.kill_keeper("n1")
    keeper = job.keeper("n1")
    deputy = keeper.parent()
    (deputy if whom == "deputy" else keeper).terminate()
    wait_until(lambda: job.api.job(job.name).state == "killed" and not deputy.is_running(), "the end")


def test_a_job_whose_keepers_keep_dying_is_ended_before_it_is_reported_lost(new_job):
    job = new_job(Script).start("")
    its_processes = processes.descendants(job.keeper("n1").pid)
    for _ in range(MOST_SUCCESSORS + 1):
        assert job.api.job(job.name).live
        job.kill_keeper("n1")
    wait_until(lambda: job.api.job(job.name).state == "lost")
    assert len(its_processes) == 3 and not any(map(processes.read_status, its_processes))


@pytest.mark.full
def test_a_keeper_goes_on_without_its_deputy(new_job):
    job = new_job(Script).start("")
    os.kill(job.keeper("n1").ppid(), signal.SIGKILL)
    job.do("checkpoint")
    job.finish()
