"""A job with more nodes than one workflow calls by itself. The nodes are simulated."""

import asyncio

from ranksnap.workflows.fan_out import BATCH
from tests.bench.scale import checkpoint, history_lengths
from tests.fakes.nodes import simulated_job


async def test_it_is_saved_through_child_workflows_and_rolled_back_when_one_node_fails(new_cluster):
    cluster, size = new_cluster(), BATCH + 2
    cluster.services.start("temporal", "postgres", "server")
    async with simulated_job(cluster, "wide", size) as keepers:
        saved = await asyncio.to_thread(checkpoint, cluster, "wide")
        assert saved.state == "succeeded", saved.error
        assert len({step.node for step in saved.steps if step.step == "upload"}) == size
        assert sum("/dump-" in child for child in await history_lengths(cluster, saved)) == 2

        for keeper in keepers:
            keeper.undone.clear()
        keepers[5].fails = "dump"
        failed = await asyncio.to_thread(checkpoint, cluster, "wide")
        assert (failed.state, failed.error) == ("rolled_back", "dump failed on wide-5: an injected fault")
        for keeper in keepers:
            assert keeper.undone[-3:] == ["cuda_checkpoint", "drain", "quiesce"] and not keeper.lease.holding
