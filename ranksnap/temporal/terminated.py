"""Closes operations whose workflow is gone without a last event, so that their jobs are free again."""

import asyncio
import logging
from datetime import UTC, datetime

from temporalio.client import Client

from ranksnap.activities.durable import activity_name
from ranksnap.activities.server import Server
from ranksnap.ledger import Ledger
from ranksnap.model.attempt import Attempt, ExchangeOrder, Limits
from ranksnap.model.errors import NotFound, RanksnapError, StepError
from ranksnap.model.events import CheckpointCommitted, EventBody, NewEvent, OperationFinished
from ranksnap.model.ids import workflow_id
from ranksnap.model.manifest import Manifest
from ranksnap.model.operation import Checkpoint, Operation
from ranksnap.settings import Settings
from ranksnap.storage import Store
from ranksnap.temporal.client import answered, is_open, is_running, start
from ranksnap.workflows.housekeeping import DropWorkflow, drop_id
from ranksnap.workflows.late_exchange import LateExchangeWorkflow, exchange_id

log = logging.getLogger(__name__)

_LOOK_SECONDS = 5.0
_HISTORY_SECONDS = 60.0
_TERMINATED = "its workflow was terminated. Each node undoes its steps when its lease ends; check the job."


async def keep_closing(client: Client, ledger: Ledger, store: Store, settings: Settings) -> None:
    while True:
        await asyncio.sleep(_LOOK_SECONDS)
        try:
            await close_terminated(client, ledger, store, settings)
        except RanksnapError as error:
            log.info("cannot look for terminated workflows: %s", error)


async def close_terminated(client: Client, ledger: Ledger, store: Store, settings: Settings) -> None:
    for operation in await ledger.open_operations():
        if await is_running(client, operation.job, operation.id):
            continue
        try:
            await _exchange_keys(client, ledger, settings, operation)
            await _close(client, ledger, store, await ledger.operation(operation.id))
        except RanksnapError as error:
            log.warning("cannot close the terminated %s yet: %s", operation.id, error)


async def _close(client: Client, ledger: Ledger, store: Store, operation: Operation) -> None:
    if operation.state != "running":
        return
    job, id, now = operation.job, operation.id, datetime.now(UTC)

    def event(name: str, body: EventBody) -> NewEvent:
        return NewEvent(key=f"{id}/{name}", job=job, operation=id, time=now, actor="server", body=body)

    events, error = [], _TERMINATED
    # A manifest that the ledger never heard of may be all that is left of the job.
    if operation.kind in ("checkpoint", "migrate") and not operation.checkpoint:
        try:
            if checkpoint := await _committed(client, store, operation):
                events.append(event("found", CheckpointCommitted(checkpoint=checkpoint)))
                error += f" Its checkpoint is committed: if the job is gone, run `ranksnap restore {id}`."
            else:
                await start(client, DropWorkflow.run, id, drop_id(job, id))
        except (NotFound, StepError) as doubt:
            error += f" What it stored is left there, but cannot be trusted as a checkpoint: {doubt}"
    await ledger.append_surely(
        [*events, event("terminated", OperationFinished(outcome="failed", error=error))]
    )


async def _committed(client: Client, store: Store, operation: Operation) -> Checkpoint | None:
    """The history says what the manifest must be. Or whoever can write to the store could forge one."""
    manifest = await _sent_to_commit(client, operation)
    if manifest is None or await is_open(client, drop_id(operation.job, operation.id)):
        return None
    try:
        return manifest.checkpoint(await store.digest_of(manifest))
    except NotFound:
        return None


async def _sent_to_commit(client: Client, operation: Operation) -> Manifest | None:
    async with answered(client, _HISTORY_SECONDS):
        history = await client.get_workflow_handle(workflow_id(operation.job, operation.id)).fetch_history()
    for event in reversed(history.events):
        scheduled = event.activity_task_scheduled_event_attributes
        if scheduled.activity_type.name == activity_name(Server.commit):
            decoded: list[Manifest] = await client.data_converter.decode(scheduled.input.payloads, [Manifest])
            return decoded[0]
    return None


async def _exchange_keys(client: Client, ledger: Ledger, settings: Settings, operation: Operation) -> None:
    """Nobody knows how far the workflow came, so the nodes are asked whether any waits."""
    job = await ledger.job(operation.job)
    if operation.kind not in ("checkpoint", "migrate") or len(job.keepers) < 2:
        return
    limits = Limits.model_validate(settings, from_attributes=True)
    attempt = Attempt(job=job.name, operation=operation.id, actor="server", position=0, limits=limits)
    order = ExchangeOrder(attempt=attempt, keepers=job.keepers)
    await start(client, LateExchangeWorkflow.run, order, exchange_id(job.name, operation.id))
