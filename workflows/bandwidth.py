"""Measuring a running job's bandwidth. A measurement that fails is recorded, and fails nothing else."""

import asyncio

from temporalio import workflow

from ranksnap.activities.node import Node
from ranksnap.model.bandwidth import Reading, Samples, combine, compare
from ranksnap.model.errors import RanksnapError
from ranksnap.model.events import BandwidthMeasured
from ranksnap.model.steps import Done, Watched, WatchOrder
from ranksnap.workflows.calls import Patience
from ranksnap.workflows.saga import Saga

_SECONDS = 60.0
_LOOKS = 3
"""A job needs a moment to get back to speed, and a real slowdown is still there after it."""


async def measure(saga: Saga, step: str) -> Reading:
    """Counts every node's traffic, then probes pairs of nodes."""
    limits = saga.attempt.limits
    patience = Patience(limits.lease_seconds, min(limits.step_seconds, _SECONDS))
    nodes = list(saga.calls)
    servers = dict(zip(nodes[::2], [*nodes[1::2], nodes[0]], strict=False)) if len(nodes) > 1 else {}
    serving, started = set(servers.values()), workflow.now()
    saga.operation.index.step(step)
    failures: dict[str, RanksnapError] = {}

    async def watch(node: str) -> Watched:
        order = WatchOrder(serve_probe=node in serving)
        result = (await saga.call(node, Node.sample_traffic, order, patience)).result
        if isinstance(result, RanksnapError):
            failures[node] = result
            return Watched(traffic=Samples(note=f"{node}: {result}"), probe=None)
        return result

    watched = dict(zip(nodes, await asyncio.gather(*map(watch, nodes)), strict=True))

    async def probe(node: str) -> Samples:
        if node in failures or not (server := watched[servers[node]].probe):
            return Samples()
        result = (await saga.call(node, Node.probe, server, patience)).result
        if isinstance(result, RanksnapError):
            failures[node] = result
            return Samples(note=f"{node}: {result}")
        return result.samples

    probes = await asyncio.gather(*map(probe, servers))
    for node in nodes:
        saga.operation.journal.step(step, node, started, failures.get(node, Done()))
    return combine([result.traffic for result in watched.values()], probes)


async def verify(saga: Saga, before: Reading) -> None:
    operation = saga.operation
    for _ in range(_LOOKS):
        operation.journal.flush()
        after = Reading() if operation.cancelled else await measure(saga, "verify-bandwidth")
        bandwidth = compare(before, after, saga.attempt.limits.degraded_below)
        if bandwidth.verdict != "degraded":
            break
    operation.journal.add(BandwidthMeasured(bandwidth=bandwidth))
