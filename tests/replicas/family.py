"""A job of `jobs/commanded.py` and its replicas, each of which is told what to do through its own port."""

import json
import os
import secrets
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from textwrap import dedent

from ranksnap.api.schemas import NewReplica
from ranksnap.node.linux import syscalls
from tests.cluster import wait_until
from tests.exchange import JOBS, LabJob


def socket_on(lab, node):
    """One in that node's network."""
    pid = next(entry["pid"] for entry in lab.state["nodes"] if entry["name"] == node)

    def make():
        with syscalls.closing(os.open(f"/proc/{pid}/ns/net", os.O_RDONLY)) as network:
            syscalls.setns(network, syscalls.CLONE_NEWNET)
        return socket.socket()

    with ThreadPoolExecutor(1) as doomed:
        return doomed.submit(make).result()


def order(connection, port, code):
    with connection:
        connection.settimeout(120)
        connection.connect(("127.0.0.1", port))
        connection.sendall(dedent(code).encode())
        connection.shutdown(socket.SHUT_WR)
        return json.loads(b"".join(iter(lambda: connection.recv(1 << 16), b"")))


class Commanded(LabJob):
    def __init__(self, cluster):
        super().__init__(cluster)
        self.port = 10_000 + secrets.randbelow(20_000)
        self.replicas = []

    @property
    def command(self):
        return ["python3", self.cluster.put(JOBS / "commanded.py"), self.port]

    def start(self, *nodes, options=(), **exec_options):
        self.cluster.start(
            self.name, dict.fromkeys(nodes, self.command), options, cwd=self.folder, **exec_options
        )
        return self.wait_until_up()

    def wait_until_up(self):
        def answers(rank):
            with suppress(ConnectionError):
                return self("True", rank)

        for rank in range(self.api.job(self.name).size):
            wait_until(lambda rank=rank: answers(rank), "the job to listen")
        return self

    def __call__(self, code, rank=0):
        """Ranks go by the order of the nodes' names."""
        member = sorted(self.api.job(self.name).members, key=lambda member: member.node)[rank]
        return order(socket_on(self.cluster, member.node), member.ports.get(str(self.port), self.port), code)

    def relative(self):
        """A job that has yet to be started."""
        self.replicas.append(replica := Commanded(self.cluster))
        replica.port = self.port
        return replica

    def begin_replica(self, **options):
        replica = self.relative()
        return replica, self.api.replicate(self.name, NewReplica(name=replica.name, **options)).id

    def replicate(self, *each):
        """All at once."""
        begun = [self.begin_replica(**options) for options in each]
        for replica, operation in begun:
            replica.birth = self.outcome(operation)
            assert replica.birth.state == "succeeded", replica.birth.error
        return [replica for replica, _ in begun]

    def clean_up(self):
        for replica in self.replicas:
            replica.clean_up()
        super().clean_up()
