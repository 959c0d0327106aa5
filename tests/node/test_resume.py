"""`run --restore`."""

import os
import signal

import pytest

from ranksnap.node.linux import cgroups
from tests import cgroup
from tests.node.steady import Steady, ending

TWO = ("--nodes", 2, "--restore", "--checkpoint-on", "TERM")


def stopped(job):
    runs = [
        job.run(node, part, *TWO, "--node-index", i)
        for i, (node, part) in enumerate([("n1", "a"), ("n2", "b")])
    ]
    job.advance("a", "b")
    for run in runs:
        run.send_signal(signal.SIGTERM)
    assert [ending(run)[0] for run in runs] == [75, 75]
    (saved,) = job.operations()
    assert (saved.kind, saved.state, saved.actor) == ("checkpoint", "succeeded", "root")
    return saved.id


def test_new_runs_take_over_a_job_that_a_signal_stopped_and_once_it_has_finished_they_start_afresh(new_job):
    job = new_job(Steady)
    checkpoint = stopped(job)

    # By name n2 would keep its image, and by order n3 would get the second.
    first = job.run("n3", "new", *TWO, before=["env", "JOB_COMPLETION_INDEX=1"])
    second = job.run("n2", "new", *TWO, "--node-index", 0)
    job.advance("a", "b")
    job.end(7)
    ends = ending(first), ending(second)
    assert [end[:2] for end in ends] == [(7, job.result("b")), (7, job.result("a"))]
    assert all(checkpoint in end[2] for end in ends) and not job.lines("starts", "new")

    # A failure is no reason to start afresh. Success is.
    job.end(0)
    assert [ending(run)[0] for run in [job.run(node, "new", *TWO) for node in ("n1", "n2")]] == [0, 0]
    assert not job.lines("starts", "new")
    job.end(1)
    code, _, errors = ending(job.run("n1", "new", "--restore"))
    assert code == 1 and f"has finished since checkpoint {checkpoint}" in errors
    code, _, errors = ending(job.run("n1", "new", "--restore"))
    assert code == 1 and f"has been started again since checkpoint {checkpoint}" in errors
    assert job.lines("starts", "new") == ["start"] * 2


def test_a_restored_job_has_the_new_runs_input_signals_and_cgroup_and_dies_with_it(new_job):
    job = new_job(Steady)
    job.run("n1", "a")
    job.advance("a")
    job.do("checkpoint", stop=True)
    group = next(f for f in cgroups.folders(os.getpid()) if (f / "cgroup.controllers").exists()) / job.name
    group.mkdir()
    try:
        enter = ["sh", "-c", f'echo 0 > {group}/cgroup.procs; exec "$@"', "sh"]
        run = job.run("n4", "new", "--restore", before=enter)
        job.advance("a")
        job.operations()
        print("hello", file=run.stdin, flush=True)
        run.send_signal(signal.SIGUSR2)
        part, said, inside = run.stdout.readline().split()
    finally:
        job.runs[-1].kill()
        cgroup.remove(group)  # which fails if the job outlives its `run`
    assert (part, said, inside.rpartition("/")[2]) == ("a", "hello", job.name)


@pytest.mark.full
def test_a_restore_that_cannot_be_done_says_why_and_never_starts_afresh(new_job):
    job = new_job(Steady)
    stopped(job)

    code, _, errors = ending(job.run("n1", "new", "--restore"))
    assert code == 1 and "has 2 nodes, not 1" in errors
    code, _, errors = ending(job.run("n1", "new", *TWO, "--wait", "1s"))
    assert code == 1 and "1 of the 2 nodes" in errors and "(n1)" in errors

    alone = job.run("n3", "new", *TWO)
    assert "resumes" in alone.stderr.readline() and "waiting for 1 more" in alone.stderr.readline()
    alone.send_signal(signal.SIGTERM)
    assert ending(alone)[0] == 75

    # The working folder is missed only by CRIU, when each run has been handed to a keeper.
    away = job.folder.rename(job.folder.with_suffix(".away"))
    command = ["ranksnap", "run", "--job", job.name, *TWO, "--", "true"]
    runs = [job.cluster.spawn("lab", "exec", node, "--", *command) for node in ("n1", "n2")]
    for code, _, errors in map(ending, runs):
        assert code == 1 and "did not succeed" in errors and "has not started" in errors
    away.rename(job.folder)

    # Detached, they can come one after the other, as they do at a first start.
    for node in ("n4", "n1"):
        assert ending(job.run(node, "new", "--nodes", 2, "--restore", "--detach"))[0] == 0
    job.advance("a", "b")
    assert not job.lines("starts", "new")


@pytest.mark.full
def test_a_job_that_still_runs_is_not_started_a_second_time(new_job):
    job = new_job(Steady)
    job.run("n1", "a", "--restore")
    job.advance("a")
    code, _, errors = ending(job.run("n2", "new", "--restore"))
    assert code == 1 and "still running on n1" in errors and not job.lines("starts", "new")
