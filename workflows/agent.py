"""The agent's worker, which runs a node's steps, and its link to the ledger."""

import asyncio
import hashlib
import secrets
from contextlib import suppress
from datetime import timedelta
from functools import partial

from temporalio.client import Client
from temporalio.common import WorkflowIDConflictPolicy
from temporalio.worker import Worker

from ranksnap.activities.connection import SERVER_QUEUE, connect, keep_working, node_queue
from ranksnap.activities.durable import HEARTBEAT_SECONDS, activities_of
from ranksnap.activities.node import Node
from ranksnap.activities.renewal import Renewals
from ranksnap.model.errors import Refused, Unavailable
from ranksnap.model.events import NewEvent
from ranksnap.model.ids import check_name
from ranksnap.model.steps import LaunchOrder
from ranksnap.node import warm
from ranksnap.node.agent import Agent
from ranksnap.node.image import Image
from ranksnap.node.job_folder import JobFolder
from ranksnap.node.keeper_protocol import RemoteLaunch
from ranksnap.settings import Settings
from ranksnap.storage import Store
from ranksnap.workflows.client import answered, is_running
from ranksnap.workflows.housekeeping import LaunchWorkflow, ReportWorkflow

_TIDY_SECONDS = 30.0
_LAUNCH_SECONDS = 70.0


async def serve(settings: Settings) -> None:
    check_name(settings.node, "node name")
    store = Store(settings.store)
    client = await connect(settings, store)
    agent = Agent(settings, partial(_report, client), partial(_forward, client, store))

    def worker(connected: Client) -> Worker:
        return Worker(
            connected,
            task_queue=node_queue(settings.node),
            activities=activities_of(Node(settings, store, agent, Renewals(client))),
            # An activity hears of a cancellation only when a heartbeat is really sent.
            max_heartbeat_throttle_interval=timedelta(seconds=HEARTBEAT_SECONDS),
        )

    with agent.listening() as listener:
        await asyncio.gather(
            agent.serve(listener), keep_working(settings, store, worker), _tidy(client, settings)
        )


async def _report(client: Client, event: NewEvent) -> None:
    while True:
        try:
            async with answered(client, None):
                return await client.execute_workflow(
                    ReportWorkflow.run,
                    event,
                    id=f"{event.job}/{event.key}",
                    task_queue=SERVER_QUEUE,
                    id_conflict_policy=WorkflowIDConflictPolicy.USE_EXISTING,
                )
        except Refused:
            raise
        except Exception:
            await asyncio.sleep(1)


async def _forward(client: Client, store: Store, node: str, remote: RemoteLaunch) -> None:
    token, data = secrets.token_hex(8), remote.model_dump_json().encode()
    order = LaunchOrder(node=node, blob=f"launches/{token}/command", sha256=hashlib.sha256(data).hexdigest())
    await store.put_blob(order.blob, data)
    try:
        async with answered(client, _LAUNCH_SECONDS):
            name = f"{remote.launch.job}/launch-{token}"
            deadline = timedelta(seconds=_LAUNCH_SECONDS)
            await client.execute_workflow(
                LaunchWorkflow.run, order, id=name, task_queue=SERVER_QUEUE, execution_timeout=deadline
            )
    finally:
        await store.delete_blobs(f"launches/{token}")


async def _tidy(client: Client, settings: Settings) -> None:
    """Removes the images of operations that ended without reaching this node, and old logs."""
    while True:
        with suppress(Unavailable, OSError):
            await asyncio.to_thread(JobFolder.expire)
            await asyncio.to_thread(warm.expire, settings.keep_warm_seconds)
            for image in Image.all():
                if not await is_running(client, *image.job_and_operation):
                    await asyncio.to_thread(image.remove)
        await asyncio.sleep(_TIDY_SECONDS)
