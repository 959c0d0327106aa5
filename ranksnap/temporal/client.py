"""Starting and cancelling workflows, for the API."""

import asyncio
import secrets
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress
from typing import Any, TypeVar

from temporalio.client import Client, WorkflowExecutionStatus, WorkflowFailureError, WorkflowHandle
from temporalio.common import WorkflowIDConflictPolicy, WorkflowIDReusePolicy
from temporalio.exceptions import WorkflowAlreadyStartedError
from temporalio.service import RPCError, RPCStatusCode

from ranksnap.activities.durable import from_temporal
from ranksnap.model.errors import NotFound, Unavailable
from ranksnap.model.events import CheckpointRemoved, NewEvent
from ranksnap.model.ids import workflow_id
from ranksnap.model.operation import Checkpoint, OperationRequest
from ranksnap.model.queues import SERVER_QUEUE
from ranksnap.model.retention import Retained, RetentionOrder
from ranksnap.workflows.housekeeping import RemoveWorkflow
from ranksnap.workflows.retention import RetentionWorkflow

A = TypeVar("A")
R = TypeVar("R")
Run = Callable[[Any, A], Awaitable[R]]

_ANSWER_SECONDS = 5.0


@asynccontextmanager
async def answered(client: Client, seconds: float | None = _ANSWER_SECONDS) -> AsyncIterator[None]:
    """Turns whatever goes wrong in a call to Temporal, or in the workflow it waits for, into our errors."""
    try:
        async with asyncio.timeout(seconds):
            yield
    except WorkflowFailureError as failure:
        raise from_temporal(failure.cause) from None
    except (RPCError, RuntimeError, TimeoutError) as error:
        if isinstance(error, RPCError) and error.status == RPCStatusCode.NOT_FOUND:
            raise NotFound(f"Temporal says: {error.message}.") from None
        where = client.service_client.config.target_host
        raise Unavailable(f"Temporal at {where} cannot be reached. Start it, then try again.") from None


async def start(
    client: Client, run: Run[A, R], argument: A, id: str, within: float = _ANSWER_SECONDS, **options: Any
) -> WorkflowHandle[Any, R]:
    """Or finds the workflow that is running under that id."""
    async with answered(client, within):
        joining = WorkflowIDConflictPolicy.USE_EXISTING
        return await client.start_workflow(
            run, argument, id=id, task_queue=SERVER_QUEUE, id_conflict_policy=joining, **options
        )


async def execute(client: Client, run: Run[A, R], argument: A, id: str, seconds: float, **options: Any) -> R:
    """Starts a workflow, and waits that long for its result."""
    handle = await start(client, run, argument, id, **options)
    async with answered(client, seconds):
        return await handle.result()


async def is_running(client: Client, job: str, operation: str) -> bool:
    return await is_open(client, workflow_id(job, operation))


async def is_open(client: Client, id: str) -> bool:
    try:
        async with answered(client):
            described = await client.get_workflow_handle(id).describe()
    except NotFound:
        return False
    return described.status == WorkflowExecutionStatus.RUNNING


class Operations:
    def __init__(self, client: Client) -> None:
        self._client = client

    async def start(self, request: OperationRequest) -> None:
        """A request whose id has been started before is not started again."""
        with suppress(WorkflowAlreadyStartedError):
            async with answered(self._client):
                await self._client.start_workflow(
                    request.kind,
                    request,
                    id=workflow_id(request.job, request.id),
                    task_queue=SERVER_QUEUE,
                    id_reuse_policy=WorkflowIDReusePolicy.REJECT_DUPLICATE,
                    static_summary=f"{request.title} of {request.job}",
                )

    async def cancel(self, job: str, id: str) -> None:
        async with answered(self._client):
            await self._client.get_workflow_handle(workflow_id(job, id)).cancel()

    async def remove(self, checkpoint: Checkpoint, actor: str, trace_id: str | None = None) -> None:
        event = NewEvent.now(checkpoint.job, CheckpointRemoved(checkpoint=checkpoint.id), actor, trace_id)
        name = f"{workflow_id(checkpoint.job, checkpoint.id)}/remove-{secrets.token_hex(4)}"
        await execute(self._client, RemoveWorkflow.run, event, name, 90)

    async def retain(self, order: RetentionOrder) -> Retained:
        """A run of its own, since one in progress may have planned before the caller's last change."""
        name = f"{order.job}/retention-{secrets.token_hex(4)}"
        return await execute(self._client, RetentionWorkflow.run, order, name, 600)
