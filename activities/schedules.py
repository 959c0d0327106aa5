"""`run --every`: one Temporal Schedule for each running copy of a job, kept in step with the ledger."""

import logging
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta
from typing import TYPE_CHECKING

from temporalio import activity
from temporalio.client import (
    Client,
    Schedule,
    ScheduleActionStartWorkflow,
    ScheduleAlreadyRunningError,
    ScheduleIntervalSpec,
    ScheduleOverlapPolicy,
    SchedulePolicy,
    ScheduleSpec,
)
from temporalio.service import RPCError, RPCStatusCode

from ranksnap.model.errors import NotFound, Unavailable
from ranksnap.model.events import JobRestored, NewEvent, NodeJoined, NodeLeft
from ranksnap.model.queues import SERVER_QUEUE
from ranksnap.model.triggers import Subject

if TYPE_CHECKING:
    from ranksnap.ledger import Ledger

log = logging.getLogger(__name__)

TURN_WORKFLOW = "periodic"
_PASSING = (RPCStatusCode.UNAVAILABLE, RPCStatusCode.DEADLINE_EXCEEDED, RPCStatusCode.RESOURCE_EXHAUSTED)


def schedule_id(subject: Subject) -> str:
    """It names the copy, so the end of an old one cannot remove a new one's schedule."""
    return f"{subject.job}/every-{subject.keeper}"


async def follow(ledger: "Ledger", events: Sequence[NewEvent]) -> None:
    """Called with a job's events, once they are in the ledger."""
    if not (keepers := {keeper for event in events for keeper in _keepers(event)}):
        return
    try:
        job = await ledger.job(events[0].job)
    except NotFound:
        return
    for member in (*job.earlier, *job.members):
        if member.periodic and member.keeper in keepers:
            subject = Subject(job=job.name, keeper=member.keeper)
            if member.left:
                await end(subject)
            elif member == job.timekeeper:
                await begin(activity.client(), subject, member.periodic.seconds)


def _keepers(event: NewEvent) -> list[str]:
    match body := event.body:
        case NodeJoined() if body.member.periodic:
            return [body.member.keeper]
        case JobRestored():
            return [member.keeper for member in body.members if member.periodic]
        case NodeLeft():
            return [body.keeper]
    return []


async def begin(client: Client, subject: Subject, seconds: int) -> None:
    name = schedule_id(subject)
    # Temporal counts intervals from 1970. The offset puts the first turn one interval from now.
    interval = ScheduleIntervalSpec(timedelta(seconds=seconds), timedelta(seconds=int(time.time()) % seconds))
    schedule = Schedule(
        action=ScheduleActionStartWorkflow(TURN_WORKFLOW, subject, id=name, task_queue=SERVER_QUEUE),
        spec=ScheduleSpec(intervals=[interval]),
        policy=SchedulePolicy(overlap=ScheduleOverlapPolicy.SKIP, catchup_window=timedelta(minutes=1)),
    )
    with _asking_temporal(subject):
        await client.create_schedule(name, schedule)


async def exists(client: Client, subject: Subject) -> bool:
    with _asking_temporal(subject):
        await client.get_schedule_handle(schedule_id(subject)).describe()
        return True
    return False


async def end(subject: Subject) -> None:
    with _asking_temporal(subject):
        await activity.client().get_schedule_handle(schedule_id(subject)).delete()


@contextmanager
def _asking_temporal(subject: Subject) -> Iterator[None]:
    """A repeat does no harm. A Temporal that forbids schedules must not keep the job from running."""
    try:
        yield
    except ScheduleAlreadyRunningError:
        pass
    except RPCError as error:
        if error.status in _PASSING:
            raise Unavailable(f"Temporal says: {error.message}") from None
        if error.status != RPCStatusCode.NOT_FOUND:
            log.error("cannot keep the schedule of job %s: %s", subject.job, error.message)
