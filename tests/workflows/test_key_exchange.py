"""However a checkpoint of a GPUDirect job ends, its nodes learn each other's new keys."""

import asyncio
import re
import secrets
import shutil
from contextlib import closing

import pytest
from temporalio.client import Client

from ranksnap.api import schemas
from ranksnap.api.client import Client as Api
from ranksnap.model.ids import workflow_id
from ranksnap.model.rdma import RdmaUse
from ranksnap.node.ranks.rdma.packing import unpack
from ranksnap.temporal.client import is_open
from ranksnap.workflows.fan_out import BATCH
from ranksnap.workflows.late_exchange import exchange_id
from tests.bench.scale import checkpoint
from tests.cluster import Cluster, wait_until
from tests.exchange import LabJob
from tests.fakes.gpudirect import gpudirect_job
from tests.fakes.nodes import simulated_job
from tests.native.verbs_rig import build_memory_rank


@pytest.fixture(scope="module")
def program(tmp_path_factory, tools):
    return build_memory_rank(tmp_path_factory.mktemp("rank"), tools)


@pytest.fixture(scope="module")
def cluster(tmp_path_factory, tools):
    cluster = Cluster(tmp_path_factory.mktemp("home"), tools=tools, lease_seconds=6)
    try:
        cluster.services.start("temporal", "postgres", "server")
        yield cluster
    finally:
        cluster.down()


@pytest.fixture
def job():
    return f"job-{secrets.token_hex(4)}"


def temporal(cluster):
    return Client.connect(cluster.services.endpoints.temporal)


async def exchanged(cluster, operation):
    handle = (await temporal(cluster)).get_workflow_handle(exchange_id(operation.job, operation.id))
    await asyncio.wait_for(handle.result(), 120)


def send(keepers):
    """From GPU memory. The device aborts a rank that uses an old key."""
    for keeper in keepers:
        keeper.rank.tell("receive host")
        keeper.rank.tell("send gpu")


def arrived(keepers):
    return [keeper.rank.tell("count") for keeper in keepers]


def assert_all_know_all_keys(keepers):
    keys = [pair for keeper in keepers for pair in unpack(keeper.table().adapters[0].keys, 2)]
    assert len(keys) == len(keepers)
    for keeper in keepers:
        lines = (keeper.control / "verbs.ids").read_text().splitlines()
        assert sorted(line for line in lines if line.startswith("key")) == sorted(
            f"key {virtual} {real}" for virtual, real in keys
        )


async def test_ports_in_use_that_share_a_lid_are_refused_before_the_pause(cluster, job):
    async with simulated_job(cluster, job, 2) as keepers:
        keepers[0].rdma = RdmaUse(lids={"mlx5_0 port 1": 7, "mlx5_1 port 1": 8})
        keepers[1].rdma = RdmaUse(lids={"mlx5_0 port 1": 8})
        operation = await asyncio.to_thread(checkpoint, cluster, job)
        assert operation.state == "refused" and not keepers[0].asked["quiesce"]
        assert re.search(
            r"mlx5_1 port 1 on \S+ and mlx5_0 port 1 on \S+ both have the LID 8", operation.error
        )


async def test_a_rollback_exchanges_the_keys_itself(cluster, job, program):
    async with gpudirect_job(cluster, job, 2, program) as keepers:
        keepers[1].fails = "dump"
        operation = await asyncio.to_thread(checkpoint, cluster, job)
        assert operation.state == "rolled_back", operation.error
        send(keepers)
        assert arrived(keepers) == [1, 1]
        assert_all_know_all_keys(keepers)
        assert not keepers[0].asked["exchange_keys"]


@pytest.mark.parametrize(
    ("step", "size"),
    [
        ("dump", 2),
        pytest.param("reregister", 2, marks=pytest.mark.full),
        ("resume", 2),
        pytest.param("dump", BATCH + 1, marks=pytest.mark.full),
    ],
)
async def test_they_are_exchanged_when_a_node_is_back_and_other_operations_have_come_between(
    cluster, job, program, step, size
):
    async with gpudirect_job(cluster, job, size, program) as keepers:
        keepers[1].away_from = step
        operation = await asyncio.to_thread(checkpoint, cluster, job)
        assert operation.state == "failed"
        assert (await asyncio.to_thread(checkpoint, cluster, job)).state == "refused"
        send(keepers[1:])
        assert arrived(keepers[1:]) == [0]
        keepers[1].away = False
        await exchanged(cluster, operation)
        send(keepers)
        assert arrived(keepers) == [1, 2]
        assert_all_know_all_keys(keepers)
        assert f"workflow {exchange_id(job, operation.id)}" in operation.error


async def test_they_are_exchanged_once_memory_that_failed_to_register_does(cluster, job, program):
    async with gpudirect_job(cluster, job, 2, program) as keepers:
        dump = keepers[1]._dump
        keepers[1]._dump = lambda image: (dump(image), keepers[1].rank.tell("refuse gpu"))
        operation = await asyncio.to_thread(checkpoint, cluster, job)
        assert operation.state == "failed" and "cannot register GPU memory" in operation.error
        send(keepers[:1])
        assert arrived(keepers[:1]) == [0]
        keepers[1].rank.tell("allow gpu")
        await exchanged(cluster, operation)
        assert arrived(keepers[:1]) == [1]
        assert_all_know_all_keys(keepers)


async def test_the_ranks_that_outlive_a_node_after_the_dump_are_not_left_waiting(cluster, job, program):
    async with gpudirect_job(cluster, job, 2, program) as keepers:
        keepers[1].killed_in_pause = True
        await exchanged(cluster, await asyncio.to_thread(checkpoint, cluster, job))
        send(keepers[:1])
        assert arrived(keepers[:1]) == [1]


async def test_the_exchange_ends_with_a_job_whose_node_never_comes_back(cluster, job, program):
    async with gpudirect_job(cluster, job, 2, program) as keepers:
        keepers[1].away_from = "dump"
        operation = await asyncio.to_thread(checkpoint, cluster, job)
        assert await is_open(await temporal(cluster), exchange_id(job, operation.id))
        keepers[0].away = True
        with closing(Api(cluster.services.endpoints.api, cluster.services.endpoints.token)) as api:
            api.kill(job, schemas.NewKill(force=True))
        await exchanged(cluster, operation)


class Sender(LabJob):
    """On each of two real nodes, a rank that has GPU memory registered and counts its datagrams."""

    def start(self, program):
        shutil.copytree(program.parent, self.folder, dirs_exist_ok=True)
        orders = "echo register gpu; while sleep 0.1; do echo exchange host; done"
        script = f"({orders}) | LD_LIBRARY_PATH={self.folder} {self.folder}/rank >> {self.folder}/$0"
        self.cluster.start(self.name, {node: ["sh", "-c", script, node] for node in ("n1", "n2")})
        self.advance()
        return self

    def counts(self):
        files = (self.folder / node for node in ("n1", "n2"))
        return [file.read_text().count("\n") if file.exists() else 0 for file in files]

    def advance(self):
        before = self.counts()
        wait_until(lambda: all(b > a + 2 for a, b in zip(before, self.counts(), strict=True)), "datagrams")


@pytest.mark.parametrize("keepers_die", [False, pytest.param(True, marks=pytest.mark.full)])
def test_real_keepers_exchange_them_after_the_workflow_is_terminated(rig, program, keepers_die):
    rig.jobs.append(job := Sender(rig.cluster))
    id = rig.hold(job.start(program), "dump")

    async def terminate():
        await (await temporal(rig.cluster)).get_workflow_handle(workflow_id(job.name, id)).terminate()

    asyncio.run(terminate())
    for node in ("n1", "n2") if keepers_die else ():
        job.kill_keeper(node)
    rig.release()
    assert "terminated" in job.outcome(id).error
    job.advance()


@pytest.mark.full
def test_a_keepers_successor_exchanges_them_in_the_rollback(rig, program):
    rig.jobs.append(job := Sender(rig.cluster))
    id = rig.hold(job.start(program), "dump")
    job.kill_keeper("n2")
    assert (result := job.outcome(id)).state == "rolled_back", result.error
    job.advance()


@pytest.mark.full
def test_real_keepers_exchange_them_after_an_agent_was_away_for_longer_than_its_undos_wait(rig, program):
    rig.jobs.append(job := Sender(rig.cluster))
    id = rig.hold(job.start(program), "dump")
    rig.cluster.crash("n2-agent")
    rig.release()
    assert job.outcome(id).state == "failed"
    rig.heal()
    job.advance()
    job.do("checkpoint")
    job.advance()
