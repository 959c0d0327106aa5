"""How a workflow calls an activity: its queue, its deadlines, and what its failure means."""

import asyncio
from collections.abc import Callable, Coroutine
from datetime import timedelta
from typing import Any, TypeVar

from temporalio import workflow
from temporalio.common import RetryPolicy
from temporalio.exceptions import ActivityError, ApplicationError, CancelledError, TimeoutError, TimeoutType

from ranksnap.activities.durable import from_temporal
from ranksnap.model.attempt import Call
from ranksnap.model.batches import Patience
from ranksnap.model.errors import Cancelled, RanksnapError, Refused, StepError, Unavailable
from ranksnap.model.places import part_of
from ranksnap.model.queues import FAN_OUT_WORKFLOW, SERVER_QUEUE, node_queue
from ranksnap.model.step import Step

A = TypeVar("A")
R = TypeVar("R")

_SERVER_HEARTBEAT = timedelta(seconds=10)
_GRACE_SECONDS = 5.0
_SILENCE_IN_A_CROWD = 9.0
"""A large job loses a task more often, and should not wait a whole lease to find out."""
_RESENDS = ("resend-lost-task", "resend-lost-task-again")
"""One patch for each time that a lost step is sent again."""
_RESEND_SECONDS = 2.0
"""Enough for an agent that is there, and all that one which is gone adds to the others' pause."""


def _retries(tries: int) -> RetryPolicy:
    return RetryPolicy(maximum_attempts=tries, maximum_interval=timedelta(seconds=10))


async def on_node(node: str, step: Step[Any, Any], call: Call, argument: object, patience: Patience) -> Any:
    """A step that is tried once is still sent again if it is lost. A keeper answers a repeat from memory."""
    lease, resends = call.attempt.limits.lease_seconds, list(_RESENDS if patience.tries == 1 else ())
    in_a_crowd = workflow.info().workflow_type == FAN_OUT_WORKFLOW
    silence = min(lease, _SILENCE_IN_A_CROWD) if resends and in_a_crowd else lease
    to_start = patience.to_start
    call = call.replace(attempt=call.attempt.replace(part=part_of(node)))
    while True:
        try:
            return await workflow.execute_activity(
                step.name,
                args=[call, argument],
                result_type=step.result,
                task_queue=node_queue(node),
                schedule_to_start_timeout=timedelta(seconds=to_start),
                start_to_close_timeout=timedelta(seconds=patience.to_finish),
                schedule_to_close_timeout=timedelta(seconds=patience.in_all) if patience.in_all else None,
                heartbeat_timeout=timedelta(seconds=silence),
                retry_policy=_retries(patience.tries),
                cancellation_type=workflow.ActivityCancellationType.WAIT_CANCELLATION_COMPLETED,
                summary=f"{step} on {node}",
            )
        except ActivityError as error:
            if not (resends and _lost(error, silence < lease) and workflow.patched(resends.pop(0))):
                raise explain(error, f"the agent on {node}") from None
        to_start = max(_RESEND_SECONDS, lease - silence)


def _lost(error: ActivityError, within_lease: bool) -> bool:
    """A busy Temporal can count a task as started and never deliver it, or miss its heartbeats.

    An agent that did beat, and was then silent for a whole lease, is gone, and its node has let go.
    """
    match error.cause:
        case TimeoutError(type=TimeoutType.HEARTBEAT, last_heartbeat_details=details):
            return within_lease or not details
    return False


async def errand(
    node: str,
    action: Callable[[Any, A], Coroutine[Any, Any, R]],
    argument: A,
    seconds: float = 45,
    silence: timedelta | None = None,
) -> R:
    """For an activity on a node that is no step of an operation. It is tried once."""
    try:
        return await workflow.execute_activity_method(
            action,
            argument,
            task_queue=node_queue(node),
            schedule_to_start_timeout=timedelta(seconds=15),
            start_to_close_timeout=timedelta(seconds=seconds),
            heartbeat_timeout=silence,
            retry_policy=_retries(1),
        )
    except ActivityError as error:
        if isinstance(error.cause, ApplicationError) and error.cause.type == "NotFoundError":
            raise Refused(f"the agent on {node} is of a release that cannot do this. Upgrade it.") from None
        raise explain(error, f"the agent on {node}") from None


async def on_server(
    action: Callable[[Any, A], Coroutine[Any, Any, R]],
    argument: A,
    tries: int = 0,
    seconds: float = 3600,
    cancelled: Callable[[], bool] | None = None,
) -> R:
    """By default it is tried until the ledger or the store answers.

    Once `cancelled` holds, it has a few more seconds. Then `Cancelled` is raised, though it may yet act.
    """
    call: asyncio.Task[R] = workflow.start_activity_method(
        action,
        argument,
        task_queue=SERVER_QUEUE,
        start_to_close_timeout=timedelta(seconds=seconds),
        heartbeat_timeout=_SERVER_HEARTBEAT,
        retry_policy=_retries(tries),
    )
    watch = asyncio.create_task(_give_up(call, cancelled)) if cancelled else None
    try:
        return await call
    except ActivityError as error:
        raise explain(error, "the server") from None
    finally:
        if watch:
            watch.cancel()


async def _give_up(call: asyncio.Task[R], cancelled: Callable[[], bool]) -> None:
    await workflow.wait_condition(cancelled)
    if not call.done() and workflow.patched("give-up-on-server"):
        await workflow.sleep(_GRACE_SECONDS)
        call.cancel()


def explain(error: ActivityError, worker: str) -> RanksnapError:
    match error.cause:
        case TimeoutError(type=TimeoutType.START_TO_CLOSE):
            return StepError("it did not finish by its deadline")
        case TimeoutError():
            return Unavailable(f"{worker} does not answer")
        case CancelledError():
            return Cancelled()
    return from_temporal(error.cause or error)
