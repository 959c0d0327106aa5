"""A job whose two nodes have been swapped, beside one that was restored in place. The two take turns.

All runs on one processor, since waking another varies by more than translation could cost.
"""

import os
import statistics
import tempfile
from contextlib import contextmanager

from ranksnap.node.linux import cgroups
from ranksnap.node.network import perch
from tests.cluster import BRIEF_READINGS, Cluster
from tests.network.obedient import Obedient

TURNS = 41
_ONE_PROCESSOR = "import os\nos.sched_setaffinity(0, [min(os.sched_getaffinity(0))])"
_SERVER = """
    def echo(connection):
        with connection:
            while data := connection.recv(1 << 20):
                if data[-1]:
                    connection.send(b"!")

    listener = socket.create_server(("", 0), backlog=4096)
    in_background(lambda: echo(listener.accept()[0]))
    listener.getsockname()[1]
"""
_CLIENT = """
    def seconds_for(count, work):
        start = time.perf_counter()
        for _ in range(count):
            work()
        return (time.perf_counter() - start) / count

    def measure(address):
        with socket.create_connection(address) as line:
            line.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            trip = seconds_for(5000, lambda: (line.send(b"!"), line.recv(1)))
            block = bytes(1 << 20) + b"!"
            mib = seconds_for(300, lambda: (line.sendall(block), line.recv(1)))
        anew = seconds_for(200, lambda: socket.create_connection(address).close())
        return {"round trip, us": trip * 1e6, "a MiB, us": mib * 1e6, "a new connection, us": anew * 1e6}
    0
"""


@contextmanager
def _outside_the_root_cgroup():
    """There only the moved job would get a cgroup, and pay for the accounting that any cgroup brings."""
    before, seat = list(map(str, cgroups.folders(os.getpid()))), perch.find(())
    cgroups.join(os.getpid(), [str(seat.folder)])
    try:
        yield
    finally:
        cgroups.join(os.getpid(), before)
        seat.leave()


def measure(_repeats):
    with _outside_the_root_cgroup(), tempfile.TemporaryDirectory() as home:
        lab = Cluster(home, **BRIEF_READINGS)
        try:
            jobs = {"unmoved": Obedient(lab.up()).start("n1", "n2"), "moved": Obedient(lab).start("n1", "n2")}
            for member in (member for job in jobs.values() for member in job.members):
                member(_ONE_PROCESSOR)
            ports = {name: job.members[0](_SERVER) for name, job in jobs.items()}
            jobs["unmoved"].do("checkpoint", stop=True)
            jobs["unmoved"].do("restore")
            jobs["moved"].move(n1="n2", n2="n1")
            readings = {name: [] for name in jobs}
            for job in jobs.values():
                job.members[1](_CLIENT)
            for _ in range(TURNS):
                for name, job in jobs.items():
                    readings[name].append(job.members[1](f"measure(('10.77.0.1', {ports[name]}))"))
        finally:
            lab.down()
    return {figure: _compared(readings, figure) for figure in readings["moved"][0]}


def _compared(readings, figure):
    values = {name: [reading[figure] for reading in own] for name, own in readings.items()}
    ratios = [moved / unmoved for moved, unmoved in zip(values["moved"], values["unmoved"], strict=True)]
    medians = {name: round(statistics.median(own), 1) for name, own in values.items()}
    return medians | {"quartiles of the ratio": [round(q, 2) for q in statistics.quantiles(ratios)]}
