"""Passes steps and undos on to a job's keeper, and explains a keeper that is gone."""

from collections.abc import Awaitable, Callable
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass
from functools import partial
from typing import Any, Protocol

from ranksnap import release
from ranksnap.model import places, steps
from ranksnap.model.attempt import Call
from ranksnap.model.errors import RankLost, StepError
from ranksnap.model.events import NewEvent, NodeLeft
from ranksnap.model.step import A, R, Step
from ranksnap.model.steps import Dismissal, IdTables, Presence, Revived
from ranksnap.node.agent import keepers
from ranksnap.node.agent.agent import Agent
from ranksnap.node.agent.criu_logs import criu_log_kept
from ranksnap.node.state.job_folder import JobFolder, departure_event
from ranksnap.node.state.keeper_protocol import UNDO, UndoOrder
from ranksnap.settings import Settings
from ranksnap.storage import Store


class Renewer(Protocol):
    """Keeps a keeper's lease running between steps."""

    def keep(self, call: Call) -> None: ...
    def drop(self, call: Call) -> None: ...


@dataclass
class Relay:
    """Its subclasses have methods for the steps in which the agent does more. Any step may be repeated."""

    settings: Settings
    store: Store
    agent: Agent
    renewer: Renewer
    progress: Callable[[], AbstractAsyncContextManager[Callable[[int], None]]]
    """Gives a function that takes the bytes which a transfer has done so far."""

    def place(self, call: Call) -> str:
        """What the job's records call this node."""
        return places.place(self.settings.node, call.attempt.part)

    def passing_on(self, row: Step[Any, Any]) -> Callable[[Call, Any], Awaitable[Any]]:
        """All that the agent does for a step, or an undo, that is the keeper's alone."""
        undone = next((step for step in steps.BY_NAME.values() if step.undo is row), None)
        return partial(self._undo, undone) if undone else partial(self.step, row)

    async def step(self, step: Step[A, R], call: Call, argument: A) -> R:
        self.renewer.keep(call)
        try:
            answer = await keepers.ask(call.keeper, step, argument, call.attempt)
        except keepers.KeeperGone as gone:
            raise _explain(self.departure(call, gone)) from None
        if not step.leased:
            self.renewer.drop(call)
        return answer

    async def with_criu(self, step: Step[A, R], call: Call, argument: A) -> R:
        log = JobFolder.of(call.keeper).criu_log
        async with criu_log_kept(self.store, log, call.attempt.operation, self.place(call), step):
            return await self.step(step, call, argument)

    async def _undo(self, step: Step[Any, Any], call: Call, tables: IdTables) -> Revived:
        self.renewer.drop(call)  # An undo closes the attempt, which is then never renewed.
        try:
            return await keepers.ask(
                call.keeper, UNDO, UndoOrder(step=step.name, tables=tables), call.attempt
            )
        except keepers.KeeperGone as gone:
            if isinstance(error := _explain(self.departure(call, gone)), RankLost):
                raise error from None
            return Revived(note=str(error))

    async def dismiss(self, call: Call, dismissal: Dismissal) -> Presence:
        try:
            return await keepers.ask(call.keeper, steps.STOP, dismissal, call.attempt)
        except keepers.KeeperGone as gone:
            return Presence(departure=self.departure(call, gone))

    def departure(self, call: Call, gone: keepers.KeeperGone) -> NewEvent:
        node = self.place(call)
        return gone.departure or departure_event(call.attempt.job, node, call.keeper, "agent", "lost")

    async def demand_key(self, call: Call) -> None:
        await self.store.keys.demand(self.settings.node, call.attempt.limits.store_key)

    def demand_release(self, call: Call) -> None:
        release.RUNNING.demand_server(call.attempt.limits.server, f"the agent on {self.settings.node}")


def _explain(departure: NewEvent) -> StepError | RankLost:
    left = departure.body
    assert isinstance(left, NodeLeft)
    if left.exit_code == 0:
        return StepError(f"the job has finished on {left.node}")
    if left.reason == "exited":
        lost = f", and with it {', '.join(left.paused)}" if left.paused else ""
        return RankLost(f"the job's command exited with code {left.exit_code} on {left.node}{lost}")
    return RankLost(f"the job was {left.reason} on {left.node}")
