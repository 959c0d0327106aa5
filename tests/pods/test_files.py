"""What a container has written to its root and to its emptyDirs comes back in the next pod."""

import os
import socket
import stat

import pytest

from ranksnap.node.linux import wire
from ranksnap.toolchain.commands import run
from tests.pods.runtime import RUN, Pod
from tests.pods.test_network import stop

pytestmark = [pytest.mark.root, pytest.mark.full]

CHANGE = """
import mmap, os, shutil
def write(path, data):
    os.makedirs(os.path.dirname(path), exist_ok=True)
    with open(path, "wb") as file:
        file.write(data)

os.remove("/etc/xattr.conf")
shutil.rmtree("/etc/cron.daily")
shutil.rmtree("/etc/dpkg"); write("/etc/dpkg/only", b"in an opaque folder")
os.remove("/etc/fstab"); write("/etc/fstab/inside", b"it was a file")
shutil.rmtree("/etc/apt"); os.symlink("/scratch", "/etc/apt")
os.chmod("/bin/cat", 0o700)
for top in ("/made", "/tmp/made", "/scratch/made", "/memory/made"):
    write(f"{top}/weights", os.urandom(8 << 20))
    write(os.fsencode(top) + b"/odd \\xff\\n", b"name")
    write(f"{top}/tool", b"#!/bin/sh"); os.chown(f"{top}/tool", 7, 8); os.chmod(f"{top}/tool", 0o4751)
    os.link(f"{top}/tool", f"{top}/twin")
    os.symlink("/nowhere", f"{top}/link"); os.lchown(f"{top}/link", 9, 9)
    os.mkfifo(f"{top}/pipe"); os.mkdir(f"{top}/closed", 0o500)
    write(f"{top}/holes", b"x"); os.truncate(f"{top}/holes", 1 << 26)
os.setxattr("/made/weights", "user.origin", b"\\0here")
os.setxattr("/made/tool", "security.capability", bytes.fromhex("0100000200200000" + "00" * 12))
os.remove("/scratch/unwanted")
write("/declared/note", b"in a volume of the image")
write("/scratch/private/kept", b"of the first pod")
log = open("/made/log", "ab", buffering=0); log.write(b"before ")
write("/made/mapped", bytes(4096))
with open("/made/mapped", "r+b") as file:
    mapped = mmap.mmap(file.fileno(), 0)
os.chdir("/tmp/made")
door = socket.create_server("/scratch/door", family=socket.AF_UNIX)

# A page that is dirty already is written again without a change to the file's times.
import itertools, threading, time
counter, behind = itertools.count(1), []
def count():
    last = 0
    for number in counter:
        if int.from_bytes(mapped[:8]) != last:
            behind.append(number)
        mapped[:8] = (last := number).to_bytes(8)
        time.sleep(0.002)
threading.Thread(target=count, daemon=True).start()
"""
LOOK = """
import hashlib, os, stat
result = {}
for top in ("/etc", "/bin/", "/made", "/tmp", "/scratch", "/memory", "/declared"):
    for folder, folders, files in os.walk(top):
        for path in (os.path.join(folder, name) for name in folders + files):
            now = os.lstat(path)
            if path in ("/etc/hosts", "/etc/hostname", "/etc/resolv.conf", "/made/mapped"):
                continue
            if stat.S_ISSOCK(now.st_mode) or "private" in path:
                continue
            seen = [now.st_mode, now.st_uid, now.st_gid, now.st_mtime_ns]
            if stat.S_ISLNK(now.st_mode):
                seen.append(os.readlink(path))
            elif stat.S_ISREG(now.st_mode):
                seen += [now.st_nlink, now.st_size, now.st_blocks < 64]
                seen += [hashlib.sha1(open(path, "rb").read(9 << 20)).hexdigest()]
                seen += [[name, os.getxattr(path, name).hex()] for name in sorted(os.listxattr(path))]
            result[ascii(path)] = seen
"""


def started(node, job, prepare=lambda scratch: None, **options):
    """An init container has filled one emptyDir. The other is in memory."""
    pod = Pod(node, "team", "web")
    scratch, memory = pod.empty_dir("scratch"), pod.empty_dir("memory")
    run(*node.enter, "mount", "-t", "tmpfs", "memory", memory)
    (scratch / "unwanted").write_text("from the init container")
    prepare(scratch)
    mounts = {"/scratch": scratch, "/memory": memory, "/deep/cache": pod.empty_dir("cache")} | options.pop(
        "mounts", {}
    )
    return pod.start_job(job.label, mounts=mounts, env={"RANKSNAP_LEAVE_OUT": "/scratch/private"}, **options)


def test_they_come_back_as_they_were_at_the_dump_and_lead_to_no_file_of_the_nodes(nodes, job, cluster):
    first = started(nodes[0], job)
    first.do(CHANGE)
    before = first.do(LOOK)
    saved = stop(job, first)
    (outside := cluster.home / "outside").mkdir()
    (outside / "file").write_text("the node's")

    def get_in_the_way(scratch):
        (scratch / "made").mkdir()
        (scratch / "made/closed").symlink_to(outside)
        (scratch / "made/weights").symlink_to(outside / "file")
        (scratch / "made/tool").hardlink_to(outside / "file")
        (scratch / "stray").symlink_to(outside)
        (scratch / "private").mkdir()
        (scratch / "private/own").touch()
        with socket.socket(socket.AF_UNIX) as sidecar, wire.short_path(scratch / "sidecar") as name:
            sidecar.bind(name)

    second = started(nodes[1], job, get_in_the_way)

    assert second.do(LOOK) == before and "'/etc/dpkg/only'" in before
    assert second.do("log.write(b'after'); result = open('/made/log').read(), behind") == ["before after", []]
    second.do("socket.socket(socket.AF_UNIX).connect('/scratch/door')")
    scratch = second.empty_dir("scratch")
    assert os.listdir(scratch / "private") == ["own"] and (scratch / "sidecar").is_socket()
    assert [(path.name, path.read_text()) for path in outside.iterdir()] == [("file", "the node's")]
    assert stat.S_IMODE((outside / "file").stat().st_mode) == 0o644 and outside.stat().st_mode & stat.S_IWUSR
    # Only the emptyDir in memory had to wait for the pause.
    notes = {step.step: step.note for step in saved.steps}
    assert "copied 24 MiB" in notes["stage"] and "copied 8 MiB" in notes["dump"]


def test_a_pod_that_would_not_bring_them_back_is_refused_and_keeps_its_files(nodes, job, cluster):
    first = started(nodes[0], job)
    first.do("import os, stat; os.mknod('/tmp/null', stat.S_IFCHR, os.makedev(1, 3))")
    assert "has made the device /tmp/null" in job.attempt("checkpoint").error
    first.do("os.remove('/tmp/null'); os.mkdir('/data'); open('/data/results', 'w').write('its own')")
    first.do("os.rename('/deep', '/moved'); os.mkdir('/deep'); os.symlink('/share', '/deep/cache')")
    assert "/deep/cache is not the folder of the emptyDir" in job.attempt("checkpoint").error
    first.do("os.remove('/deep/cache'); os.rename('/moved', '/deep')")
    stop(job, first)

    other = started(nodes[1], job, image="server:2")
    assert other.exit_code() == 1 and "ran in the image localhost/server:1 (sha256:" in other.log()
    assert "has localhost/server:2 (sha256:" in other.log()
    (lasting := cluster.home / "lasting").mkdir()
    (lasting / "results").touch()
    other = started(nodes[1], job, mounts={"/scratch": lasting})
    assert other.exit_code() == 1 and "had an emptyDir at /scratch" in other.log()
    other = started(nodes[1], job, mounts={"/data": lasting})
    assert other.exit_code() == 1 and "cannot put /data/results back: this pod has a mount" in other.log()
    assert [(path.name, path.read_text()) for path in lasting.iterdir()] == [("results", "")]


def test_a_replica_on_the_same_node_has_them_too_and_keeps_its_own(nodes, job):
    first = started(nodes[0], job)
    first.do("logs = [open(f'{top}/log', 'ab', 0) for top in ('', '/tmp', '/scratch')]")
    write = "[log.write(b'%s') for log in logs]; result = [open(log.name).read() for log in logs]"
    assert first.do(write % "saved") == ["saved"] * 3
    job.do("checkpoint")
    second = Pod(nodes[0], "team", "web")
    mounts = {at: second.empty_dir(at.replace("/", "")) for at in ("/scratch", "/memory", "/deep/cache")}
    second.start([*RUN, f"--job={job.name}-copy", f"--from={job.name}", "--", "false"], mounts=mounts)

    assert second.do(write % ", replica", port=8001) == ["saved, replica"] * 3
    assert first.do(write % ", original", port=8001) == ["saved, original"] * 3
