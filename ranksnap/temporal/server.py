"""The server's worker, which runs the workflows, and what the server does at intervals."""

import asyncio
import logging
from contextlib import suppress
from datetime import timedelta
from functools import partial

from temporalio.client import Client
from temporalio.worker import Worker
from temporalio.worker.workflow_sandbox import SandboxedWorkflowRunner, SandboxRestrictions

from ranksnap.activities.durable import activities_of
from ranksnap.activities.server import Server
from ranksnap.activities.visibility import register_attributes
from ranksnap.ledger import Ledger
from ranksnap.model.errors import RanksnapError
from ranksnap.model.queues import SERVER_QUEUE
from ranksnap.model.record import build_validators
from ranksnap.model.retention import RetentionOrder
from ranksnap.settings import Settings
from ranksnap.storage import Store
from ranksnap.temporal.client import answered, start
from ranksnap.temporal.codec import ByReference
from ranksnap.temporal.connection import keep_working
from ranksnap.temporal.terminated import keep_closing
from ranksnap.workflows import housekeeping, nodes, resume, triggers
from ranksnap.workflows.checkpoint import CheckpointWorkflow
from ranksnap.workflows.fan_out import FanOutWorkflow
from ranksnap.workflows.kill import KillWorkflow
from ranksnap.workflows.late_exchange import LateExchangeWorkflow
from ranksnap.workflows.migrate import MigrateWorkflow
from ranksnap.workflows.restore import RestoreWorkflow
from ranksnap.workflows.retention import RetentionWorkflow
from ranksnap.workflows.ticket import TicketWorkflow
from ranksnap.workflows.trial import TrialWorkflow
from ranksnap.workflows.verify import VerifyWorkflow

log = logging.getLogger(__name__)

WORKFLOWS = (
    *(CheckpointWorkflow, RestoreWorkflow, MigrateWorkflow, KillWorkflow, FanOutWorkflow, RetentionWorkflow),
    *(housekeeping.ReportWorkflow, housekeeping.RemoveWorkflow, housekeeping.DropWorkflow),
    housekeeping.RollCallWorkflow,
    *(housekeeping.LogsWorkflow, housekeeping.LaunchWorkflow, nodes.NodeWorkflow, nodes.SurveyWorkflow),
    *(*resume.WORKFLOWS, *triggers.WORKFLOWS, VerifyWorkflow, LateExchangeWorkflow, TrialWorkflow),
    TicketWorkflow,
)
_EXPIRE_SECONDS = 3600.0


def sandbox() -> SandboxedWorkflowRunner:
    """It imports `workflows/` anew for each run. Of the activities, a workflow uses only the names."""
    build_validators()  # or they would be built in the sandbox, and keep its stand-ins for `datetime`
    shared = SandboxRestrictions.default.with_passthrough_modules("ranksnap.model", "ranksnap.activities")
    return SandboxedWorkflowRunner(restrictions=shared)


def server_worker(client: Client, ledger: Ledger, store: Store, settings: Settings) -> Worker:
    return Worker(
        client,
        task_queue=SERVER_QUEUE,
        workflows=WORKFLOWS,
        activities=activities_of(Server(settings, store, ledger)),
        workflow_runner=sandbox(),
        workflow_failure_exception_types=[RanksnapError],
        # So that another server takes over well within a lease. No shorter, since a query that waits
        # this long is sent again with the whole history, and a large job's queries then snowball.
        sticky_queue_schedule_to_start_timeout=timedelta(seconds=max(2, settings.lease_seconds / 4)),
    )


async def serve(client: Client, ledger: Ledger, store: Store, settings: Settings) -> None:
    worker = partial(server_worker, ledger=ledger, store=store, settings=settings)
    async with asyncio.TaskGroup() as tasks:
        tasks.create_task(keep_working(settings, store, worker))
        tasks.create_task(_register(client))
        tasks.create_task(keep_closing(client, ledger, store, settings))
        tasks.create_task(_keep_retaining(client, ledger, settings.retention_seconds))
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


async def _keep_retaining(client: Client, ledger: Ledger, seconds: float) -> None:
    """Every server does this. The workflow's id lets only one of them run it for a job at a time."""
    while True:
        await asyncio.sleep(seconds)
        try:
            for job in await ledger.retention.jobs_with_surplus():
                order = RetentionOrder(job=job, actor="retention")
                await start(client, RetentionWorkflow.run, order, f"{job}/retention")
        except RanksnapError as error:
            log.info("cannot apply the retention policies: %s", error)
