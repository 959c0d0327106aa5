"""`ranksnap run` as the handle on a job."""

import json
import os
import resource
import select
import shutil
import signal
import socket
import subprocess
import sys
from contextlib import ExitStack, chdir, contextmanager

import pytest

from ranksnap.lab.daemon import Daemon
from ranksnap.lab.processes import holds_within
from ranksnap.model.errors import Refused
from ranksnap.node.linux import cgroups, processes, syscalls, wire
from ranksnap.node.linux.caller import identify, opened_mounts
from tests import cgroup
from tests.cluster import wait_until


def run(lab, job, *command, node="n1", before=()):
    return ("lab", "exec", node, "--", *before, "ranksnap", "run", "--job", job.name, "--", *command)


def test_streams_arguments_and_the_exit_code_pass_through(lab, new_job):
    script = (
        'tr a-z A-Z; printf %s "$1" | od -An -tx1 >/dev/stderr; env | grep -c -e UCX_TLS -e TOKEN=; exit 7'
    )
    job = new_job()
    command = run(
        lab, job, "sh", "-c", script, "sh", os.fsdecode(b"\xff $x"), before=["env", "-i", *kept(lab)]
    )
    result = lab.ranksnap(*command, stdin="hello\n", check=False)
    assert (result.code, result.stdout, result.stderr.split()) == (7, "HELLO\n0\n", ["ff", "20", "24", "78"])
    assert job.api.job(job.name).members[0].exit_code == 7
    assert "HELLO" in lab.logs(job.name)


@contextmanager
def connect(lab, node):
    """The agent serves only its own network namespace, so this process is in it until the block ends."""
    with open("/proc/self/ns/net") as ours, open(f"/proc/{Daemon(lab.home, node).pid}/ns/net") as theirs:
        syscalls.setns(theirs.fileno(), 0)
        try:
            with wire.connect(lab.home / "nodes" / node / "agent.sock") as connection:
                yield connection
        finally:
            syscalls.setns(ours.fileno(), 0)


def kept(lab):
    node_dir = lab.home / "nodes/n1"
    return [
        f"PATH={os.path.dirname(sys.executable)}:/usr/bin",
        f"RANKSNAP_NODE_DIR={node_dir}",
        "RANKSNAP_TOKEN=x",
    ]


def test_the_job_has_the_callers_identity_and_namespaces_of_its_own(lab, new_job):
    """The caller imports what it needs as root, since the checkout may be closed to other users."""
    job, cpu = new_job(), max(os.sched_getaffinity(0))
    report = (
        "id -u; id -G; umask; ulimit -n; nice; grep Cpus_allowed_list /proc/self/status; ls -A /dev/shm;"
        "readlink /proc/self/ns/pid /proc/self/ns/ipc /proc/self/ns/uts /proc/self/ns/time /proc/self/ns/mnt"
    )
    caller = (
        "import os, resource, sys, encodings.latin_1; from ranksnap.cli.run import launch; os.chdir('/');"
        f"os.umask(0o27); os.nice(3); os.sched_setaffinity(0, {{{cpu}}});"
        "resource.setrlimit(resource.RLIMIT_NOFILE, (77, 77));"
        "os.environ['RANKSNAP_NODE_DIR'] = '/proc/self/fd/%d' % os.open(os.environ['RANKSNAP_NODE_DIR'], 0);"
        "os.setgroups([5, 6]); os.setgid(4321); os.setuid(4321);"
        f"sys.exit(launch({job.name!r}, 1, ['/bin/sh', '-c', {report!r}], (), detach=False))"
    )
    lines = lab.exec("n1", "python3", "-c", caller).stdout.splitlines()
    niceness = str(os.nice(0) + 3)
    assert lines[:7] == [
        "4321",
        "4321 5 6",
        "0027",
        "77",
        niceness,
        f"Cpus_allowed_list:\t{cpu}",
        ".ranksnap",
    ]
    nodes_own = lab.exec("n1", "sh", "-c", "readlink /proc/self/ns/*").stdout.split()
    assert len(lines[7:]) == 5 and not set(lines[7:]) & set(nodes_own)


def test_the_job_joins_the_callers_cgroup(lab, new_job):
    job = new_job()
    group = next(f for f in cgroups.folders(os.getpid()) if (f / "cgroup.controllers").exists()) / job.name
    group.mkdir()
    try:
        enter = ["sh", "-c", f'echo 0 > {group}/cgroup.procs; exec "$@"', "sh"]
        assert (
            f"/{job.name}\n" in lab.ranksnap(*run(lab, job, "cat", "/proc/self/cgroup", before=enter)).stdout
        )
    finally:
        cgroup.remove(group)


def test_what_the_node_does_not_allow_is_explained(lab, new_job):
    job = new_job()
    group = next(f for f in cgroups.folders(os.getpid()) if (f / "cgroup.controllers").exists()) / job.name
    (jobs := lab.home / "nodes/n1/jobs").mkdir(exist_ok=True)
    group.mkdir()
    enter = ["sh", "-c", f'echo 0 > {group}/cgroup.procs; mount -o bind,ro {group} {group}; exec "$@"', "sh"]
    try:
        closed = lab.ranksnap(*run(lab, job, "true", before=enter), check=False)
    finally:
        lab.exec("n1", "umount", group)
        cgroup.remove(group)
    assert f"cgroup, {group}: Read-only file system. Give the agent write access" in closed.stderr

    lab.exec("n1", "mount", "-o", "bind,ro", jobs, jobs)
    try:
        closed = lab.ranksnap(*run(lab, new_job(), "true"), check=False)
    finally:
        lab.exec("n1", "umount", jobs)
    assert f"the agent on n1 cannot use {jobs}/" in closed.stderr and "Make that file" in closed.stderr


def test_signals_are_passed_on_and_a_stop_ends_run_with_75(lab, new_job):
    job = new_job()
    script = "trap 'echo signalled' USR1; echo ready; while :; do sleep 0.05; done 2>/dev/null"
    with lab.spawn(*run(lab, job, "sh", "-c", script)) as handle:
        assert handle.stdout.readline() == "ready\n"
        handle.send_signal(signal.SIGUSR1)
        assert handle.stdout.readline() == "signalled\n"

        twin = lab.ranksnap(*run(lab, job, "true", node="n2"), check=False)
        assert twin.code == 1 and job.name in twin.stderr

        job.do("checkpoint", stop=True)
        assert handle.wait(60) == 75
        assert "ranksnap restore" in handle.stderr.read()


def term_is_pending(lab):
    """For a process on n1 that a checkpoint has stopped."""
    below = processes.descendants(Daemon(lab.home, "n1-agent").pid)
    pending = (int(processes.read_status(pid).get("ShdPnd", "0"), 16) for pid in below)
    return any(mask >> signal.SIGTERM - 1 & 1 for mask in pending)


def test_a_signal_reaches_the_command_while_another_program_runs_beside_the_job(lab, new_job):
    """`tar` is made to wait, as it would for a large --include."""
    job = new_job()
    (slow := job.folder / "tar").write_text(
        f"#!/bin/sh\ncd {job.folder}; : > copying; until test -e go; do sleep 0.05; done; cd /\n"
        f'exec {job.folder}/real-tar "$@"\n'
    )
    slow.chmod(0o755)
    shutil.copy("/usr/bin/tar", job.folder / "real-tar")
    (job.folder / "data").touch()
    script = "trap 'echo signalled' TERM; echo ready; while :; do sleep 0.05; done"
    before = ["unshare", "--mount", "sh", "-c", f'mount --bind {slow} /usr/bin/tar; exec "$@"', "sh"]
    options = ["--job", job.name, "--include", job.folder / "data"]
    with lab.spawn(
        "lab", "exec", "n1", "--", *before, "ranksnap", "run", *options, "--", "sh", "-c", script
    ) as handle:
        try:
            assert handle.stdout.readline() == "ready\n"
            id = job.begin("checkpoint", files_only=True)
            wait_until((job.folder / "copying").exists, "the copy to begin")
            handle.send_signal(signal.SIGTERM)
            wait_until(lambda: term_is_pending(lab) or job.api.operation(id).error, "the signal")
            (job.folder / "go").touch()
            assert job.outcome(id).error is None
            assert handle.stdout.readline() == "signalled\n"
        finally:
            handle.kill()


@pytest.mark.parametrize("preempted", [False, True])
@pytest.mark.full
def test_a_job_whose_name_was_taken_while_it_could_not_join_is_told_and_joins_later(lab, new_job, preempted):
    job, server = new_job(), Daemon(lab.home, "server").process

    def until(file):
        return ["sh", "-c", f"until test -e {job.folder}/{file}; do sleep 0.05; done"]

    lab.start(job.name, {"n1": until("n1")})
    first = job.api.job(job.name)
    with ExitStack() as stack:
        server.send(signal.SIGSTOP)
        try:
            late = {
                n: stack.enter_context(lab.spawn(*run(lab, job, *until(n), node=n))) for n in ("n2", "n3")
            }
            for handle in late.values():
                stack.callback(handle.kill)
                assert "starts anyway" in handle.stderr.readline()
        finally:
            server.send(signal.SIGCONT)
        for handle in late.values():
            assert select.select([handle.stderr], [], [], 60)[0], "its user was not told"
            assert "cannot be checkpointed" in (line := handle.stderr.readline()) and "on n1" in line

        (job.folder / "n3").touch()
        assert late["n3"].wait(60) == 0
        wait_until(lambda: any(event.type == "node_left" for event in job.events()), "its end to be recorded")
        now = job.api.job(job.name)
        assert (now.state, now.members) == ("running", first.members)

        if preempted:  # the name stays with the job that is coming back
            job.do("checkpoint", stop=True)
            assert not holds_within(15, lambda: job.api.job(job.name).live)
            job.do("restore")

        (job.folder / "n1").touch()
        wait_until(lambda: list(job.api.job(job.name).keepers) == ["n2"], "the late job to join")
        assert "can be checkpointed now" in late["n2"].stderr.readline()
        assert "cannot be checkpointed" in job.output()
        job.do("checkpoint")


def test_go_is_kept_from_multipath_tcp_unless_the_user_asks_for_it(lab, new_job):
    command = run(lab, new_job(), "printenv", "GODEBUG")
    assert (
        lab.ranksnap(*command, env={"GODEBUG": "multipathtcp=1"}).stdout == "multipathtcp=0,multipathtcp=1\n"
    )


def test_jobs_are_not_all_numbered_alike_since_programs_make_names_from_their_pids(lab, new_job):
    assert len({lab.ranksnap(*run(lab, new_job(), "sh", "-c", "echo $$")).stdout for _ in range(3)}) > 1


def test_killing_run_kills_the_job(lab, new_job):
    job = new_job()
    with lab.spawn(*run(lab, job, "sh", "-c", "echo ready; exec sleep 600")) as handle:
        handle.stdout.readline()
        handle.kill()
    wait_until(lambda: job.api.job(job.name).state == "killed")


def keeper_on_n4(lab, job):
    """Its pid and its folder."""
    return job.keeper("n4").pid, job.node_folder("n4")


def test_a_keeper_that_ran_out_of_descriptors_answers_again(lab, new_job):
    job = new_job()
    lab.start(job.name, {"n4": ["sleep", "600"]})
    keeper, folder = keeper_on_n4(lab, job)
    usual = resource.prlimit(keeper, resource.RLIMIT_NOFILE)
    resource.prlimit(keeper, resource.RLIMIT_NOFILE, (0, usual[1]))
    with socket.socket(socket.AF_UNIX) as visitor, chdir(folder):
        visitor.connect("keeper.sock")
        wait_until(lambda: "cannot accept" in (folder / "keeper.log").read_text(), "the keeper to run out")
    resource.prlimit(keeper, resource.RLIMIT_NOFILE, usual)
    job.do("checkpoint")


def test_a_restarted_agent_finds_its_jobs_and_reports_those_that_ended_meanwhile(lab, new_job):
    stays, ends, orphaned = new_job(), new_job(), new_job()
    for job in (stays, ends, orphaned):
        lab.start(
            job.name, {"n4": ["sh", "-c", f"until test -e {job.folder}/go; do sleep 0.05; done; exit 5"]}
        )
    keeper, _ = keeper_on_n4(lab, orphaned)
    its_processes = processes.descendants(keeper)
    lab.crash("n4-agent")
    (ends.folder / "go").touch()
    processes.send_signal([int(processes.read_status(keeper)["PPid"]), keeper], signal.SIGKILL)  # deputy too
    wait_until(lambda: not any(processes.describe(pid, "n4") for pid in its_processes), "a lost job's end")
    lab.up()

    assert ends.exit_codes() == [5]
    wait_until(lambda: orphaned.api.job(orphaned.name).state == "lost")
    stays.do("checkpoint")


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["--job", "../x", "--", "true"], "not a valid job name"),
        (["--job", "x" * 10_000, "--", "true"], "not a valid job name"),
        (["--job", "a", "--", "no-such-program"], "not a program"),
        (["--job", "a", "--nodes", "0", "--", "true"], "--nodes"),
    ],
    ids=["path", "long", "program", "nodes"],
)
def test_bad_usage_is_one_line_and_code_2(lab, arguments, words):
    result = lab.exec("n1", "ranksnap", "run", *arguments, check=False)
    assert (result.code, len(result.stderr.splitlines())) == (2, 1) and words in result.stderr


def test_the_agent_refuses_requests_that_are_malformed_oversized_or_for_anothers_job(lab):
    launch = {"job": "a", "size": 1, "detach": True, "argv": ["true"], "env": {}, "cwd": "/"}
    for request, words in (
        (json.dumps(launch | {"job": "a; rm -rf"}).encode(), "not a valid job name"),
        (json.dumps(launch | {"argv": []}).encode(), "argv"),
        (b"{", "bad request"),
        (None, "over the limit"),
    ):
        with connect(lab, "n1") as agent:
            wire.send(agent, request) if request else agent.sendall(wire.HEADER.pack(0, 1 << 30))
            assert words in wire.receive(agent).json()["error"]
    spread = "from ranksnap.cli.run import launch; launch('nobodys', 2, ['true'], (), detach=True, node='n2')"
    assert (
        "you have no job nobodys running on n1" in lab.exec("n1", "python3", "-c", spread, check=False).stderr
    )


def test_a_user_who_holds_many_connections_to_the_agent_is_refused_more(lab):
    with ExitStack() as held:
        connections = [held.enter_context(connect(lab, "n2")) for _ in range(17)]
        assert "too many unfinished requests" in wire.receive(connections[-1]).json()["error"]


@pytest.mark.root
def test_a_caller_in_too_many_groups_is_told_so():
    usual = os.getgroups()
    os.setgroups(range(1000, 1257))
    try:
        ours, theirs = socket.socketpair()
    finally:
        os.setgroups(usual)
    with ours, theirs, pytest.raises(Refused, match="more than 256 groups"):
        identify(ours)


@pytest.mark.root
def test_mounts_that_a_caller_made_for_itself_after_it_called_are_not_entered():
    ours, theirs = socket.socketpair()
    with ours, theirs:
        caller = identify(ours)
    with opened_mounts(caller) as mounts:
        assert mounts == []
    command = ["unshare", "--user", "--map-root-user", "--mount", "sh", "-c", "echo; read line"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as moved:
        moved.stdout.readline()
        with (
            pytest.raises(Refused, match="user namespace"),
            opened_mounts(caller.replace(pid=moved.pid, born=None)),
        ):
            pass
        with pytest.raises(Refused, match="has ended"), opened_mounts(caller.replace(pid=moved.pid)):
            pass  # as if it had got the pid of a caller that had ended
