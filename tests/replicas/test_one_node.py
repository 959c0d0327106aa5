"""Replicas of a server, on the node where it runs."""

import tempfile
from pathlib import Path

import pytest

from tests.cluster import wait_until
from tests.node.test_users import OTHER, USER, UsersJob
from tests.replicas.family import Commanded, order, socket_on

FURNISH = """
    import fcntl, mmap, os, tempfile
    from pathlib import Path
    from ranksnap import hooks
    me, calls = "original", []
    hooks.on_restore(lambda: calls.append("restore"))
    hooks.on_replica(lambda: calls.append(hooks.replica().name))

    log = open("log", "a", buffering=1)
    os.dup2(os.open("out", os.O_WRONLY | os.O_CREAT), 1)
    together = open("together", "a", buffering=1)
    Path("mapped").write_bytes(bytes(8))
    with open("mapped", "r+b") as file:
        mapped = mmap.mmap(file.fileno(), 8)
    Path("lock").touch()
    fcntl.flock(lock := os.open("lock", os.O_RDONLY), fcntl.LOCK_EX)
    nameless = tempfile.TemporaryFile(dir=".")
    scratch, named = Path(tempfile.mkdtemp()), tempfile.NamedTemporaryFile("w+", buffering=1)
    in_window = open(f"{found}/held", "w", buffering=1)
    Path("kept").mkdir()

    places = [os.path.abspath("door"), f"{named.name}.door", f"\\0{named.name}"]
    for place in places:
        answer(socket.create_server(place, family=socket.AF_UNIX), lambda: me)
    inner = socket.create_server(("127.0.0.1", 0))
    near, far = socket.create_connection(inner.getsockname()), inner.accept()[0]
    inner.close()

    def sign(word):
        global me
        me = word
        for file in (log, named, in_window, together):
            print(word, file=file)
        os.write(1, f"{word}\\n".encode())
        mapped[:] = word.encode().ljust(8)
        for file in (scratch / "closed", Path("kept/closed"), Path(f"{found}/closed")):
            if file.parent != Path(found) or word in ("saved", "original"):
                file.write_text(word)
        near.sendall(word.encode())
        return far.recv(99).decode()

    def state():
        files = ("log", "out", named.name, f"{found}/held", "mapped", scratch / "closed", "kept/closed")
        return [Path(file).read_text().split() for file in files] + [[call(place) for place in places]]

    sign("saved")
"""


def state_of(*words):
    return [["saved", *words]] * 4 + [[words[-1]]] * 3 + [[words[-1]] * 3]


@pytest.fixture
def found():
    """A folder that is there before the job is, in the job's temporary one."""
    with tempfile.TemporaryDirectory() as temporary:
        (folder := Path(temporary, "found")).mkdir()
        yield folder


@pytest.fixture
def server(found, new_job):
    job = new_job(Commanded)
    job.start("n1", options=["--include", job.folder / "kept"], env={"TMPDIR": str(found.parent)})
    assert job(f"found = {str(found)!r}\nfound") == str(found)
    assert job(FURNISH) == "saved"
    return job


def test_one_checkpoint_of_a_server_runs_as_two_replicas_beside_it_each_with_its_own_state(server, found):
    saved = server.do("checkpoint").id
    assert server("sign('original')") == "original"
    together = [str(server.folder / "together")]
    one, two = server.replicate({"ports": {server.port: server.port + 1}, "shared": together}, {})

    assert (one("sign('one')"), two("sign('two')"), server("sign('again')")) == ("one", "two", "again")
    assert one("state()") == state_of("one")
    assert two("state()") == state_of("two")
    assert server("state()") == state_of("original", "again")
    assert (server.folder / "together").read_text().split() == ["saved", "original", "one", "again"]
    assert (found / "closed").read_text() == "original", "a replica rolled the original's file back"
    assert order(socket_on(server.cluster, "n1"), server.port + 1, "me") == "one"
    (copy,) = server.folder.glob(f"log.{two.name}.*")
    assert copy.read_text() == "saved\ntwo\n" and str(copy.parent) in "".join(two.birth.warnings)

    assert two("named.close(), os.path.exists(named.name)") == [None, False]
    assert server("os.path.exists(named.name), calls, hooks.replica()") == [True, ["restore"], None]
    assert one("calls, hooks.replica()[:3]") == [[one.name, "restore"], [one.name, server.name, saved]]
    (link,) = server.api.lineage(one.name)
    assert (link.kind, link.parent, link.replica_of) == ("restore", saved, server.name)

    one.do("checkpoint", stop=True)
    one.do("restore")
    assert one("sign('later'), calls") == ["later", [one.name, "restore", "restore"]]
    assert one("state()") == state_of("one", "later")
    assert server("state()") == state_of("original", "again")


@pytest.mark.full
def test_a_replica_of_a_replica_leaves_both_alone(server):
    server.do("checkpoint")
    (child,) = server.replicate({})
    child("sign('child')")
    child.do("checkpoint")
    (grandchild,) = child.replicate({})
    assert [job("sign('last')") for job in (child, server)] == ["last"] * 2
    grandchild("sign('third')")
    assert grandchild("state()") == state_of("child", "third")
    assert child("state()") == state_of("child", "last")
    assert server("state()") == state_of("last")


@pytest.mark.full
def test_replicas_start_together_while_the_original_is_saved_and_their_checkpoint_is_removed(new_job):
    job = new_job(Commanded).start("n1")
    job("import os, tempfile\nme, gone = None, tempfile.TemporaryFile(dir='.')\nme")
    saved = job.do("checkpoint").id
    again = job.begin("checkpoint")
    begun = [job.begin_replica(checkpoint=saved, node_map={"n1": "n2"}) for _ in range(4)]
    removal = job.cluster.ranksnap("rm", saved, check=False)
    for operation in (again, *(operation for _, operation in begun)):
        assert (ended := job.outcome(operation)).state == "succeeded", ended.error
    # The removal either waited its turn or was refused. It never took the checkpoint from under a replica.
    assert removal.code == 0 or "may be in use by restore" in removal.stderr, removal
    for replica, _ in begun:
        replica(f"me = {replica.name!r}\nme")
    assert [replica("me") for replica, _ in begun] == [replica.name for replica, _ in begun]


def test_run_from_starts_afresh_until_there_is_a_checkpoint_and_takes_none_of_another_users(new_job):
    job = new_job(UsersJob).start(
        "exec >> log; echo saved; made=$(mktemp); echo own > $made", "cat $made; rm $made"
    )
    script = "['/bin/sh', '-c', 'echo afresh']"

    def run_from(uid, name, source=job.name):
        pattern = {"name": source, "ports": {}, "shared": ()}
        asked = f"Triggers(60, pattern={pattern}, resumes=False)"
        code = f"sys.exit(launch({job.name + name!r}, 1, {script}, [], detach=False, asked={asked}))"
        return job.as_user(uid, code, check=False)

    assert run_from(USER, "-early").stdout == "afresh\n"
    saved = job.do("checkpoint").id
    job.finish()
    stranger = run_from(OTHER, "-stranger", saved)
    assert stranger.code and f"checkpoint {saved} is not yours" in stranger.stderr, stranger
    replica = run_from(USER, "-replica")
    assert (replica.code, replica.stdout) == (0, ""), replica
    (copy,) = job.folder.glob(f"log.{job.name}-replica.*")
    assert (copy.read_text(), copy.stat().st_uid) == ("saved\nown\n", USER)
    assert (job.folder / "log").read_text() == "saved\nown\n"
    wait_until(lambda: not list(Path("/tmp").glob(f"ranksnap-replica-{job.name}*")), "its /tmp to go")


@pytest.mark.full
def test_what_cannot_be_kept_apart_is_refused_and_leaves_nothing(new_job):
    job = new_job(Commanded).start("n1")
    job("import fcntl, os\nlog = open('log', 'a')\nlog.name")
    saved, ranksnap, name = job.do("checkpoint").id, job.cluster.ranksnap, job.relative().name
    job("fcntl.flock(folder := os.open('.', os.O_RDONLY), fcntl.LOCK_EX)")
    job.do("checkpoint")
    refusals = {
        (saved, "--as", job.name): "needs another name",
        (saved, "--as", name, "--port", f"{job.port}={job.port}"): f"port {job.port} is in use on n1",
        (saved, "--as", name, "--port", "80=http"): "--port needs numbers",
        (saved, "--as", name, "--port", "8000=8001,8001=8002"): "port 8001 is named twice",
        (saved, "--port", "8000=8001"): "Name it with --as",
        (job.name, "--as", name): f"an exclusive lock on {job.folder}",
    }
    for arguments, cause in refusals.items():
        refused = ranksnap("restore", *arguments, check=False)
        assert refused.code in (1, 2) and cause in refused.stderr, refused
    assert [file.name for file in job.folder.iterdir()] == ["log"]
    assert not list(Path("/tmp").glob(f"ranksnap-replica-{name}*"))
    for command in ("ls", "show", "logs"):
        ranksnap(command, name)

    first = ranksnap("restore", saved, "--as", name, "--idempotency-key", name, "--json").json
    assert f"replica of: {job.name}, from {saved}" in " ".join(ranksnap("show", name).stdout.split())
    assert ranksnap("restore", saved, "--as", name, "--idempotency-key", name, "--json").json == first
    assert "Choose another name" in ranksnap("restore", saved, "--as", name, check=False).stderr


@pytest.mark.full
def test_a_replica_of_files_alone_starts_afresh_on_its_own_copy(new_job):
    job = new_job(Commanded)
    (kept := job.folder / "kept").mkdir()
    command = ["sh", "-c", "echo started >> kept/starts; exec sleep 999"]
    job.cluster.start(job.name, {"n1": command}, ["--include", kept], cwd=job.folder)
    wait_until(lambda: (kept / "starts").exists() and (kept / "starts").read_text())
    job.do("checkpoint", files_only=True)
    job.replicate({})
    (copy,) = job.folder.glob("kept.*/starts")
    wait_until(lambda: copy.read_text() == "started\n" * 2)
    assert (kept / "starts").read_text() == "started\n"
