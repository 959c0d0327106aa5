"""What comes back in a restore, through the command line, the workflows and CRIU."""

import os
import shutil
import subprocess
import tempfile
from pathlib import Path

import pytest

from ranksnap.model.attempt import Attempt
from ranksnap.node.linux import wire
from ranksnap.node.state.keeper_protocol import Request
from tests.cluster import wait_until
from tests.exchange import Exchange
from tests.node.script import Script
from tests.node.test_lease import LIMITS


def test_a_tcp_job_with_shared_memory_threads_and_a_child_moves_to_other_nodes(lab, new_job):
    job = new_job(Exchange).start()
    saved = lab.ranksnap("checkpoint", job.name, "--stop", "--json").json
    assert (saved["state"], saved["job"], saved["error"]) == ("succeeded", job.name, None)
    assert saved["stored_bytes"] > 0 and saved["pause_seconds"] > 0
    skipped = {(s["step"], s["note"]) for s in saved["steps"] if s["state"] == "skipped"}
    assert {
        ("quiesce", "no rank has a CUDA context"),
        ("cuda-checkpoint", "no rank has a CUDA context"),
    } < skipped
    assert job.api.job(job.name).state == "stopped"

    restored = lab.ranksnap("restore", saved["id"], "--map", "n1=n3,n2=n4", "--json").json
    assert restored["bandwidth"]["before"] > 0 and restored["bandwidth"]["probe"]["ratio"] > 0
    job.advance()
    assert "10.77.0.4:" in lab.exec("n3", "ss", "-Htn", "state", "established").stdout

    job.do("migrate", node_map={"n3": "n4", "n4": "n3"})
    assert [member.node for member in job.api.job(job.name).live] == ["n4", "n3"]
    job.advance()
    job.finish()
    assert job.output().count("done after") == 2


def test_an_older_checkpoint_of_a_job_that_ran_on_is_restored_after_its_log_has_grown(new_job):
    job = new_job(Exchange).start()
    older = job.do("checkpoint")
    size = (job.folder / "steps.0").stat().st_size
    job.advance()
    newer = job.do("checkpoint")

    early = job.attempt("restore", checkpoint=older.id)
    assert early.state == "refused" and "still running on n1, n2" in early.error
    job.finish()
    assert (job.folder / "steps.0").stat().st_size > size
    (job.folder / "stop").unlink()

    assert job.api.job(job.name).checkpoint == newer.id
    assert job.do("restore", checkpoint=older.id).checkpoint == older.id
    job.advance()
    job.api.remove_checkpoint(older.id)
    job.do("kill")
    assert job.do("restore").checkpoint == newer.id
    job.advance()
    job.finish()


SYSV = """
    import ctypes
    libc = ctypes.CDLL(None)
    libc.shmat.restype = ctypes.c_void_p
    segment = libc.shmget(0, 4096, 0o1600)
    word = ctypes.c_uint64.from_address(libc.shmat(segment, None, 0))
    libc.shmctl(segment, 0, None)
    word.value = 42
"""


def test_a_sysv_segment_is_saved_only_because_the_job_has_its_own_ipc_namespace(new_job, tools, tmp_path):
    code = f"if 1:{SYSV}    import time; open('ready', 'w'); time.sleep(600)"
    quiet = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.DEVNULL)
    with subprocess.Popen(
        ["/usr/bin/python3", "-c", code], cwd=tmp_path, start_new_session=True, **quiet
    ) as plain:
        try:
            wait_until((tmp_path / "ready").exists)
            dump = [tools / "bin/criu", "dump", "--no-default-config", "-t", str(plain.pid), "-D", tmp_path]
            refusal = subprocess.run([*dump, "--leave-running"], capture_output=True, text=True)
        finally:
            plain.kill()
    assert refusal.returncode and "doesn't live in IPC ns" in refusal.stderr

    job = new_job(Script).start(SYSV, "print('the segment holds', word.value)")
    job.do("checkpoint", stop=True)
    job.do("restore", node_map={"n1": "n2"})
    assert "the segment holds 42" in job.finish()


def test_orphans_semaphores_pinning_the_hostname_and_monotonic_time_come_back(new_job):
    before = """
        import multiprocessing
        semaphore = multiprocessing.get_context("spawn").Semaphore(3)
        orphan = int(subprocess.check_output("sleep 600 >/dev/null & echo $!", shell=True))
        halted = subprocess.Popen(["sleep", "600"])
        halted.send_signal(19)
        os.sched_setaffinity(0, {cpu := max(os.sched_getaffinity(0))})
        pid, offset = os.getpid(), time.time() - time.monotonic()
    """
    after = """
        assert semaphore.get_value() == 3 and os.getpid() == pid and socket.gethostname() == "n1"
        assert "sleeping" in open(f"/proc/{orphan}/status").read()
        assert "stopped" in open(f"/proc/{halted.pid}/status").read()
        assert os.sched_getaffinity(0) == {cpu}
        print("the monotonic clock skipped", time.time() - time.monotonic() - offset)
    """
    job = new_job(Script).start(before, after)
    saved = job.do("checkpoint", stop=True)
    restored = job.do("restore", node_map={"n1": "n3"})
    assert float(job.finish().split()[-1]) >= (restored.requested - saved.finished).total_seconds() + 0.05


def test_logs_that_grew_in_any_mode_and_included_scratch_files_come_back(new_job):
    before = """
        os.mkdir("scratch")
        open("scratch/weights", "w").write("as saved")
        scratch = open("scratch/weights")
        logs = [open(mode, mode, buffering=1) for mode in ("w", "w+", "a", "a+")]
        logs.append(open("w", "r+"))
        follower = open("a")
        for log in logs[:4]:
            print("before", file=log)
    """
    after = """
        for log in logs[:4]:
            print("after", file=log)
        print(scratch.read())
    """
    job = new_job(Script)
    job.start(before, after, options=["--include", job.folder / "scratch"])
    job.do("checkpoint", stop=True)
    for mode in ("w", "w+", "a", "a+"):
        with open(job.folder / mode, "a") as log:
            print("grown", file=log)
    (job.folder / "scratch/weights").unlink()
    (job.folder / "scratch").rmdir()
    job.do("restore")
    assert "as saved" in job.finish()
    assert (job.folder / "w").read_text() == "before\nafter\n"
    assert (job.folder / "a+").read_text() == "before\ngrown\nafter\n"


def test_a_connection_that_leads_outside_is_closed_and_the_listener_accepts_again(lab, new_job):
    before = """
        listener = socket.create_server(("", 7501))
        open("listening", "w").close()
        outsider = listener.accept()[0]
    """
    after = """
        assert outsider.recv(1) == b""
        listener.accept()[0].sendall(b"welcome back")
    """
    client = "import socket, sys; print(socket.create_connection((sys.argv[1], 7501)).recv(99).decode())"
    job = new_job(Script)
    waits = f"until test -e {job.folder}/listening; do sleep 0.05; done; exec python3 -c '{client}' n1"
    with lab.spawn("lab", "exec", "n4", "--", "sh", "-c", waits) as outsider:
        try:
            job.start(before, after)
            job.do("checkpoint", stop=True)
            restored = job.do("restore", node_map={"n1": "n2"})
        finally:
            outsider.kill()
    assert any("closed 1 connections" in step.note for step in restored.steps)
    (job.folder / "go").touch()
    assert lab.exec("n4", "python3", "-c", client, "n2").stdout == "welcome back\n"
    job.finish()


@pytest.mark.full
def test_a_server_whose_clients_keep_coming_is_saved_and_turns_none_away(lab, new_job):
    before = """
        import threading
        listener = socket.create_server(("", 7509))
        def serve():
            while True:
                listener.accept()[0].sendall(b"served")
        threading.Thread(target=serve, daemon=True).start()
    """
    client = """if True:
        import multiprocessing.pool, os, socket, time
        def call(pause):
            while not os.path.exists("enough"):
                assert socket.create_connection(("n1", 7509)).recv(9) == b"served"
                open("calling", "w").close()
                time.sleep(pause)
        multiprocessing.pool.ThreadPool(3).map(call, (0.011, 0.017, 0.023))
    """
    job = new_job(Script).start(before)
    with lab.spawn("lab", "exec", "n4", "--", "python3", "-c", client, cwd=job.folder) as outsider:
        try:
            wait_until((job.folder / "calling").exists, "the client")
            job.do("checkpoint")
        finally:
            (job.folder / "enough").touch()
        assert outsider.wait() == 0, outsider.stderr.read()
    job.finish()


def test_a_target_that_cannot_take_the_job_is_refused_with_every_reason(lab, new_job):
    before = """
        listener = socket.create_server(("", 7502))
        for name in ("missing", "changed", "shorter"):
            open(name, "w").write("original")
        kept = [open(name) for name in ("missing", "changed", "shorter")]
    """
    job = new_job(Script).start(before)
    squatter = new_job(Script).start('listener = socket.create_server(("", 7502))', node="n2")
    moved = job.attempt("migrate", node_map={"n1": "n2"})
    assert moved.state == "refused" and "port 7502 is in use on n2" in moved.error
    assert {step.step for step in moved.steps} == {"preflight", "check-target"}

    job.do("checkpoint", stop=True)
    (job.folder / "missing").unlink()
    (job.folder / "changed").write_text("replaced, and longer")
    (job.folder / "shorter").write_text("cut")
    result = lab.ranksnap("restore", job.name, "--map", "n1=n2", check=False)
    assert result.code == 1
    for reason in ("port 7502 is in use", "missing is missing", "changed has changed", "has 3 bytes, not 8"):
        assert reason in result.stderr, result

    squatter.finish()
    for name in ("missing", "changed", "shorter"):
        (job.folder / name).write_text("original")
    job.do("restore", node_map={"n1": "n2"})
    job.finish()


def test_all_that_criu_opens_by_name_is_checked_before_anything_is_started(new_job):
    before = r"""
        import ctypes, mmap
        libc = ctypes.CDLL(None)
        for name in ("sockets", "watched"):
            os.mkdir(name)
        os.mkfifo("pipe")
        for name, size in ((b"odd\xff", 1), ("mode", 1), ("weights", 1 << 20)):
            open(name, "wb").write(b"A" * size)
        kept = [os.open("pipe", os.O_RDWR), open(b"odd\xff"), open("mode")]
        weights = mmap.mmap(os.open("weights", os.O_RDONLY), 0, prot=mmap.PROT_READ)
        listener = socket.socket(socket.AF_UNIX)
        listener.bind("sockets/one")
        libc.inotify_add_watch(libc.inotify_init(), b"watched", 0x100)
    """
    job = new_job(Script).start(before, "assert weights[:] == b'A' * (1 << 20)")
    job.do("checkpoint", stop=True)
    (away := job.folder / "away").mkdir()
    names = ("sockets", "watched", "pipe", os.fsdecode(b"odd\xff"), "weights")
    for name in names:
        (job.folder / name).rename(away / name)
    (job.folder / "weights").write_bytes(b"A" * 500_001 + b"B" + b"A" * 548_574)
    (job.folder / "mode").chmod(0o755)

    refused = job.attempt("restore", node_map={"n1": "n2"})
    assert refused.state == "refused" and {step.step for step in refused.steps} == {"check-target"}
    reasons = (
        "sockets/one is the job's socket",
        "watched is missing",
        "pipe is missing",
        "weights has changed",
    )
    for reason in (*reasons, r"odd\xff is missing", "mode has the mode -rwxr-xr-x, not -rw-r--r--"):
        assert reason in refused.error

    for name in names[:-1]:
        (away / name).rename(job.folder / name)
    (job.folder / "weights").write_bytes(b"A" * (1 << 20))  # a copy, with another inode and mtime
    (job.folder / "mode").chmod(0o644)
    assert not job.do("restore", node_map={"n1": "n2"}).warnings
    job.finish()


def test_two_parts_of_a_job_that_share_one_tmp_are_verified_as_they_run_and_restored(lab, new_job):
    code = """if 1:
        import os, sys, time
        os.makedirs(work := sys.argv[1], exist_ok=True)
        log = open(f"{work}/log", "a", buffering=1)
        print("started", file=log)
        while not os.path.exists("go"):
            open(draft := f"{work}/{sys.argv[2]}.new", "w").write(str(time.time()))
            os.rename(draft, f"{work}/{sys.argv[2]}")
            time.sleep(0.01)
        print("ended", file=log)
    """
    job = new_job()
    with tempfile.TemporaryDirectory() as top:
        work = Path(top, "work")
        lab.start(job.name, {n: ["python3", "-c", code, work, n] for n in ("n1", "n2")}, cwd=job.folder)
        wait_until(lambda: (work / "n1").exists() and (work / "n2").exists())
        job.do("checkpoint")
        lab.ranksnap("verify", job.name, "--map", "n1=n3")
        job.do("kill")
        job.do("restore", node_map={"n1": "n3"})  # among files that have moved on
        job.do("kill")
        shutil.rmtree(work)
        job.do("restore")
        (job.folder / "go").touch()
        assert job.exit_codes() == [0, 0], job.output()
        assert (work / "log").read_text().split() == ["started", "started", "ended", "ended"]


@pytest.mark.full
def test_a_port_that_closed_connections_still_hold_is_waited_for(new_job):
    before = """
        listener = socket.socket()
        listener.bind(("", 7503))
        listener.listen()
        ours = socket.create_connection(("n1", 7503))
        theirs = listener.accept()[0]
    """
    job = new_job(Script).start(before, "theirs.close(); ours.recv(1)")
    job.do("checkpoint")
    job.finish()
    (job.folder / "go").unlink()
    job.do("restore")
    job.finish()


def test_a_keeper_that_lingers_after_its_job_does_not_pass_for_a_running_copy(lab, new_job):
    job = new_job(Script).start("")
    path = lab.home / "nodes/n1/jobs" / job.api.job(job.name).live[0].keeper / "keeper.sock"
    attempt = Attempt(job=job.name, operation="op", actor="test", position=0, limits=LIMITS)
    renewal = Request(verb="renew", attempt=attempt).model_dump_json().encode()
    with wire.connect(path) as early, wire.connect(path) as late:
        wire.send(early, renewal)
        assert wire.receive(early)
        job.do("kill")  # the keeper stays for a few seconds, while these connections are open
        wire.send(late, renewal)
        assert wire.receive(late) is None
