"""What is refused before any pause."""

import os
import socket
import subprocess

import pytest

from ranksnap.model.gpu import GpuUse
from ranksnap.node import cgroups, preflight, processes, rdma_switches
from tests.exchange import Exchange
from tests.node.script import Script


def test_every_reason_is_given_at_once_and_names_the_rank(lab, new_job):
    job = new_job(Script)
    terminal, its_other_end = os.openpty()
    before = f"""
        import ctypes
        device = open("/dev/fuse", "rb")
        assert ctypes.CDLL(None).syscall(425, 1, bytes(120)) >= 0, "io_uring_setup"
        terminal = os.open({os.ttyname(its_other_end)!r}, os.O_RDWR | os.O_NOCTTY)
        outside = socket.socket(socket.AF_UNIX)
        outside.connect("outside")
        renamed = open("first", "w")
        os.link("first", "second")
        os.unlink("first")
        harmless = os.openpty(), socket.socketpair(), os.eventfd(0), open("/dev/null")
    """
    folder = os.open(job.folder, os.O_PATH)
    with socket.create_server(f"/proc/self/fd/{folder}/outside", family=socket.AF_UNIX) as outside:
        job.start(before, env={"RANKSNAP_IO_URING": "1"})
        with outside.accept()[0]:
            result = lab.ranksnap("checkpoint", job.name, "--json", check=False)
    for fd in (terminal, its_other_end, folder):
        os.close(fd)

    assert (result.code, result.json["state"], result.json["pause_seconds"]) == (1, "refused", None)
    assert [step["step"] for step in result.json["steps"]] == ["preflight"]
    reasons = result.json["error"].splitlines()
    expected = ("/dev/fuse", "io_uring", "the terminal /dev/pts/", "Unix connection", "first open")
    assert len(reasons) == len(expected), reasons
    for words in expected:
        assert any(words in reason and "python3 (pid" in reason and "on n1" in reason for reason in reasons)
    job.finish()


def test_a_dry_run_stops_after_preflight_and_warns_of_rdma_that_is_turned_off(lab, new_job):
    job = new_job(Exchange).start(env=["UCX_TLS=tcp,self,posix,cma,cuda_copy,cuda_ipc"])
    result = lab.ranksnap("checkpoint", job.name, "--dry-run", "--json").json
    assert {step["step"] for step in result["steps"]} == {"preflight"}
    assert ["UCX_TLS turns RDMA off" in warning for warning in result["warnings"]] == [True]
    assert list(job.api.checkpoints(job.name)) == []
    job.finish()


def test_a_job_whose_nodes_have_not_all_joined_is_refused_in_one_line(lab, new_job):
    job = new_job()
    lab.exec("n1", "ranksnap", "run", "--job", job.name, "--nodes", 2, "--detach", "--", "sleep", 600)
    result = lab.ranksnap("checkpoint", job.name, check=False)
    assert (result.code, result.stdout) == (1, "")
    assert len(result.stderr.splitlines()) == 1 and "only 1 of the 2 nodes" in result.stderr, result


def test_a_connection_that_waits_to_be_accepted_is_never_lost(new_job):
    before = """
        listener = socket.create_server(("127.0.0.1", 7504))
        early = socket.create_connection(("127.0.0.1", 7504))
    """
    job = new_job(Script).start(before, "listener.accept()")
    result = job.attempt("checkpoint", stop=True)
    assert result.state == "rolled_back" and "127.0.0.1:7504 is waiting to be accepted" in result.error
    job.finish()


@pytest.mark.parametrize(
    ("limit", "stat"),
    [
        ("memory.max", "anon 300\nshmem 100\nfile 500\n"),
        ("memory.limit_in_bytes", "total_rss 400\ncache 500\n"),
    ],
)
def test_gpu_memory_that_would_not_fit_under_a_cgroup_limit_is_refused(tmp_path, monkeypatch, limit, stat):
    """The limit is the parent's, as under Slurm. The files are laid out as each cgroup version has them."""
    (tmp_path / "step").mkdir()
    (tmp_path / limit).write_text("1000\n")
    (tmp_path / "memory.stat").write_text(stat)
    monkeypatch.setattr(cgroups, "folders", lambda pid: [tmp_path / "step"])
    rank = processes.describe(os.getpid(), "n1")

    def shortages(size):
        inspection = preflight.Inspection([rank], GpuUse(ranks=(rank.job_pid,), bytes=size))
        return [problem for problem in inspection.shortages("n1", tmp_path, tmp_path) if "cgroup" in problem]

    assert shortages(600) == []
    assert str(rank) in shortages(601)[0]


@pytest.mark.parametrize(
    ("transports", "allowed"),
    [
        ("all", True),
        ("rc_x,self,sm", True),
        ("IB,cuda", True),
        ("^tcp", True),
        ("^ib", False),
        ("tcp,self,posix,cma,cuda_copy,cuda_ipc", False),
    ],
)
def test_ucx_transport_lists_are_read_as_ucx_does(transports, allowed):
    assert rdma_switches.turned_off_by({"UCX_TLS": transports}) == ([] if allowed else ["UCX_TLS"])


@pytest.mark.parametrize(("value", "named"), [("", []), ("1", ["UCX_TLS", "NCCL_IB_DISABLE"])])
def test_each_variable_that_turns_rdma_off_is_named_once_and_an_empty_one_is_not(value, named):
    env = {"UCX_TLS": value, "NCCL_IB_DISABLE": value}
    with subprocess.Popen(["/bin/cat"], env=env, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as job:
        os.write(job.stdin.fileno(), b"running\n")
        job.stdout.readline()
        warnings = list(rdma_switches.warnings([processes.describe(job.pid, "n1")] * 2))
    assert [warning.split()[0] for warning in warnings] == named


def test_data_that_a_closed_connection_has_yet_to_deliver_is_never_lost(new_job):
    before = """
        listener = socket.create_server(("127.0.0.1", 0))
        sender = socket.create_connection(listener.getsockname())
        receiver = listener.accept()[0]
        sender.setblocking(False)
        sent = sender.send(bytes(32 << 20))
        sender.close()
    """
    job = new_job(Script).start(before, "assert len(receiver.makefile('rb').read()) == sent")
    result = job.attempt("checkpoint", stop=True)
    assert result.state == "rolled_back" and "with data still to send" in result.error
    job.finish()
