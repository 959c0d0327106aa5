"""Measuring a running job's bandwidth. A measurement that fails is recorded, and fails nothing else."""

import asyncio

from temporalio import workflow

from ranksnap.model import steps
from ranksnap.model.bandwidth import Reading, Samples, combine, compare
from ranksnap.model.batches import Patience
from ranksnap.model.errors import RanksnapError
from ranksnap.model.events import BandwidthMeasured
from ranksnap.model.sampling import LOOKS_AT_A_FALL, Baseline, Look, Verification, looked_again
from ranksnap.model.step import Entry
from ranksnap.model.steps import Done, Probed, Watched, WatchOrder
from ranksnap.workflows.operation import Operation
from ranksnap.workflows.saga import Saga

_SECONDS = 60.0
_INTERVALS = "bandwidth-intervals"


class Bandwidth:
    def __init__(self, operation: Operation, before: Reading | None = None) -> None:
        self._operation = operation
        self._limits = operation.admission.limits
        self._before = before

    @property
    def before(self) -> Reading:
        return self._before or Reading()

    async def baseline(self, saga: Saga) -> None:
        """Once, however many attempts there are."""
        self._operation.journal.flush()
        if self._before:
            return
        hurried = self._operation.request.trigger == "signal" or not workflow.patched(_INTERVALS)
        baseline = Baseline(self._limits, hurried=hurried)
        await _measure(saga, steps.BASELINE, baseline)
        self._before = baseline.reading

    async def verify(self, saga: Saga) -> None:
        if not workflow.patched(_INTERVALS):
            await self._verify_by_single_looks(saga)
            return
        self._operation.journal.flush()
        verification = Verification(self._limits, self.before)
        if not self._operation.cancelled:
            await _measure(saga, steps.VERIFY_BANDWIDTH, verification)
        self._operation.journal.add(BandwidthMeasured(bandwidth=verification.result))

    def record_baseline(self) -> None:
        """For a job that does not go on."""
        self._record(Reading())

    async def _verify_by_single_looks(self, saga: Saga) -> None:
        for _ in range(LOOKS_AT_A_FALL):
            self._operation.journal.flush()
            single = Baseline(self._limits, hurried=True)
            if not self._operation.cancelled:
                await _measure(saga, steps.VERIFY_BANDWIDTH, single)
            if not looked_again(self.before, single.reading, self._limits.degraded_below):
                break
        self._record(single.reading)

    def _record(self, after: Reading) -> None:
        result = compare(self.before, after, self._limits.degraded_below)
        self._operation.journal.add(BandwidthMeasured(bandwidth=result))


async def _measure(saga: Saga, step: Entry, reading: Baseline | Verification) -> None:
    """Looks for as long as the reading asks, and every node answers."""
    operation, started = saga.operation, workflow.now()
    operation.index.step(step)
    failures: dict[str, RanksnapError] = {}
    wanted: Look | None = "both"
    while wanted:
        begun = workflow.now()
        look = await _look(saga, wanted, failures)
        wanted = reading.add(look, (workflow.now() - begun).total_seconds())
        if failures or operation.cancelled:
            break
    for node in saga.keepers:
        operation.journal.step(step, node, started, failures.get(node, Done()))


async def _look(saga: Saga, wanted: Look, failures: dict[str, RanksnapError]) -> Reading:
    """Counts every node's traffic, then probes pairs of nodes."""
    limits = saga.attempt.limits
    patience = Patience(limits.lease_seconds, min(limits.step_seconds, _SECONDS))
    nodes = list(saga.keepers)
    probing = wanted == "both" and len(nodes) > 1
    servers = dict(zip(nodes[::2], [*nodes[1::2], nodes[0]], strict=False)) if probing else {}
    serving = set(servers.values())

    async def watch(node: str) -> Watched:
        order = WatchOrder(serve_probe=node in serving)
        result = (await saga.call(node, steps.SAMPLE_TRAFFIC, order, patience)).result
        if isinstance(result, RanksnapError):
            failures[node] = result
            return Watched(traffic=Samples(note=f"{node}: {result}"), probe=None)
        return result

    watched = dict(zip(nodes, await asyncio.gather(*map(watch, nodes)), strict=True))

    async def probe(node: str) -> Probed:
        if node in failures or not (server := watched[servers[node]].probe):
            unheard = next((name for name in (node, servers[node]) if name in failures), None)
            return Probed(samples=Samples(note=unheard and f"{unheard} could not take part"))
        result = (await saga.call(node, steps.PROBE, server, patience)).result
        if isinstance(result, RanksnapError):
            failures[node] = result
            return Probed(samples=Samples(note=f"{node}: {result}"))
        return result

    probes = await asyncio.gather(*map(probe, servers))
    traffic = [result.traffic for result in watched.values()]
    return combine(traffic, [probed.samples for probed in probes], [probed.back for probed in probes])
