"""How often the verdict is right, over many restores of jobs that send in bursts."""

import subprocess
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.cluster import USUAL_READINGS
from tests.exchange import LabJob

BURSTS = """
import random, socket, sys, time
node, first, size, shortest, longest = sys.argv[1], sys.argv[2], *map(float, sys.argv[3:])
if node == first:
    peer, _ = socket.create_server(("", 7712)).accept()
    print("connected", flush=True)
    while peer.recv(int(size), socket.MSG_WAITALL):
        peer.sendall(b".")
else:
    while (peer := socket.socket()).connect_ex((first, 7712)):
        time.sleep(0.1)
    while peer.sendall(bytes(int(size))) or peer.recv(1):
        time.sleep(random.uniform(shortest, longest))
"""
MBIT = 100
JOBS = [(0.5e6, 0.2, 0.2), (3e6, 0.7, 0.7), (10e6, 1.5, 1.5), (2e6, 0.0, 1.0)]
"""The bytes of a burst, and the shortest and longest gap. The third one's bursts outlast a look."""
RESTORES = 20


def shape(lab, nodes, mbit):
    for pid in (node["pid"] for node in lab.state["nodes"] if node["name"] in nodes):
        command = (
            f"nsenter -t {pid} -n tc qdisc replace dev eth0 root tbf rate {mbit}mbit burst 32k latency 50ms"
        )
        subprocess.run(command.split(), check=True)


def restores(lab, nodes, bursts):
    """Each checkpoint is restored twice: over half its link, and over all of it."""
    job, results = LabJob(lab), []
    shape(lab, nodes, MBIT)
    lab.start(job.name, {node: ["python3", "-c", BURSTS, node, nodes[0], *bursts] for node in nodes})
    lab.wait_for_log(job.name, "connected")
    for _ in range(RESTORES // len(JOBS)):
        job.do("checkpoint", stop=True)
        shape(lab, nodes, MBIT // 2)
        halved = job.do("restore").bandwidth
        job.do("kill")
        shape(lab, nodes, MBIT)
        results.append((halved, job.do("restore").bandwidth))
    job.clean_up()
    return results


@pytest.mark.full
@pytest.mark.alone
@pytest.mark.timeout(900)
def test_a_steady_link_is_comparable_and_a_halved_one_degraded(new_cluster):
    """With the default settings. A reading is mostly a wait, so the jobs run side by side, on a link each."""
    lab = new_cluster(rehearse=False, **USUAL_READINGS).up("--nodes", 2 * len(JOBS))
    pairs = zip(lab.nodes[::2], lab.nodes[1::2], strict=True)
    with ThreadPoolExecutor(len(JOBS)) as pool:
        results = [pair for own in pool.map(restores, [lab] * len(JOBS), pairs, JOBS) for pair in own]

    halved, steady = (Counter(result.verdict for result in side) for side in zip(*results, strict=True))
    seen = "\n".join(f"{r.verdict}: {r.low} to {r.high}, {r.notes}" for pair in results for r in pair)
    print(f"steady: {dict(steady)}; halved: {dict(halved)}")
    assert halved.total() == steady.total() == RESTORES
    assert steady["comparable"] >= 18 and not steady["degraded"], seen
    assert halved["degraded"] >= 18 and not halved["comparable"], seen
