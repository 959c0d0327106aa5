"""A checkpoint is restored on trial, where it can reach nothing, before it counts."""

import ctypes
import os

from tests.node.script import Script

_IN_ALL_EVENTS = 0xFFF
_HOLDS_MUCH = """
import ctypes, fcntl, mmap, pty
os.mkdir("held"); os.chdir("held")
log = open("log", "ab", buffering=0); log.write(b"x" * 8192); fcntl.flock(log, fcntl.LOCK_EX)
table = open("log", "r+b"); fcntl.lockf(table, fcntl.LOCK_EX); shared = mmap.mmap(table.fileno(), 0)
gone = open("gone", "w"); os.unlink("gone")
os.mkfifo("fifo"); fifo = os.open("fifo", os.O_RDWR)
listener = socket.socket(socket.AF_UNIX); listener.bind("listener"); listener.listen()
folder, terminal = os.open(".", os.O_RDONLY), pty.openpty()
libc = ctypes.CDLL(None); assert libc.inotify_add_watch(libc.inotify_init(), b"log", 2) > 0
server = socket.create_server(("10.77.0.1", 0))
near = socket.create_connection(server.getsockname()); far = server.accept()[0]
udp = socket.socket(type=socket.SOCK_DGRAM)
udp.setsockopt(socket.SOL_SOCKET, socket.SO_BINDTODEVICE, b"eth0"); udp.connect(("10.77.0.2", 9))
os.chdir("..")
"""
_STILL_HOLDS = """
near.send(b"once"); assert far.recv(99) == b"once"
socket.socket(socket.AF_UNIX).connect("held/listener")
print("ran", flush=True)
"""


def test_a_rehearsal_restores_all_that_the_running_job_holds_and_touches_none_of_it(new_job):
    job = new_job(Script).start(_HOLDS_MUCH, _STILL_HOLDS)
    libc = ctypes.CDLL(None)
    with open(libc.inotify_init1(os.O_NONBLOCK), "rb", buffering=0) as changes:
        read_only = 0x1 | 0x10 | 0x20  # the dump's own looks: access, open, and close without a write
        libc.inotify_add_watch(changes.fileno(), bytes(job.folder / "held"), _IN_ALL_EVENTS & ~read_only)
        saved = job.do("checkpoint")
        assert changes.read(4096) is None

    assert [step.state for step in saved.steps if step.step == "rehearse"] == ["completed"], saved.warnings
    steps = {step.step: step for step in saved.steps}
    assert steps["rehearse"].started > steps["resume"].started
    assert [checkpoint.rehearsed for checkpoint in job.api.checkpoints(job.name)] == [True]
    assert job.finish() == "ran\n"
