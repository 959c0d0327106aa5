"""An operation's events, on their way to the ledger.

They wait in the workflow's state until it flushes them. So no pause waits for a write, and neither
a step nor an undo needs PostgreSQL: what happens while it is away is recorded when it is back.
"""

import asyncio
from datetime import datetime
from itertools import accumulate
from typing import Literal

from temporalio import workflow

from ranksnap.activities.server import Server
from ranksnap.model.errors import Cancelled, RankLost, RanksnapError
from ranksnap.model.events import EventBody, NewEvent, OperationFinished, StepEnded
from ranksnap.model.operation import OperationRequest, Outcome
from ranksnap.model.queues import LARGEST_INLINE_PAYLOAD
from ranksnap.model.step import Entry
from ranksnap.model.steps import Done
from ranksnap.workflows.calls import on_server

_BATCH = 200
_BATCH_BYTES = LARGEST_INLINE_PAYLOAD - 1024
"""A larger batch would go through the store. With the store away, that would hold up the undos too."""
_LONGEST_NOTE = 10_000
_LONGEST_WAIT_SECONDS = 5.0


class Journal:
    def __init__(self, request: OperationRequest) -> None:
        self._request = request
        self._made = 0
        self._waiting: list[NewEvent] = []
        self._due = 0
        self._writer: asyncio.Task[None] | None = None
        self._changed = False
        self._warnings: list[str] = []
        self._pause_seconds: float | None = None

    def event(self, body: EventBody) -> NewEvent:
        request = self._request
        self._made += 1
        return NewEvent(
            key=f"{request.id}/{self._made}",
            job=request.job,
            operation=request.id,
            time=workflow.now(),
            actor=request.actor,
            trace_id=request.trace_id,
            body=body,
        )

    def add(self, body: EventBody) -> None:
        self.relay(self.event(body))

    def relay(self, event: NewEvent) -> None:
        """Adds an event that was made elsewhere, and may reach the ledger by another way too.

        A keeper that started while the services were away may not know its job's name in the ledger.
        """
        self._waiting.append(event.replace(job=self._request.job))

    def step(
        self,
        step: Entry,
        node: str | None,
        started: datetime,
        result: Done | RanksnapError,
        *,
        undo: bool = False,
        ended: datetime | None = None,
    ) -> None:
        kind: Literal["step_completed", "step_skipped", "step_failed", "step_undone", "step_undo_failed"]
        if isinstance(result, RanksnapError):
            kind, result = "step_undo_failed" if undo else "step_failed", Done(note=str(result))
        else:
            kind = "step_undone" if undo else "step_skipped" if result.skipped else "step_completed"
        self.warn(*result.warnings)
        seconds = ((ended or workflow.now()) - started).total_seconds()
        details = {"note": result.note[:_LONGEST_NOTE], "gpus": result.gpus}
        self.add(StepEnded(type=kind, step=step.name, node=node, started=started, seconds=seconds, **details))

    def warn(self, *warnings: str) -> None:
        self._warnings += warnings

    def add_pause(self, seconds: float) -> None:
        self._pause_seconds = (self._pause_seconds or 0.0) + seconds

    def note_change(self) -> None:
        """From here on, a failure is a rollback and no longer a refusal."""
        self._changed = True

    def verdict(self, error: RanksnapError | None) -> OperationFinished:
        outcome: Outcome = "succeeded"
        if error:
            undone = self._changed or isinstance(error, Cancelled)
            outcome = "failed" if isinstance(error, RankLost) else "rolled_back" if undone else "refused"
        return OperationFinished(
            outcome=outcome,
            error=str(error) if error else None,
            warnings=tuple(dict.fromkeys(self._warnings)),
            pause_seconds=self._pause_seconds,
            dry_run=self._request.only_checks,
        )

    def flush(self) -> None:
        """Starts writing what has been added so far, and does not wait."""
        self._due = len(self._waiting)
        if self._due and (self._writer is None or self._writer.done()):
            self._writer = asyncio.create_task(self._write())

    async def flush_stragglers(self) -> None:
        """So that a pause which drags on shows in the ledger while it lasts."""
        while True:
            await workflow.wait_condition(lambda: len(self._waiting) > self._due)
            await workflow.sleep(_LONGEST_WAIT_SECONDS)
            self.flush()

    @property
    def written(self) -> bool:
        """Whether all that was flushed is in the ledger."""
        return self._due == 0

    async def _write(self) -> None:
        while batch := _fitting(self._waiting[: min(self._due, _BATCH)]):
            try:
                await on_server(Server.record, batch)
            except RanksnapError as error:
                workflow.logger.error("the ledger refused %d events: %s", len(batch), error)
            del self._waiting[: len(batch)]
            self._due -= len(batch)


def _fitting(events: list[NewEvent]) -> list[NewEvent]:
    """As many as fit, and at least one."""
    sizes = accumulate(len(event.model_dump_json().encode()) + 1 for event in events)
    count = max(1, sum(size <= _BATCH_BYTES for size in sizes))
    return events[:count] if count < len(events) and workflow.patched("journal-batch-bytes") else events
