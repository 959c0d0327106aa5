"""The server's worker, which runs the workflows, and its watch for those that were terminated."""

import asyncio
import logging
from contextlib import suppress
from datetime import UTC, datetime, timedelta

from temporalio.client import Client
from temporalio.exceptions import WorkflowAlreadyStartedError
from temporalio.worker import UnsandboxedWorkflowRunner, Worker

from ranksnap.activities.connection import SERVER_QUEUE, ByReference, keep_working
from ranksnap.activities.durable import activities_of
from ranksnap.activities.retention import Retention
from ranksnap.activities.server import Server
from ranksnap.activities.visibility import register_attributes
from ranksnap.ledger import Ledger
from ranksnap.model.errors import RanksnapError
from ranksnap.model.events import NewEvent, OperationFinished
from ranksnap.model.operation import Operation
from ranksnap.settings import Settings
from ranksnap.storage import Store
from ranksnap.workflows import housekeeping, nodes, resume, triggers
from ranksnap.workflows.checkpoint import CheckpointWorkflow
from ranksnap.workflows.client import answered, is_running
from ranksnap.workflows.fan_out import FanOutWorkflow
from ranksnap.workflows.key_exchange import KeyExchangeWorkflow, exchange_after_termination
from ranksnap.workflows.kill import KillWorkflow
from ranksnap.workflows.migrate import MigrateWorkflow
from ranksnap.workflows.restore import RestoreWorkflow
from ranksnap.workflows.retention import RetentionWorkflow, keep_retaining
from ranksnap.workflows.verify import VerifyWorkflow

log = logging.getLogger(__name__)

WORKFLOWS = (
    *(CheckpointWorkflow, RestoreWorkflow, MigrateWorkflow, KillWorkflow, FanOutWorkflow, RetentionWorkflow),
    *(housekeeping.ReportWorkflow, housekeeping.RemoveWorkflow, housekeeping.DropWorkflow),
    *(housekeeping.LogsWorkflow, housekeeping.LaunchWorkflow, nodes.NodeWorkflow, nodes.SurveyWorkflow),
    *(*resume.WORKFLOWS, *triggers.WORKFLOWS, VerifyWorkflow, KeyExchangeWorkflow),
)
_RECONCILE_SECONDS = 5.0
_EXPIRE_SECONDS = 3600.0


async def serve(client: Client, ledger: Ledger, store: Store, settings: Settings) -> None:
    def worker(connected: Client) -> Worker:
        return Worker(
            connected,
            task_queue=SERVER_QUEUE,
            workflows=WORKFLOWS,
            activities=[
                *activities_of(Server(settings, store, ledger)),
                *activities_of(Retention(store, ledger)),
            ],
            # The sandbox imports the code anew for each run. Replayed histories guard determinism.
            workflow_runner=UnsandboxedWorkflowRunner(),
            # So that another server takes over well within a lease. No shorter, since a query that waits
            # this long is sent again with the whole history, and a large job's queries then snowball.
            sticky_queue_schedule_to_start_timeout=timedelta(seconds=max(2, settings.lease_seconds / 4)),
        )

    async with asyncio.TaskGroup() as tasks:
        tasks.create_task(keep_working(settings, store, worker))
        tasks.create_task(_register(client))
        tasks.create_task(_reconcile(client, ledger, settings))
        tasks.create_task(keep_retaining(client, ledger, settings.retention_seconds))
        tasks.create_task(_expire(ByReference(store)))


async def _register(client: Client) -> None:
    while True:
        with suppress(RanksnapError):
            async with answered(client):
                await client.service_client.check_health()
                return await register_attributes(client)
        await asyncio.sleep(1)


async def _expire(values: ByReference) -> None:
    while True:
        await asyncio.sleep(_EXPIRE_SECONDS)
        with suppress(RanksnapError):
            await values.expire()


async def _reconcile(client: Client, ledger: Ledger, settings: Settings) -> None:
    """Closes operations whose workflow is gone without a last event, so that their jobs are free again."""
    while True:
        await asyncio.sleep(_RECONCILE_SECONDS)
        try:
            for operation in await ledger.open_operations():
                if not await is_running(client, operation.job, operation.id):
                    await exchange_after_termination(client, ledger, settings, operation)
                    await _close(client, ledger, await ledger.operation(operation.id))
        except RanksnapError as error:
            log.info("cannot look for terminated workflows: %s", error)


async def _close(client: Client, ledger: Ledger, operation: Operation) -> None:
    if operation.state != "running":
        return
    request = await ledger.request(operation.id)
    # With --stop, a manifest that the ledger never heard of may be all that is left of the job.
    if request.kind == "checkpoint" and not request.stop and not operation.checkpoint:
        with suppress(WorkflowAlreadyStartedError):
            async with answered(client):
                name = housekeeping.drop_id(operation.job, operation.id)
                await client.start_workflow(
                    housekeeping.DropWorkflow.run, operation.id, id=name, task_queue=SERVER_QUEUE
                )
    body = OperationFinished(
        outcome="failed",
        error="its workflow was terminated. Each node undoes its steps when its lease ends; check the job.",
    )
    key, now = f"{operation.id}/terminated", datetime.now(UTC)
    await ledger.append(
        [NewEvent(key=key, job=operation.job, operation=operation.id, time=now, actor="server", body=body)]
    )
