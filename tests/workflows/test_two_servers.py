"""Two servers share the work, and either can go away in mid-operation."""

import asyncio
import signal

import pytest
from temporalio.client import Client as Temporal

from ranksnap.api.client import Client
from ranksnap.lab.agent import RANKSNAP
from ranksnap.lab.daemon import Daemon
from ranksnap.lab.endpoints import Endpoints
from ranksnap.model.ids import workflow_id
from tests.cluster import wait_until
from tests.exchange import patiently

LEASE_SECONDS = 15
"""The default. Temporal waits 2 s for a dead server, which leaves the other too little of the rig's lease."""


@pytest.fixture
def cluster(rig):
    with rig.cluster.server_with(lease_seconds=LEASE_SECONDS):
        yield rig.cluster


@pytest.fixture
def servers(cluster):
    """Each server's process and API, by pid."""
    url = Endpoints.choose().api
    first, second = Daemon(cluster.home, "server"), Daemon(cluster.home, "second-server")
    own = {"RANKSNAP_API": url, "RANKSNAP_LEASE_SECONDS": str(LEASE_SECONDS)}
    second.start([*RANKSNAP, "server"], cluster.env | own)
    with Client(cluster.state["api"], token := cluster.state["token"]) as one, Client(url, token) as other:
        try:
            second.wait_until(lambda: patiently(other.tokens) is not None)
            yield {first.pid: (first.process, one), second.pid: (second.process, other)}
        finally:
            second.stop()


def workers(rig, job, id):
    """The pids that ran the operation's workflow so far, in order, and then those running its activities."""

    async def ask():
        temporal = await Temporal.connect(rig.cluster.state["temporal"])
        handle = temporal.get_workflow_handle(workflow_id(job.name, id))
        done = [
            e.workflow_task_completed_event_attributes.identity async for e in handle.fetch_history_events()
        ]
        busy = [a.last_worker_identity for a in (await handle.describe()).raw_description.pending_activities]
        return [int(identity.partition("@")[0]) for identity in done + busy if identity]

    return asyncio.run(ask())


@pytest.mark.parametrize(
    ("step", "end"),
    [
        ("dump", signal.SIGTERM),
        ("dump", signal.SIGKILL),
        ("commit", signal.SIGKILL),
    ],
)
@pytest.mark.full
def test_the_other_server_finishes_what_one_was_doing(rig, servers, step, end):
    job = rig.start()
    id = rig.hold(job, step)
    leaving = [pid for pid in workers(rig, job, id) if pid in servers][-1]
    (staying,) = set(servers) - {leaving}
    process, _ = servers[leaving]
    process.send(end)
    wait_until(lambda: not process.alive(), "the end of a server")
    rig.release()

    own_api, job.api = job.api, servers[staying][1]
    try:
        operation = job.outcome(id)
        assert operation.state == "succeeded", operation.error
        assert workers(rig, job, id)[-1] == staying
        assert [checkpoint.id for checkpoint in job.api.checkpoints(job.name)] == [id]
        assert job.api.verify().intact
        job.advance()
        rig.assert_tidy(job)
        job.finish()
    finally:
        job.api = own_api


@pytest.mark.full
def test_both_servers_take_operations(rig, servers):
    job, seen = rig.start(), set()

    def both_have_worked():
        seen.update(workers(rig, job, job.do("checkpoint", dry_run=True).id))
        return seen == set(servers)

    wait_until(both_have_worked, "each server to take an operation", timeout=180)
    job.finish()
