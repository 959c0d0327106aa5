"""Calls to a job's nodes. A large job's go through child workflows, which keeps every history short.

Calls that are made at the same moment travel together, a batch to a child. A child returns all its
results at once, but sends ahead those that a failure, or a node that lags, would otherwise hold up.
"""

import asyncio
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import datetime
from functools import cached_property
from typing import Any, Generic, NamedTuple

from temporalio import workflow
from temporalio.exceptions import ChildWorkflowError, FailureError

from ranksnap.model import steps
from ranksnap.model.attempt import Attempt, Call
from ranksnap.model.batches import Answer, Batch, Order, Patience
from ranksnap.model.errors import Cancelled, Fault, RanksnapError, StepError
from ranksnap.model.queues import FAN_OUT_WORKFLOW
from ranksnap.model.step import A, R, Step
from ranksnap.workflows.calls import on_node
from ranksnap.workflows.console import Board

BATCH = 32
"""A workflow task's commands are one message to Temporal, which takes 4 MiB: this many inline payloads."""
_STARTS_AT_ONCE = 2
"""The next children wait for Temporal's answer, so a step's tasks come no faster than it takes them."""
_EARLY_SIGNAL = "early-results"
_QUIET_SECONDS = 1.0


class Ended(NamedTuple, Generic[R]):
    result: R | RanksnapError
    started: datetime
    ended: datetime


async def _call_directly(
    board: Board, node: str, step: Step[Any, R], call: Call, argument: object, patience: Patience
) -> Ended[R]:
    started = workflow.now()
    board.begin(node, step.name)
    try:
        result = await on_node(node, step, call, argument, patience)
    except RanksnapError as error:
        result = error
    board.end(node, step.name, failed=isinstance(result, RanksnapError))
    return Ended(result, started, workflow.now())


@workflow.defn(name=FAN_OUT_WORKFLOW)
class FanOutWorkflow:
    def __init__(self) -> None:
        self._board = Board()
        self._calls: list[asyncio.Task[None]] = []
        self._unsent: list[Answer] = []
        self._answered = 0
        self._urgent = self._failed = self._interrupted = False

    @workflow.signal
    def interrupt(self) -> None:
        self._interrupted = True
        for call in self._calls:
            call.cancel()

    @workflow.run
    async def run(self, batch: Batch) -> list[Answer]:
        if self._interrupted:
            return []
        self._calls = [asyncio.create_task(self._call(batch, order)) for order in batch.orders]
        parent = workflow.info().parent
        assert parent

        def done() -> bool:
            return self._answered == len(batch.orders)

        quiet = _QUIET_SECONDS
        while True:
            await workflow.wait_condition(lambda: bool(self._unsent))
            before = self._answered
            with suppress(TimeoutError):
                await workflow.wait_condition(lambda: done() or self._urgent, timeout=quiet)
            if done():
                return self._unsent
            if self._urgent or self._answered == before:
                early, self._unsent, self._urgent = self._unsent, [], False
                await workflow.get_external_workflow_handle(parent.workflow_id).signal(_EARLY_SIGNAL, early)
                quiet *= 2  # so that an upload of hours sends only a few

    async def _call(self, batch: Batch, order: Order) -> None:
        call, argument = Call(attempt=batch.attempt, keeper=order.keeper), batch.arguments[order.argument]
        step = steps.BY_NAME[batch.step]
        end = await _call_directly(self._board, order.node, step, call, argument, batch.patience)
        outcome: dict[str, Any] = {"result": end.result}
        if isinstance(end.result, RanksnapError):
            outcome = {"error": Fault.of(end.result)}
            self._urgent, self._failed = self._urgent or not self._failed, True
        self._unsent.append(Answer(ticket=order.ticket, started=end.started, ended=end.ended, **outcome))
        self._answered += 1


@dataclass
class _Parcel:
    """A batch, from when it is being filled until its child has ended."""

    arguments: list[Any] = field(default_factory=list)
    orders: list[Order] = field(default_factory=list)
    sealed: bool = False
    interrupted: bool = False


class FanOut:
    """The parent's end."""

    def __init__(self) -> None:
        self.board = Board()
        self._tickets = 0
        self._parcels: dict[tuple[str, Attempt, Patience], _Parcel] = {}
        self._answers: dict[int, asyncio.Future[Answer]] = {}
        self._senders: set[asyncio.Task[None]] = set()
        workflow.set_signal_handler(_EARLY_SIGNAL, self._take)

    @cached_property
    def _starting(self) -> asyncio.Semaphore:
        return asyncio.Semaphore(_STARTS_AT_ONCE if workflow.patched("paced-fan-out") else BATCH)

    async def call(
        self, node: str, step: Step[A, R], call: Call, argument: A, patience: Patience, nodes: int
    ) -> Ended[R]:
        """To one of `nodes` nodes. Cancelling it interrupts its whole batch, and still waits for the end."""
        if nodes <= BATCH:
            return await _call_directly(self.board, node, step, call, argument, patience)
        self._tickets += 1
        answer = self._answers[self._tickets] = asyncio.get_running_loop().create_future()
        parcel = self._parcel(step.name, call.attempt, patience)
        if argument not in parcel.arguments:
            parcel.arguments.append(argument)
        place = parcel.arguments.index(argument)
        parcel.orders.append(Order(ticket=self._tickets, node=node, keeper=call.keeper, argument=place))
        self.board.begin(node, step.name)
        try:
            got = await asyncio.shield(answer)
        except asyncio.CancelledError:
            parcel.interrupted = True
            got = await answer
        self.board.end(node, step.name, failed=got.error is not None)
        result = got.error.error() if got.error else step.result.model_validate(got.result)
        return Ended(result, got.started, got.ended)

    def _parcel(self, step: str, attempt: Attempt, patience: Patience) -> _Parcel:
        parcel = self._parcels.get((step, attempt, patience))
        if parcel is None or parcel.sealed or len(parcel.orders) == BATCH:
            parcel = self._parcels[step, attempt, patience] = _Parcel()
            # The sender's turn comes after that of every caller which is ready now.
            sender = asyncio.create_task(self._send(parcel, step, attempt, patience))
            self._senders.add(sender)
            sender.add_done_callback(self._senders.discard)
        return parcel

    async def _send(self, parcel: _Parcel, step: str, attempt: Attempt, patience: Patience) -> None:
        parcel.sealed, started, orders = True, workflow.now(), tuple(parcel.orders)
        batch = Batch(
            step=step, attempt=attempt, patience=patience, arguments=tuple(parcel.arguments), orders=orders
        )
        async with self._starting:
            child = await workflow.start_child_workflow(
                FanOutWorkflow.run,
                batch,
                id=f"{workflow.info().workflow_id}/{step}-{orders[0].ticket}",
                static_summary=f"{step} on {orders[0].node} and {len(orders) - 1} more",
            )
        await workflow.wait_condition(lambda: child.done() or parcel.interrupted)
        if not child.done():
            with suppress(FailureError):  # it has just ended
                await child.signal(FanOutWorkflow.interrupt)
        missing = Fault.of(Cancelled())
        try:
            self._take(await child)
        except ChildWorkflowError as error:
            missing = Fault.of(StepError(f"its workflow {child.id} was stopped: {error.cause}"))
        self._take(
            [Answer(ticket=o.ticket, started=started, ended=workflow.now(), error=missing) for o in orders]
        )

    def _take(self, answers: Sequence[Answer]) -> None:
        for answer in answers:
            if waiting := self._answers.pop(answer.ticket, None):
                waiting.set_result(answer)
