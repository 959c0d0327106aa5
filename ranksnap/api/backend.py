"""What the routes ask of the ledger and of Temporal together."""

import asyncio
import contextlib
import hashlib
import json
import time
from collections.abc import AsyncIterator
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any
from urllib.parse import quote

from temporalio.client import Client

from ranksnap import telemetry
from ranksnap.api.metrics import Metrics
from ranksnap.api.schemas import LinkedOperation
from ranksnap.api.usage import Meter
from ranksnap.ledger import Ledger
from ranksnap.ledger.view import View
from ranksnap.model import steps
from ranksnap.model.access import Ticket
from ranksnap.model.errors import BadUsage, NotFound, Refused, Unavailable
from ranksnap.model.events import CancellationRequested, NewEvent
from ranksnap.model.ids import criu_log_key, new_operation_id, workflow_id
from ranksnap.model.job import NodeLog
from ranksnap.model.operation import Kind, Operation, OperationRequest
from ranksnap.recovery.guard import Guard
from ranksnap.settings import Settings
from ranksnap.storage import Store
from ranksnap.temporal.client import Operations, answered

_ADMISSION_SECONDS = 8
_POLL_SECONDS = 0.15
_LONGEST_POLL_SECONDS = 5
_POLLS_PER_CHECK = 20
_NOT_ASKED = {"trace_id", "owner", "visitor_groups"}
_WITH_CRIU = (steps.DUMP.name, steps.REHEARSE.name, steps.RESTORE.name)


def keyed_id(actor: str, job: str, key: str) -> str:
    return f"op-{hashlib.sha256(json.dumps([actor, job, key]).encode()).hexdigest()[:16]}"


@dataclass
class Backend:
    settings: Settings
    ledger: Ledger
    temporal: Client
    operations: Operations
    store: Store
    metrics: Metrics
    guard: Guard
    meter: Meter
    migrated: bool = False

    async def check_temporal(self) -> None:
        async with answered(self.temporal):
            await self.temporal.service_client.check_health()

    def linked(self, operation: Operation) -> LinkedOperation:
        link = None
        if ui := self.settings.temporal_ui:
            namespace = quote(self.settings.temporal_namespace, safe="")
            workflow = quote(workflow_id(operation.job, operation.id), safe="")
            link = f"{ui.rstrip('/')}/namespaces/{namespace}/workflows/{workflow}"
        return LinkedOperation(**dict(operation), temporal_ui=link)

    async def start(
        self, kind: Kind, job: str, asked: dict[str, Any], view: View, key: str | None
    ) -> Operation:
        """A key decides the id, and so the workflow's id: Temporal itself lets only one of them start."""
        actor = (caller := view.caller).name
        request = OperationRequest(
            id=keyed_id(actor, job, key) if key else new_operation_id(),
            kind=kind,
            job=job,
            actor=actor,
            trace_id=telemetry.trace_id(),
            **asked,
        )
        if key and (earlier := await self._recorded(request)):
            return earlier
        subject = await view.stream(request.replica.source.job if request.replica else job)
        if caller.limited:
            groups = caller.visitor.groups if isinstance(caller, Ticket) else None
            request = request.replace(owner=subject.owner, visitor_groups=groups)
            if request.checkpoint:
                await view.checkpoint(request.checkpoint)
        if kind in ("restore", "verify"):
            await self.ledger.checkpoint_for(subject, kind, request.checkpoint)
        await self.operations.start(request)
        # It has started, and nothing that goes wrong from here on may suggest otherwise.
        with contextlib.suppress(TimeoutError, Unavailable):
            async with asyncio.timeout(_ADMISSION_SECONDS):
                while (operation := await self._recorded(request)) is None:
                    await asyncio.sleep(_POLL_SECONDS / 3)
                return operation
        return Operation(**request.model_dump(), state="running", requested=datetime.now(UTC))

    async def cancel(self, id: str, actor: str) -> Operation:
        operation = await self.ledger.operation(id)
        if operation.state != "running":
            raise Refused(
                f"{operation.title} {id} cannot be cancelled: it has ended as {operation.state}. "
                f"`ranksnap show {operation.job}` gives the job's state."
            )
        event = NewEvent.now(operation.job, CancellationRequested(), actor, telemetry.trace_id())
        await self.ledger.append([event.replace(key=f"{id}/cancelled by {actor}", operation=id)])
        await self.operations.cancel(operation.job, id)
        return operation

    async def watch(self, operation: Operation) -> AsyncIterator[Operation]:
        """Its state at each poll, until it ends. `Unavailable` if it cannot be seen, or cannot go on."""
        polls, began = 0, time.process_time()
        yield operation
        while operation.state == "running":
            # The steps of a thousand nodes take a while to read and send, and workflows share this loop.
            await asyncio.sleep(
                min(max(_POLL_SECONDS, 10 * (time.process_time() - began)), _LONGEST_POLL_SECONDS)
            )
            if (polls := polls + 1) % _POLLS_PER_CHECK == 1:
                await self.check_temporal()
            began = time.process_time()
            operation = await self.ledger.operation(operation.id)
            yield operation

    async def criu_logs(self, id: str) -> list[NodeLog]:
        """One for each node on which a dump, a rehearsal or a restore failed."""
        ended = (await self.ledger.operation(id)).steps
        failed = {(s.node, s.step) for s in ended if s.node and s.state == "failed" and s.step in _WITH_CRIU}
        logs = []
        for node, step in sorted(failed):
            try:
                text = await self.store.get_blob(criu_log_key(id, node, step))
                logs.append(NodeLog(node=node, text=text.decode(errors="replace")))
            except NotFound:
                cause = f"{step} failed before CRIU ran, or the node could not reach the store"
                logs.append(NodeLog(node=node, error=cause))
        return logs

    async def _recorded(self, request: OperationRequest) -> Operation | None:
        try:
            first = await self.ledger.request(request.id)
        except NotFound:
            return None
        if first.model_dump(exclude=_NOT_ASKED) != request.model_dump(exclude=_NOT_ASKED):
            raise BadUsage(f"this Idempotency-Key was used for another request ({first.id}). Use a new key.")
        return await self.ledger.operation(request.id)
