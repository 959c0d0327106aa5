"""Runs the steps and undos that a keeper is sent, under its lease, each on its own attempt's state."""

from collections.abc import Callable
from contextlib import nullcontext
from typing import Any, NamedTuple

from ranksnap.model import steps
from ranksnap.model.attempt import Attempt
from ranksnap.model.errors import Unsupported
from ranksnap.model.step import A, Entry, R, Step
from ranksnap.model.steps import Revived
from ranksnap.node.keeper.barrier import Barrier
from ranksnap.node.keeper.checkpoint_steps import CheckpointSteps
from ranksnap.node.keeper.files_only_steps import FilesOnlySteps
from ranksnap.node.keeper.lease import Lease, LeaseMemo, Undo
from ranksnap.node.keeper.steps import KeeperSteps
from ranksnap.node.keeper.workload import Workload
from ranksnap.node.state.job_folder import Stay
from ranksnap.node.state.keeper_protocol import UndoOrder

_ORPHANS = Entry("the dead keeper's calls")


class AttemptsMemo(NamedTuple):
    lease: LeaseMemo
    steps: object


class Attempts:
    def __init__(self, job: Workload, stay: Stay, lease: Lease, barrier: Barrier) -> None:
        self._job = job
        self._stay = stay
        self._lease = lease
        self._barrier = barrier
        self.current: KeeperSteps | None = None
        """A keeper that is started for a restore begins with that one's steps."""

    def memo(self) -> AttemptsMemo:
        lease, current = self._lease.memo(), self.current
        return AttemptsMemo(lease, current.memo() if current and current.attempt == lease.attempt else None)

    def take_over(self, memo: AttemptsMemo, outwait: Undo, confirmed: Attempt | None) -> None:
        """`outwait` returns once the dead keeper's programs have ended. It runs ahead of every undo."""
        if attempt := memo.lease.attempt:
            begun: list[Entry] = [steps.BY_NAME[name] for name in memo.lease.to_undo if name != _ORPHANS.name]
            known = self._steps_of(attempt).take_over(memo.steps, begun)
            undos = {**{step: known[step] for step in begun}, _ORPHANS: outwait}
            self._lease.take_over(memo.lease, undos, needs_no_step=attempt == confirmed)

    def step(self, attempt: Attempt, step: Step[A, R], argument: A) -> R:
        def run() -> R:
            method: Callable[[A], R] | None = step.method_of(self._steps_of(attempt))
            if not method:
                raise Unsupported(f"the job's keeper has no step {step} for this kind of operation")
            if step in (steps.REREGISTER, steps.RESUME):
                self._barrier.passed(attempt)
                self._job.demand_running()
            with self._barrier.dumping(attempt) if step is steps.DUMP else nullcontext():
                return method(argument)

        return self._lease.step(attempt, f"{step} {hash(argument.model_dump_json())}", run)

    def undo(self, attempt: Attempt, order: UndoOrder) -> Revived:
        def run() -> Revived:
            step: Step[Any, Any] | None = steps.BY_NAME.get(order.step)
            if not (step and step.undo):
                return Revived(note="the keeper is of an earlier release, and never ran that step")
            method: Callable[[steps.IdTables], Revived] | None = step.undo.method_of(self._steps_of(attempt))
            if method:
                return method(order.tables)
            self._lease.unwind(step)
            return Revived(pause_seconds=self._lease.pause_seconds)

        return self._lease.undo(attempt, run) or Revived(note="a later attempt has begun")

    def _steps_of(self, attempt: Attempt) -> KeeperSteps:
        """Only in the lease's turn, by when all of an earlier attempt has been undone."""
        last, terms = self.current, (self._job, self._stay, self._lease, attempt)
        if last and last.attempt.fence == attempt.fence:
            return last
        self.current = FilesOnlySteps(*terms) if attempt.files_only else CheckpointSteps(*terms, last)
        return self.current
