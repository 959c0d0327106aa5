"""A pause that outlasts the job's own TCP timeouts."""

import socket
import time

import pytest

from ranksnap.node.linux import processes
from tests.node.script import Script

pytestmark = pytest.mark.root

IMPATIENT = """
    listener = socket.create_server(("n2", 0))
    near = socket.create_connection(listener.getsockname())
    far = listener.accept()[0]
    OPTIONS = {
        **{(socket.SOL_TCP, name): 1 for name in (socket.TCP_KEEPIDLE, socket.TCP_KEEPINTVL)},
        (socket.SOL_TCP, socket.TCP_USER_TIMEOUT): 1500,
        (socket.SOL_SOCKET, socket.SO_KEEPALIVE): 1,
    }
    for option, value in OPTIONS.items():
        near.setsockopt(*option, value)
    near.setsockopt(socket.SOL_TCP, socket.TCP_KEEPCNT, 1)
    open("descriptor", "w").write(str(near.fileno()))
"""
STILL_CONNECTED = """
    near.sendall(b"alive")
    assert far.recv(5) == b"alive"
    assert {option: near.getsockopt(*option) for option in OPTIONS} == OPTIONS
"""
OUTLAST_SECONDS = 3


@pytest.fixture
def job(rig):
    rig.jobs.append(Script(rig.cluster))
    return rig.jobs[-1].start(IMPATIENT, STILL_CONNECTED, node="n2")


def outlast(rig, job, step, kind):
    id = rig.hold(job, step, kind)
    time.sleep(OUTLAST_SECONDS)
    rank, fd = rig.stopped_processes()[-1], int((job.folder / "descriptor").read_text())
    with processes.borrowed_socket(rank, fd) as near:  # it would end a transfer whose reader is paused
        assert near.getsockopt(socket.SOL_TCP, socket.TCP_USER_TIMEOUT) == 0
    rig.release()
    assert (result := job.outcome(id)).state == "succeeded", result.error


def test_a_connection_outlives_its_timeouts_in_a_checkpoint_and_in_a_restore_and_keeps_them(rig, job):
    outlast(rig, job, "dump", "checkpoint")
    job.do("checkpoint", stop=True)
    outlast(rig, job, "restore", "restore")
    job.finish()


@pytest.mark.full
def test_a_keepers_successor_turns_them_on_again(rig, job):
    id = rig.hold(job, "dump")
    job.kill_keeper("n2")
    assert job.outcome(id).state == "rolled_back"
    job.finish()
