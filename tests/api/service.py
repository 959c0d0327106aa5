"""A real server, PostgreSQL and Temporal, with no node. Jobs are put straight into the ledger."""

import asyncio
import secrets
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest

from ranksnap.api.client import Client
from ranksnap.lab.services import SERVICES
from ranksnap.ledger import Ledger
from tests.cluster import Cluster
from tests.ledger import facts


class Service(Cluster):
    def revive(self):
        """Starts what has died, and returns when the server is healthy."""
        self.endpoints = self.services.start("postgres", "temporal", "server")

    def http(self, token=None):
        headers = {"Authorization": f"Bearer {token}"} if token else {}
        return httpx.Client(
            base_url=self.endpoints.api, headers=headers, trust_env=False, timeout=60, verify=False
        )

    def client(self, token=None):
        return Client(self.endpoints.api, token or self.endpoints.token)

    def record(self, *events):
        async def append():
            ledger = Ledger(self.endpoints.database)
            await ledger.append(events)
            await ledger.close()

        with ThreadPoolExecutor(1) as thread:
            thread.submit(asyncio.run, append()).result()

    def job(self, size=2):
        """A job with one member, on a node that never answers. With `size=1` it counts as running."""
        name = f"job-{secrets.token_hex(4)}"
        self.record(facts.joined("absent", size, keeper=secrets.token_hex(8), job=name))
        return name


@pytest.fixture(scope="module")
def service(tmp_path_factory):
    service = Service(tmp_path_factory.mktemp("service"))
    try:
        service.revive()
        yield service
    finally:
        service.services.stop(*SERVICES)
