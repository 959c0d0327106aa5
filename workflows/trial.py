"""`doctor --trial`: takes the built-in job through a checkpoint, a stop and a swap.

It runs to its end, and cleans up, whatever becomes of the command that started it.
"""

import asyncio
from collections.abc import Awaitable, Callable, Coroutine, Iterable, Sequence
from contextlib import suppress
from datetime import timedelta
from typing import Any, TypeVar

from temporalio import workflow
from temporalio.exceptions import ChildWorkflowError

from ranksnap.activities.durable import from_temporal
from ranksnap.activities.server import Server
from ranksnap.activities.trial import TrialErrands
from ranksnap.model import trial_plan
from ranksnap.model.errors import Cancelled, NotFound, RanksnapError, StepError
from ranksnap.model.events import CheckpointRemoved, NewEvent
from ranksnap.model.ids import workflow_id
from ranksnap.model.job import Job
from ranksnap.model.operation import Kind, OperationRequest
from ranksnap.model.trial import (
    JOB,
    Outcome,
    RankAnswer,
    RankOrder,
    RankPlan,
    Stage,
    Trial,
    TrialOrder,
    TrialOrders,
    TrialStart,
)
from ranksnap.workflows import nested
from ranksnap.workflows.calls import errand, on_server
from ranksnap.workflows.housekeeping import RemoveWorkflow

A = TypeVar("A")
R = TypeVar("R")

_BUSY_SECONDS = 120


@workflow.defn(name="trial")
class TrialWorkflow:
    @workflow.init
    def __init__(self, order: TrialOrder) -> None:
        self._order = order
        self._trial = Trial(name=order.name)
        self._cancelled = False
        self._parts: list[list[RankPlan]] = []
        self._keepers: dict[str, str] = {}
        """Empty until the program runs as a job."""
        self._plain = False
        """Whether the run without ranksnap may still be there."""

    @workflow.query
    def progress(self) -> Trial:
        return self._trial

    @workflow.signal
    def cancel(self) -> None:
        self._cancelled = True

    @workflow.run
    async def run(self, _: TrialOrder) -> Trial:
        """As in an operation, a cancellation only sets a flag. So it cannot interrupt the clean-up."""
        work = asyncio.create_task(self._conduct())
        while not work.done():
            try:
                await asyncio.shield(work)
            except asyncio.CancelledError:
                self._cancelled = True
        return work.result()

    async def _conduct(self) -> Trial:
        try:
            await self._perform()
        except RanksnapError as error:
            self._note(error=str(Cancelled("it was cancelled") if self._cancelled else error))
        cancelled = self._cancelled and bool(self._trial.error)
        self._note(stage="clean-up")
        await self._clean_up()
        trial = self._trial
        failed = trial.error or trial.leftovers or any(row.failed for row in trial.rows)
        self._note(state="cancelled" if cancelled else "failed" if failed else "passed")
        return self._trial

    async def _perform(self) -> None:
        order, names = self._order, self._order.nodes
        nodes = await _all(_on(node, TrialErrands.survey_for_trial, order.gpu_mib) for node in names)
        self._parts, rows = trial_plan.plan(order, nodes)
        self._note(nodes=tuple(nodes), rows=rows)
        await self._stage("without", lambda: self._start(as_job=False), measure=True)
        await self._end_plain()
        await self._stage("running", lambda: self._start(as_job=True), measure=True)
        await self._stage("checkpoint", lambda: self._operate("checkpoint"))
        await self._stage("restore", self._stop_and_restore, measure=len(names) == 1)
        if len(names) > 1:
            await self._stage("swap", self._swap, measure=True)

    async def _stage(self, stage: Stage, act: Callable[[], Awaitable[None]], measure: bool = False) -> None:
        self._heed_cancellation()
        self._note(stage=stage)
        outcomes: list[Outcome] = []
        try:
            await act()
            outcomes += _outcomes(self._order.nodes, await self._tell(RankOrder(verb="check")))
            if measure:
                outcomes += await self._measure(stage, {o.check for o in outcomes if o.result != "passed"})
            outcomes.append(Outcome(check=JOB, result="passed"))
        except RanksnapError as error:
            if not self._cancelled:
                outcomes.append(Outcome(check=JOB, result="failed", detail=str(error)))
            raise
        finally:
            self._note(rows=trial_plan.enter(self._trial.rows, stage, outcomes))

    async def _start(self, as_job: bool) -> None:
        nodes, self._plain = self._order.nodes, not as_job
        await _all(_on(node, TrialErrands.start_trial, self._launch(node, as_job)) for node in nodes)
        if as_job:
            self._keepers = (await self._job()).keepers
        plans = [[RankOrder(verb="prepare", plan=plan) for plan in part] for part in self._parts]
        ready = await self._tell_each(plans)
        peers = ready[1:] + ready[:1]
        await self._tell_each(
            [[RankOrder(verb="connect", peer=rank.peer) for rank in part] for part in peers]
        )

    def _launch(self, node: str, as_job: bool) -> TrialStart:
        name, nodes, ranks = self._order.name, self._order.nodes, len(self._parts[0])
        return TrialStart(name=name, ranks=ranks, size=len(nodes), index=nodes.index(node), as_job=as_job)

    async def _stop_and_restore(self) -> None:
        await self._operate("checkpoint", stop=True)
        await self._operate("restore")

    async def _swap(self) -> None:
        """Each node's part goes to the next."""
        nodes = self._order.nodes
        await self._operate("migrate", node_map=dict(zip(nodes, nodes[1:] + nodes[:1], strict=True)))
        for index, (first, *_) in enumerate(await self._tell(RankOrder(verb="rest"))):
            if not first.peer or first.peer.part != (index - 1) % len(nodes):
                raise StepError(f"{nodes[index]} does not have the ranks that ran on {nodes[index - 1]}")

    async def _measure(self, stage: Stage, broken: set[str]) -> list[Outcome]:
        """From the first node to the second, while all else rests. Returns what failed meanwhile."""
        unfit = tuple(sorted(broken))
        await self._tell(RankOrder(verb="rest", leave_out=unfit))
        ranks = [RankOrder(verb="measure", leave_out=unfit)] * len(self._parts[0])
        answers = await self._tell_each([ranks])
        speeds = {s.check: s.replace(stage=stage) for rank in reversed(answers[0]) for s in rank.speeds}
        self._note(speeds=(*self._trial.speeds, *speeds.values()))
        if stage == "running":  # the checkpoint is to find the job at work
            answers = [*answers, *await self._tell(RankOrder(verb="check", leave_out=unfit))]
        return _outcomes([self._order.nodes[0], *self._order.nodes], answers)

    async def _tell(self, order: RankOrder) -> list[list[RankAnswer]]:
        return await self._tell_each([[order] * len(part) for part in self._parts])

    async def _tell_each(self, orders: Sequence[Sequence[RankOrder]]) -> list[list[RankAnswer]]:
        """The orders for the ranks of the first nodes, and their answers."""
        self._heed_cancellation()
        given_up = trial_plan.given_up(self._trial.rows)

        def told(node: str, ranks: Sequence[RankOrder]) -> TrialOrders:
            if self._keepers and node not in self._keepers:
                raise StepError(f"the job has ended on {node}")
            ranks = tuple(order.replace(leave_out=(*order.leave_out, *given_up)) for order in ranks)
            return TrialOrders(name=self._order.name, keeper=self._keepers.get(node), orders=ranks)

        ready = {node: told(node, ranks) for node, ranks in zip(self._order.nodes, orders, strict=False)}
        return await _all(_on(node, TrialErrands.tell_trial, ready[node]) for node in ready)

    async def _operate(self, kind: Kind, **asked: Any) -> None:
        self._heed_cancellation()
        operation = asyncio.create_task(nested.conduct(self._request(kind, **asked)))
        await workflow.wait_condition(lambda: operation.done() or self._cancelled)
        operation.cancel()  # which, if it still runs, waits for the rollback
        with suppress(asyncio.CancelledError):
            if error := await operation:
                raise StepError(error)
        self._keepers = (await self._job()).keepers

    def _request(self, kind: Kind, **asked: Any) -> OperationRequest:
        order = self._order
        return OperationRequest(id=nested.new_id(), kind=kind, job=order.name, actor=order.actor, **asked)

    async def _end_plain(self) -> None:
        self._plain, nodes = False, self._order.nodes
        await _all(_on(node, TrialErrands.end_plain_trial, self._launch(node, False)) for node in nodes)

    async def _clean_up(self) -> None:
        name = self._order.name
        if self._plain:
            with suppress(RanksnapError):  # where the agent is gone, the run has ended with it
                await self._end_plain()
        try:
            job = await self._idle_job()
        except NotFound:
            return
        if job.live and (error := await nested.conduct(self._request("kill"))):
            self._leave(f"job {name} may still run, since {error.rstrip('.')}. Run `ranksnap kill {name}`.")
        while checkpoint := (await self._job()).checkpoint:
            body = CheckpointRemoved(checkpoint=checkpoint)
            event = NewEvent(key=body.key, job=name, time=workflow.now(), actor=self._order.actor, body=body)
            try:
                id = f"{workflow_id(name, checkpoint)}/remove"
                await workflow.execute_child_workflow(RemoveWorkflow.run, event, id=id)
            except ChildWorkflowError as failure:
                cause = str(from_temporal(failure.cause)).rstrip(".")
                self._leave(f"checkpoints of job {name} remain: {cause}. Remove them with `ranksnap rm`.")
                return

    async def _idle_job(self) -> Job:
        """Somebody else may have begun an operation on it."""
        for _ in range(_BUSY_SECONDS):
            if not (job := await self._job()).operation:
                break
            await workflow.sleep(1)
        return job

    async def _job(self) -> Job:
        return await on_server(Server.read_job, self._order.name)

    def _heed_cancellation(self) -> None:
        if self._cancelled:
            raise Cancelled

    def _leave(self, leftover: str) -> None:
        self._note(leftovers=(*self._trial.leftovers, leftover))

    def _note(self, **fields: object) -> None:
        self._trial = self._trial.replace(**fields)


def _outcomes(nodes: Sequence[str], answers: Sequence[Sequence[RankAnswer]]) -> list[Outcome]:
    return [
        outcome.replace(detail=f"rank {number} on {node}: {outcome.detail}")
        for node, ranks in zip(nodes, answers, strict=False)
        for number, rank in enumerate(ranks)
        for outcome in rank.outcomes
    ]


async def _all(calls: Iterable[Coroutine[Any, Any, R]]) -> list[R]:
    """Waits for every one, so that none is still starting something when the clean-up begins."""
    tasks = [asyncio.create_task(call) for call in calls]
    await asyncio.gather(*tasks, return_exceptions=True)
    return [task.result() for task in tasks]


async def _on(node: str, action: Callable[[TrialErrands, A], Coroutine[Any, Any, R]], argument: A) -> R:
    return await errand(node, action, argument, seconds=3600, silence=timedelta(seconds=60))
