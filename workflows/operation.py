"""What all operations share: admission, cancellation, and the final event."""

import asyncio

from temporalio import workflow
from temporalio.exceptions import ApplicationError

from ranksnap.activities.server import Server
from ranksnap.model import request_reading
from ranksnap.model.attempt import Admission, Attempt
from ranksnap.model.errors import BadUsage, Cancelled, RanksnapError
from ranksnap.model.events import OperationFinished, OperationRequested
from ranksnap.model.operation import DRY_RUN_NOTE, OperationRequest
from ranksnap.workflows.calls import on_server
from ranksnap.workflows.console import Index
from ranksnap.workflows.fan_out import FanOut
from ranksnap.workflows.journal import Journal
from ranksnap.workflows.leases import Leases


class Operation:
    request: OperationRequest
    admission: Admission
    journal: Journal

    def __init__(self) -> None:
        self.cancelled = False
        self.leases = Leases()
        self.index = Index()
        self.fan_out = FanOut()
        self._attempts = 0

    def next_attempt(self) -> Attempt:
        self._attempts += 1
        return Attempt(
            job=self.request.job,
            operation=self.request.id,
            actor=self.request.actor,
            position=self.admission.position,
            number=self._attempts,
            limits=self.admission.limits,
            max_pause_seconds=self.request.max_pause_seconds,
            files_only=self.request.files_only,
            includes=self.request.includes,
            replica=self.request.replica,
            visitor_groups=self.request.visitor_groups,
        )

    def check_cancelled(self) -> None:
        if self.cancelled:
            raise Cancelled

    async def perform(self) -> None:
        raise NotImplementedError

    async def conduct(self, sent: object) -> OperationFinished:
        """It reads the request itself, since Temporal would try for ever to decode a wrong one.

        A cancellation only sets a flag, which the steps look at. So it cannot interrupt an undo, nor be lost
        when it meets an activity that is just completing.
        """
        try:
            request, flaw = request_reading.read(sent, workflow.info().workflow_type)
        except BadUsage as error:
            raise ApplicationError(str(error), type="refused", non_retryable=True) from None
        self.request, self.journal = request, Journal(request)
        if request.only_checks:
            self.fan_out.board.announce(f"**{DRY_RUN_NOTE}**")
        work = asyncio.create_task(self._finish(flaw if flaw and workflow.patched("refuse-flaws") else None))
        stragglers = asyncio.create_task(self.journal.flush_stragglers())
        while not work.done():
            try:
                await asyncio.shield(work)
            except asyncio.CancelledError:
                self.cancelled = True
        stragglers.cancel()
        finished = work.result()
        if finished.outcome == "succeeded":
            return finished
        if self.cancelled and finished.outcome != "failed":
            raise asyncio.CancelledError
        raise ApplicationError(finished.error or "", type=finished.outcome, non_retryable=True)

    async def _finish(self, flaw: str | None) -> OperationFinished:
        cause = None
        try:
            requested = self.journal.event(OperationRequested(request=self.request))
            self.admission = await on_server(Server.admit, requested)
            self.index.enabled = self.admission.indexed
            restored = self.admission.checkpoint.id if self.admission.checkpoint else None
            self.index.set(job=self.request.job, checkpoint=restored, outcome="running")
            if flaw:
                raise BadUsage(flaw)
            await self.perform()
        except RanksnapError as error:
            cause = BadUsage(flaw) if flaw else error
        finished = self.journal.verdict(cause)
        checked = finished.dry_run and finished.outcome == "succeeded"
        self.index.set(outcome="dry_run_succeeded" if checked else finished.outcome)
        self.journal.add(finished)
        self.journal.flush()
        await workflow.wait_condition(lambda: self.journal.written)
        return finished
