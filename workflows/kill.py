"""Ending a job."""

import asyncio
from typing import Literal

from temporalio import workflow

from ranksnap.model import steps
from ranksnap.model.batches import Patience
from ranksnap.model.errors import RankLost, RanksnapError, Refused
from ranksnap.model.events import NodeLeft, OperationFinished
from ranksnap.model.steps import Dismissal
from ranksnap.workflows.operation import Operation
from ranksnap.workflows.saga import Saga


@workflow.defn(name="kill")
class KillWorkflow(Operation):
    @workflow.run
    async def run(self, request: object = None) -> OperationFinished:
        return await self.conduct(request)

    async def perform(self) -> None:
        job = self.admission.job
        if not job.live:
            raise Refused(f"job {job.name} is not running: it is {job.state}. There is nothing to kill.")
        keepers = job.keepers
        silent = await dismiss(Saga(self, keepers), "killed", Patience.of(steps.STOP, self.admission.limits))
        if silent and not self.request.force:
            raise RankLost(
                f"job {job.name} may still run on {', '.join(silent)}, where the agent does not answer. "
                "If you know that it is gone there, repeat this with --force."
            )
        for node in silent:
            self.journal.add(NodeLeft(node=node, keeper=keepers[node], reason="lost"))


async def dismiss(saga: Saga, reason: Literal["stopped", "killed"], patience: Patience) -> list[str]:
    """Ends the job on every node, cancelled or not. Returns the nodes that did not confirm it."""
    saga.operation.index.nodes(saga.keepers)
    saga.operation.index.step(steps.STOP)
    stops = (saga.attempt_on(node, steps.STOP, Dismissal(reason=reason), patience) for node in saga.keepers)
    silent = []
    for node, result in zip(saga.keepers, await asyncio.gather(*stops), strict=True):
        if isinstance(result, RanksnapError) or not result.departure:
            silent.append(node)
        else:
            saga.operation.journal.relay(result.departure)
    return silent
