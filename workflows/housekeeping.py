"""The small workflows: a node's reports, removing a checkpoint, logs, remote commands, and roll calls."""

import asyncio
from contextlib import suppress

from temporalio import workflow

from ranksnap.activities.errands import Errands
from ranksnap.activities.server import Server
from ranksnap.model.errors import RanksnapError, Refused
from ranksnap.model.events import CheckpointRemoved, NewEvent
from ranksnap.model.ids import workflow_id
from ranksnap.model.nodes import LaunchOrder, LogOrder
from ranksnap.model.operation import OperationRequest
from ranksnap.model.recovery import Roll, RollCall
from ranksnap.workflows.calls import errand, on_server

_JOIN_TRIES = 4
_DROP_SECONDS = 5.0


@workflow.defn(name="report")
class ReportWorkflow:
    """Takes an event from an agent, which has no way to the database of its own."""

    @workflow.run
    async def run(self, event: NewEvent) -> str | None:
        for tries_left in reversed(range(_JOIN_TRIES)):
            try:
                return await on_server(Server.record_report, event)
            except RanksnapError as error:
                if not (tries_left and isinstance(error, Refused)):
                    raise
            await workflow.sleep(0.5)  # the end of the job's last copy may be on its way
        return None


@workflow.defn(name="remove")
class RemoveWorkflow:
    @workflow.run
    async def run(self, event: NewEvent) -> None:
        assert isinstance(event.body, CheckpointRemoved)
        await on_server(Server.record_removal, event)
        await _drop(event.job, event.body.checkpoint, patience=60)


@workflow.defn(name="drop")
class DropWorkflow:
    """Frees what the store holds of a checkpoint, however long the store is away."""

    @workflow.run
    async def run(self, checkpoint: str) -> None:
        await on_server(Server.drop, checkpoint)


def drop_id(job: str, checkpoint: str) -> str:
    return f"{workflow_id(job, checkpoint)}/drop"


async def drop_in_background(request: OperationRequest) -> None:
    await _drop(request.job, request.id, _DROP_SECONDS)


async def _drop(job: str, checkpoint: str, patience: float) -> None:
    child = await workflow.start_child_workflow(
        DropWorkflow.run,
        checkpoint,
        id=drop_id(job, checkpoint),
        parent_close_policy=workflow.ParentClosePolicy.ABANDON,
    )
    with suppress(TimeoutError):
        await workflow.wait_condition(child.done, timeout=patience)


@workflow.defn(name="logs")
class LogsWorkflow:
    @workflow.run
    async def run(self, orders: list[tuple[str, LogOrder]]) -> list[str | None]:
        """Returns, for each order, why it failed."""
        return list(await asyncio.gather(*(self._export(node, order) for node, order in orders)))

    async def _export(self, node: str, order: LogOrder) -> str | None:
        try:
            await errand(node, Errands.export_log, order)
        except RanksnapError as error:
            return str(error)
        return None


@workflow.defn(name="launch")
class LaunchWorkflow:
    @workflow.run
    async def run(self, order: LaunchOrder) -> None:
        await errand(order.node, Errands.launch, order)


@workflow.defn(name="roll-call")
class RollCallWorkflow:
    @workflow.run
    async def run(self, calls: list[RollCall]) -> list[Roll]:
        return list(await asyncio.gather(*map(self._ask, calls)))

    async def _ask(self, call: RollCall) -> Roll:
        try:
            return await errand(call.node, Errands.answer_roll, call)
        except RanksnapError as error:
            return Roll(error=str(error)[:200])
