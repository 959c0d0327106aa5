"""The verdict of a real restore, over a link that is as it was and over one that is really slowed."""

from contextlib import contextmanager, nullcontext
from functools import partial

import pytest

from ranksnap.model.bandwidth import LOOK
from tests.cluster import USUAL_READINGS, wait_until
from tests.exchange import api

STREAM = """
import socket, sys, time
if sys.argv[1] == "n1":
    peer, _ = socket.create_server(("", 7711)).accept()
    print("connected", flush=True)
    while peer.recv(65536, socket.MSG_WAITALL):
        peer.sendall(bytes(65536))
else:
    while (peer := socket.socket()).connect_ex(("n1", 7711)):
        time.sleep(0.1)
    while peer.sendall(bytes(65536)) or peer.recv(65536, socket.MSG_WAITALL):
        time.sleep(0.005)
"""
UNEVEN = """
import random, socket, time
listener = socket.create_server(("127.0.0.1", 0))
sender = socket.create_connection(listener.getsockname())
receiver, _ = listener.accept()
print("connected", flush=True)
while receiver.recv(sender.send(bytes(int(10 ** random.uniform(0, 4)))), socket.MSG_WAITALL):
    time.sleep(0.05)
"""


@contextmanager
def running(lab, job, commands, ready):
    lab.start(job, commands)
    try:
        lab.wait_for_log(job, ready)
        yield
    finally:
        lab.ranksnap("kill", job, check=False)


def shape(lab, node, megabits):
    """With a queue that drops nothing, since Soft-RoCE takes a drop at the sender for a fatal error."""
    lab.exec(node, *f"tc qdisc replace dev eth0 root tbf rate {megabits}mbit burst 16k limit 64m".split())


@contextmanager
def slowed(lab, megabits):
    for node in ("n1", "n2"):
        shape(lab, node, megabits)
    try:
        yield
    finally:
        for node in ("n1", "n2"):
            lab.exec(node, "tc", "qdisc", "del", "dev", "eth0", "root", check=False)


@contextmanager
def halved(lab, node, megabits):
    shape(lab, node, megabits // 2)
    yield
    shape(lab, node, megabits)


def first_verdict(lab, job, link):
    """`unmeasured` is the right answer to a stall of the machine, so it alone gets two more tries."""
    for _ in range(3):
        lab.ranksnap("checkpoint", job, "--stop")
        with link():
            bandwidth = lab.ranksnap("restore", job, "--json").json["bandwidth"]
        if "unmeasured" not in (bandwidth["verdict"], bandwidth["probe"]["verdict"]):
            break
    return bandwidth


def check_verdicts(lab, job, transport, megabits, sender):
    """Over a link of that speed, and then with what `sender` sends halved."""
    bandwidth = first_verdict(lab, job, nullcontext)
    assert bandwidth["verdict"] == "comparable" and 0.5 < bandwidth["low"] < bandwidth["ratio"], bandwidth
    for figure in (bandwidth["traffic"], bandwidth["probe"]):
        assert figure["before"] > 0 and figure["after"] > 0, bandwidth
        assert figure["samples_after"]["transport"] == transport
    assert bandwidth["probe"]["samples_after"]["others"], "the probe did not count the job's own traffic"

    bandwidth = first_verdict(lab, job, partial(halved, lab, sender, megabits))
    assert bandwidth["verdict"] == "degraded" and 0 < bandwidth["ratio"] < bandwidth["high"] < 0.9, bandwidth
    assert bandwidth["probe"]["verdict"] == "degraded", bandwidth


@pytest.mark.full
def test_a_setting_says_how_long_a_reading_lasts(lab):
    idle = {"n1": ["sh", "-c", "echo ready; sleep 600"]}
    with lab.server_with(bandwidth_seconds=2), running(lab, "watched", idle, "ready"):
        steps = lab.ranksnap("checkpoint", "watched", "--stop", "--json").json["steps"]
    assert [step["seconds"] >= 2 for step in steps if step["step"] == "baseline"] == [True]


@pytest.mark.full
def test_a_checkpoint_on_a_signal_waits_for_one_look_only(lab):
    """Whereas one that was asked for goes on looking at a job so uneven."""
    run = ["lab", "exec", "n1", "--", "ranksnap", "run", "--job", "hurried", "--checkpoint-on", "TERM", "--"]
    with (
        lab.server_with(bandwidth_seconds=0.3, baseline_limit_seconds=20),
        lab.spawn(*run, "python3", "-c", UNEVEN) as job,
    ):
        try:
            assert job.stdout.readline() == "connected\n"
            wait_until(lambda: "running" in lab.ranksnap("show", "hurried", check=False).stdout, "the job")
            lab.ranksnap("checkpoint", "hurried")
        finally:
            job.terminate()
    with api(lab) as client:
        samples = {
            operation.requested: operation.bandwidth.traffic.samples_before
            for operation in client.operations("hurried", "succeeded")
        }
    asked, signalled = (len(samples[time].rates) for time in sorted(samples))
    assert 0 < signalled <= LOOK + 1 < asked


@pytest.mark.alone
def test_a_tcp_link_that_is_halved_in_one_direction_is_degraded(new_cluster):
    """The direction that the probe takes second. Unshaped, the lab's link is as fast as the CPU is free."""
    lab = new_cluster(**USUAL_READINGS, rehearse=False).up("--nodes", 2)
    commands = {node: ["python3", "-c", STREAM, node] for node in lab.nodes}
    with slowed(lab, 100), running(lab, "slow-tcp", commands, "connected"):
        check_verdicts(lab, "slow-tcp", "tcp", 100, "n1")


@pytest.mark.timeout(900)
def test_an_rdma_link_is_comparable_until_it_is_halved_in_one_direction(rdma_lab):
    """The direction that the probe takes second."""
    bench = "stdbuf -oL ib_write_bw -x 1 --qp-timeout 20 --tx-depth 8 --run_infinitely -D 1000"
    commands = {"n1": bench.split(), "n2": ["sh", "-c", f"until {bench} n1; do sleep 0.5; done"]}
    with slowed(rdma_lab, 20), running(rdma_lab, "slow-rdma", commands, "BW average"):
        check_verdicts(rdma_lab, "slow-rdma", "rdma", 20, "n2")
