"""Temporary files travel with a job, between nodes that have a /tmp each."""

import os
import sys
from pathlib import Path
from textwrap import dedent

import pytest

from ranksnap.node.agent.footprint import saved_footprint
from ranksnap.node.state.image import Image
from tests.cluster import BRIEF_READINGS, Cluster, wait_until
from tests.node.script import Script
from tests.node.test_users import OTHER, USER, UsersJob

pytestmark = pytest.mark.root

LIMIT_MIB = 16


@pytest.fixture(scope="module")
def lab(tmp_path_factory, tools):
    cluster = Cluster(
        tmp_path_factory.mktemp("lab"),
        tools=tools,
        temporary_mib=LIMIT_MIB,
        keep_warm_seconds=600,
        **BRIEF_READINGS,
    )
    try:
        yield cluster.up("--nodes", 2, "--private-tmp")
    finally:
        cluster.down()


def on(lab, node, path):
    """A path of that node, as this process reaches it."""
    pid = next(entry["pid"] for entry in lab.state["nodes"] if entry["name"] == node)
    return Path(f"/proc/{pid}/root{path}")


def turn(job, name):
    """Lets the job go past its `turn(name)`, and waits for its next one."""
    (job.folder / name).touch()
    wait_until(lambda: (job.folder / f"{name}.done").exists() or not job.api.job(job.name).live)
    assert job.api.job(job.name).live, job.output()


def phases(**bodies):
    """Code for `Script`'s second part: each body waits for `turn`."""
    wait = "while not os.path.exists({0!r}): time.sleep(0.02)\n{1}\nopen({0!r} + '.done', 'w').close()\n"
    return "".join(wait.format(name, dedent(body)) for name, body in {**bodies, "end": ""}.items())


EVERYDAY = r"""
    import ctypes, mmap, multiprocessing, stat, tempfile
    from pathlib import Path
    named = tempfile.NamedTemporaryFile(buffering=0)
    named.write(b"scratch")
    nameless = tempfile.TemporaryFile(buffering=0, dir=(work := Path(tempfile.mkdtemp())))
    nameless.write(b"removed")
    empty = tempfile.mkdtemp(dir="/var/tmp")
    brief = subprocess.check_output(["mktemp", "-d"], text=True).strip()  # by a process that has gone
    manager = multiprocessing.Manager()
    table = manager.dict(a=1)
    pool = multiprocessing.get_context("forkserver").Pool(1)

    # As torch.compile and Triton do: into a folder that an earlier job left, renamed into place, and loaded.
    os.mkdir(draft := "/tmp/torchinductor_root/draft")
    subprocess.run(f"cc -shared -o {draft}/k.so -xc -", shell=True, input=b"int f(void) { return 7; }")
    os.rename(draft, kernels := "/tmp/torchinductor_root/ab")
    library = ctypes.CDLL(f"{kernels}/k.so")
    Path(kernels, "graph").write_text("compiled in 3 s")
    topology = tempfile.mkstemp(prefix="hydra_hwloc_xmlfile_")  # as MPICH does
    os.write(topology[0], b"<topology/>")

    with open(work / "sparse", "w+b") as file:
        file.truncate(1 << 30)
        shared = mmap.mmap(file.fileno(), 0)
    shared[1 << 29] = 5
    os.mkfifo(work / "pipe")
    pipe = os.open(work / "pipe", os.O_RDWR)
    os.write(pipe, b"queued")
    listener = socket.socket(socket.AF_UNIX)
    listener.bind(str(work / "socket"))
    listener.listen()
    (odd := work / os.fsdecode(b"odd \xff\n name")).write_bytes(b"odd")
    held_odd = odd.open("rb")
    os.link(odd, work / "twin")
    os.symlink("../nowhere", work / "link")
    (work / "sealed").mkdir()
    (work / "sealed/old").write_text("old")
    os.utime(work / "sealed/old", (1e9, 1e9))
    os.chown(work / "sealed/old", 77, 88)
    (work / "sealed").chmod(0o510)
    libc = ctypes.CDLL(None)
    watcher = libc.inotify_init()
    libc.inotify_add_watch(watcher, empty.encode(), 0x100)
    given = open("/tmp/given")
    Path("/tmp/rewritten").write_text("by the job")
    Path("/tmp/taken over").write_text("the job's")
    Path("work").write_text(str(work))

    def check():
        assert open(named.name, "rb").read() == b"scratch" and os.pread(nameless.fileno(), 9, 0) == b"removed"
        assert os.path.isdir(brief) and os.stat(work).st_mode == 0o40700
        assert manager.dict(b=2)["b"] == 2 and table["a"] == 1
        assert pool.apply(abs, (-3,)) == 3
        with multiprocessing.get_context("forkserver").Pool(1) as another:
            assert another.apply(abs, (-4,)) == 4
        assert library.f() == 7 and open(topology[1]).read() == "<topology/>"
        assert shared[1 << 29] == 5 and os.stat(work / "sparse").st_blocks < 1 << 13
        os.write(end := os.open(work / "pipe", os.O_WRONLY), b"queued")
        assert os.read(pipe, 6) == b"queued"
        socket.socket(socket.AF_UNIX).connect(str(work / "socket"))
        listener.accept()[0].close()
        assert odd.read_bytes() == b"odd" and odd.samefile(work / "twin")
        assert os.readlink(work / "link") == "../nowhere"
        old = os.stat(work / "sealed/old")
        assert (old.st_mtime, old.st_uid, old.st_gid) == (1e9, 77, 88)
        assert os.stat(work / "sealed").st_mode == 0o40510
        os.rmdir(tempfile.mkdtemp(dir=empty))
        assert os.read(watcher, 999)
        assert os.pread(given.fileno(), 99, 0) == b"input" and open("/tmp/rewritten").read() == "by the job"
"""


def test_what_the_job_made_holds_or_maps_moves_with_it_again_and_again_and_nothing_else_does(lab, new_job):
    for node in ("n1", "n2"):
        on(lab, node, "/tmp/torchinductor_root").mkdir()
    for name, text in {"given": "input", "rewritten": "old", "torchinductor_root/earlier": ""}.items():
        on(lab, "n1", f"/tmp/{name}").write_text(text)
    on(lab, "n2", "/tmp/torchinductor_root/ab").mkdir()
    on(lab, "n2", "/tmp/torchinductor_root/ab/graph").write_text("compiled in 4 s, by another job")
    later = phases(
        moved="check(); os.rename(brief, brief := brief + '.renamed'); (work / 'later').write_text('n2')",
        back="check(); assert (work / 'later').read_text() == 'n2'",
    )
    job = new_job(Script).start(EVERYDAY, later)
    work = (job.folder / "work").read_text()
    others = ["/tmp/beside", f"{work}/inside", "/tmp/taken over"]
    on(lab, "n1", "/tmp/taken over").unlink()
    for path in others:
        on(lab, "n1", path).write_text("made by root, outside the job")
    (job.folder / "go").touch()

    assert not job.do("migrate", node_map={"n1": "n2"}).warnings
    turn(job, "moved")
    assert not [p for p in (*others, "/tmp/torchinductor_root/earlier") if on(lab, "n2", p).exists()]
    assert "another job" in on(lab, "n2", "/tmp/torchinductor_root/ab/graph").read_text()

    job.do("checkpoint", stop=True)
    lab.exec("n1", "rm", "-r", work, "/tmp/rewritten")  # the rest of its first stay is still there
    job.do("restore", node_map={"n2": "n1"})
    turn(job, "back")
    (job.folder / "end").touch()
    job.finish()


WENT_ON = """
    from pathlib import Path
    os.mkdir(work := Path("/tmp/went-on"))
    log = open(work / "log", "a", buffering=1)
    scratch = open(work / "scratch", "w+", buffering=1)

    def write(text):
        print(text, file=log)
        print(text, file=scratch)
        (work / "next").write_text(text)
        os.rename(work / "next", work / "state")

    write("first")
    (work / "removed").write_text("needed")
"""


def test_where_the_job_went_on_its_scratch_files_go_back_and_its_log_does_not(lab, new_job, tools):
    later = phases(on="os.unlink(work / 'removed'); write('second')")
    job = new_job(Script).start(WENT_ON, later)
    work = on(lab, "n1", "/tmp/went-on")
    job.do("checkpoint")
    (job.folder / "go").touch()
    turn(job, "on")
    job.do("kill")
    (job.folder / "on").unlink()
    (image,) = map(Image, lab.home.glob("nodes/n1/images/warm-*"))
    described = {file.path: file for file in saved_footprint(tools, image).files}
    assert described["/tmp/went-on/scratch"].size == len("first\n"), "as at the dump, with the keeper gone"
    assert described[os.path.realpath(sys.executable)].digest

    restored = job.do("restore")
    found = {file.name: file.read_text() for file in work.iterdir()}
    assert found == {"log": "first\nsecond\n", "scratch": "first\n", "state": "first", "removed": "needed"}
    (warning,) = restored.warnings
    assert "/tmp/went-on/scratch, /tmp/went-on/state had changed" in warning
    kept = on(lab, "n1", warning.split()[-1].rstrip("."))
    assert {file.read_text() for file in kept.iterdir()} == {"first\nsecond\n", "second"}


NAMESAKES = """
import os, sys, time
from pathlib import Path
me, log, found = sys.argv[1], open("/tmp/namesake.log", "a"), open("/tmp/namesake.found", "r+")
print(me, end="", file=found, flush=True)
Path("/tmp/namesake.made").write_text(me)
for turn in range(3):
    Path(f"{me}.{turn}").touch()
    while not Path(f"go.{turn}").exists():
        time.sleep(0.02)
    print(me, [Path("/tmp/namesake" + name).read_text() for name in (".made", ".found", ".log")])
    if (me, turn) == ("b", 1):
        print("of b", end="", file=log, flush=True)
"""


def test_nodes_that_swap_twice_each_keep_their_own_file_of_one_name_and_hear_nothing_of_it(lab, new_job):
    job, parts = new_job(), {"n1": "a", "n2": "b"}
    for node in parts:
        on(lab, node, "/tmp/namesake.found").touch()
    commands = {node: ["python3", "-c", NAMESAKES, me] for node, me in parts.items()}
    lab.start(job.name, commands, cwd=job.folder)
    for number in range(3):
        wait_until(lambda number=number: len(list(job.folder.glob(f"[ab].{number}"))) == 2)
        if number:
            assert not job.do("migrate", node_map={"n1": "n2", "n2": "n1"}).warnings
        (job.folder / f"go.{number}").touch()
    assert job.exit_codes() == [0, 0]
    a, b, b_later = "a ['a', 'a', '']", "b ['b', 'b', '']", "b ['b', 'b', 'of b']"
    assert sorted(job.output().splitlines()) == [a, a, a, b, b, b_later]


def test_a_target_with_others_files_in_the_way_is_refused_and_so_is_a_job_past_the_limit(lab, new_job):
    before = f"""
        from pathlib import Path
        Path("/tmp/fixed").write_text("the job's")
        Path("/tmp/alike").write_bytes(b"a" * 20_000)
        os.mkdir("/tmp/folder")
        listener = socket.socket(socket.AF_UNIX)
        listener.bind("/tmp/service")
        Path("/tmp/large").write_bytes(b"x" * ({LIMIT_MIB} << 20))
    """
    job = new_job(Script).start(before)
    refused = job.attempt("checkpoint")
    assert refused.state == "refused" and {step.step for step in refused.steps} == {"preflight"}
    assert f"limit of {LIMIT_MIB} MiB. The largest: /tmp/large (16 MiB)" in refused.error
    assert "RANKSNAP_TEMPORARY_MIB" in refused.error
    on(lab, "n1", "/tmp/large").unlink()

    other = new_job(Script).start("s = socket.socket(socket.AF_UNIX); s.bind('/tmp/service')", node="n2")
    (fixed := on(lab, "n2", "/tmp/fixed")).write_text("another's")
    (folder := on(lab, "n2", "/tmp/folder")).mkdir()
    os.chown(folder, OTHER, OTHER)
    refused = job.attempt("migrate", node_map={"n1": "n2"})
    assert refused.state == "refused" and {step.step for step in refused.steps} == {
        "preflight",
        "check-target",
    }
    for name in ("fixed", "folder", "service"):
        assert f"/tmp/{name} is taken by a file that is not the job's on n2" in refused.error
    assert fixed.read_text() == "another's"

    other.finish()
    lab.exec("n2", "rm", "-r", "/tmp/fixed", "/tmp/folder")
    middle = b"a" * 10_000 + b"b" + b"a" * 9_999  # which only the image can tell from the job's
    (alike := on(lab, "n2", "/tmp/alike")).write_bytes(middle)
    job.do("checkpoint", stop=True)
    assert "/tmp/alike is taken" in job.attempt("restore", node_map={"n1": "n2"}).error
    assert alike.read_bytes() == middle and not fixed.exists()


def test_an_ordinary_users_files_and_working_folder_come_back_as_theirs(lab, new_job):
    before = """
        work=$(mktemp -d); echo kept > $work/note; chmod 640 $work/note; chgrp 5 $work/note
        echo unread > $work/closed; chmod 0 $work/closed; mkdir $work/sealed; echo in > $work/sealed/file
        chmod 500 $work/sealed; exec 3< /tmp/roots; echo output > result
    """
    after = """
        stat -c '%u %g %a' $work $work/note $work/closed $work/sealed /tmp/roots .
        cat $work/note $work/sealed/file result - <&3
    """
    on(lab, "n1", "/tmp/roots").write_text("root's\n")
    job = new_job(UsersJob)
    job.start(before, after, on(lab, "n1", "/tmp"))
    job.do("checkpoint", stop=True)
    job.do("restore", node_map={"n1": "n2"})
    on(lab, "n2", f"{job.inside}/go").touch()
    modes = [
        f"{USER} {rights}"
        for rights in (f"{USER} 700", "5 640", *(f"{USER} {m}" for m in (0, 500, 644, 755)))
    ]
    assert job.finish().splitlines() == [*modes, "kept", "in", "output", "root's"]


def test_a_checkpoint_includes_what_it_is_told_to_and_says_what_it_cannot_know(lab, new_job):
    lab.exec("n1", "sh", "-c", "mkdir -p /tmp/given-later /tmp/ram; mount -t ramfs ram /tmp/ram")
    on(lab, "n1", "/tmp/given-later/data").write_text("data")
    job = new_job(Script)
    (job.folder / "alias").symlink_to("/tmp/given-later")
    before = """
        os.mkdir("own")  # on another file system than /tmp, and named only inside the job
        subprocess.Popen(["sleep", "600"], env={"TMPDIR": os.path.abspath("own")})
        open("own/made", "w").close()
    """
    job.start(before, env={"TMP": "/tmp/ram"})
    refused = job.attempt("checkpoint", includes=["/tmp/misspelt"])
    assert refused.state == "refused" and "--include /tmp/misspelt cannot be saved on n1" in refused.error

    only = job.do("checkpoint", files_only=True, includes=[str(job.folder / "alias")])
    saved = job.do("checkpoint", stop=True, includes=[str(job.folder / "alias")])
    (warning,) = saved.warnings
    assert "cannot tell what the job made in /tmp/ram" in warning
    for checkpoint in (saved, only):
        lab.exec("n2", "rm", "-rf", "/tmp/given-later", job.folder / "own")
        job.do("restore", checkpoint=checkpoint.id, node_map={"n1": "n2"})
        assert on(lab, "n2", "/tmp/given-later/data").read_text() == "data"
        wait_until((job.folder / "own/made").exists)
        job.do("kill")


def test_the_record_keeps_none_of_the_nodes_file_systems_from_being_unmounted(lab, new_job):
    prepare = "mkdir /tmp/disks; mount -t tmpfs --make-shared disks /tmp/disks; mkdir /tmp/disks/one"
    lab.exec("n1", "sh", "-ec", f"{prepare}; mount -t tmpfs one /tmp/disks/one")
    job = new_job(Script).start("open('/tmp/disks/one/file', 'w').close()", env={"TMP": "/tmp/disks/one"})
    lab.exec("n1", "umount", "/tmp/disks/one")
    job.finish()


@pytest.mark.full
def test_the_record_outlasts_a_flood_of_files_that_come_and_go(lab, new_job):
    before = """
        import tempfile
        os.mkdir("/tmp/before-the-flood")
        for _ in range(120_000):
            tempfile.NamedTemporaryFile().close()
        os.mkdir("/tmp/many")
        for number in range(3000):
            open(f"/tmp/many/{number}", "w").write(str(number))
    """
    after = """
        assert os.path.isdir("/tmp/before-the-flood")
        assert all(open(f"/tmp/many/{number}").read() == str(number) for number in range(3000))
    """
    job = new_job(Script).start(before, after)
    job.do("migrate", node_map={"n1": "n2"})
    job.finish()
