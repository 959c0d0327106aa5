"""The agent's worker, which runs a node's steps."""

import asyncio
from contextlib import suppress
from datetime import timedelta

from temporalio.client import Client
from temporalio.worker import PollerBehaviorSimpleMaximum, Worker

from ranksnap.activities.durable import HEARTBEAT_SECONDS, activities_of
from ranksnap.activities.errands import Errands
from ranksnap.activities.node import step_activities
from ranksnap.activities.renewal import Renewals
from ranksnap.activities.trial import TrialErrands
from ranksnap.model.errors import Unavailable
from ranksnap.model.names import check_name
from ranksnap.model.queues import node_queue
from ranksnap.node.agent import warm
from ranksnap.node.agent.agent import Agent
from ranksnap.node.agent.door import Door
from ranksnap.node.state.image import Image
from ranksnap.node.state.job_folder import JobFolder
from ranksnap.settings import Settings
from ranksnap.storage import Store
from ranksnap.temporal.client import is_running
from ranksnap.temporal.connection import connect, keep_working
from ranksnap.temporal.roll import stay_enrolled
from ranksnap.temporal.uplink import TemporalUplink

_TIDY_SECONDS = 30.0


async def serve(settings: Settings) -> None:
    check_name(settings.node, "node name")
    store = Store(settings.store, settings.encryption_keys, warm.cache(settings))
    client = await connect(settings, store)
    agent = Agent(settings, uplink := TemporalUplink(client, store))
    door = Door(settings, uplink, agent)

    def worker(connected: Client) -> Worker:
        return node_worker(connected, settings, store, agent, Renewals(client))

    with door.listening() as listener:
        await asyncio.gather(
            door.serve(listener),
            keep_working(settings, store, worker),
            _tidy(client, settings),
            warm.keep_tidy(settings, store),
            stay_enrolled(client, settings.node),
        )


def node_worker(client: Client, settings: Settings, store: Store, agent: Agent, renewals: Renewals) -> Worker:
    return Worker(
        client,
        task_queue=node_queue(settings.node),
        activities=[
            *step_activities(settings, store, agent, renewals),
            *activities_of(Errands(settings, store, agent)),
            *activities_of(TrialErrands(settings, agent)),
        ],
        # An activity hears of a cancellation only when a heartbeat is really sent.
        max_heartbeat_throttle_interval=timedelta(seconds=HEARTBEAT_SECONDS),
        # By default Temporal allows a namespace 1,200 open polls, and a worker opens five.
        activity_task_poller_behavior=PollerBehaviorSimpleMaximum(1),
    )


async def _tidy(client: Client, settings: Settings) -> None:
    """Removes the images of operations that ended without reaching this node, and old logs."""
    while True:
        with suppress(Unavailable, OSError):
            await asyncio.to_thread(JobFolder.expire)
            for image in Image.all():
                if not await is_running(client, *image.job_and_operation):
                    await asyncio.to_thread(image.remove)
        await asyncio.sleep(_TIDY_SECONDS)
