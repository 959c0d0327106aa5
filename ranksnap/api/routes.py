"""The routes of version 1, but for retention and nodes. Each names the least role that may call it."""

import asyncio
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from datetime import UTC, datetime
from typing import Annotated, Literal

from fastapi import APIRouter, Depends, Header, HTTPException, Query, Response
from fastapi.responses import PlainTextResponse, StreamingResponse
from pydantic import ConfigDict

from ranksnap import telemetry
from ranksnap.api import metrics, problems
from ranksnap.api.access import ADMIN, Admin, Operator, Reader, Served
from ranksnap.api.backend import Backend
from ranksnap.api.schemas import (
    MAX_PAGE,
    Health,
    LinkedOperation,
    NewCheckpoint,
    NewKill,
    NewLogRead,
    NewMigration,
    NewRestore,
    NewToken,
    NewVerification,
)
from ranksnap.api.scope import Visible
from ranksnap.model.access import IssuedToken, Token
from ranksnap.model.audit import Descent, EventFilter, GpuLock, Moment, Page, Rebuilt, Verification
from ranksnap.model.errors import BadUsage, Refused, Unavailable
from ranksnap.model.events import Event
from ranksnap.model.ids import JobName, Name, OperationId
from ranksnap.model.job import Job, LogTail, NodeLog
from ranksnap.model.operation import Kind, Operation, Outcome
from ranksnap.model.record import Record
from ranksnap.model.retention import StoredCheckpoint
from ranksnap.model.usage import Usage
from ranksnap.temporal import logs

METRICS = "/metrics"

router = APIRouter(prefix="/v1")
unversioned = APIRouter()

Limit = Annotated[int, Query(ge=1, le=MAX_PAGE)]
_Position = Annotated[int | None, Query(ge=0, le=2**53, description="The `next` of the page before.")]
_KEEP_ALIVE_SECONDS = 0.5
_Starter = Callable[[Kind, Record], Awaitable[LinkedOperation]]


async def _starter(
    _: Operator,
    backend: Served,
    view: Visible,
    response: Response,
    job: JobName,
    idempotency_key: Annotated[str | None, Header(min_length=1, max_length=255)] = None,
) -> _Starter:
    """What the routes that start an operation have in common."""

    async def start(kind: Kind, body: Record) -> LinkedOperation:
        operation = await backend.start(kind, job, dict(body), view, idempotency_key)
        response.headers["Location"] = f"/v1/operations/{operation.id}"
        return backend.linked(operation)

    return start


_Start = Annotated[_Starter, Depends(_starter)]


class _EventQuery(EventFilter):
    # A misspelt filter must not pass for a search that matched everything.
    model_config = ConfigDict(extra="forbid", defer_build=False)

    cursor: _Position = None
    limit: Limit = 100


@router.get("/health")
async def health(backend: Served) -> Health:
    """200 once PostgreSQL and Temporal answer. It needs no token, so it names no address."""
    database, temporal = await asyncio.gather(
        backend.ledger.jobs(limit=1), backend.check_temporal(), return_exceptions=True
    )
    down = {
        "PostgreSQL": isinstance(database, Exception) or not backend.migrated,
        "Temporal": isinstance(temporal, Exception),
    }
    if any(down.values()):
        raise Unavailable(f"the server is waiting for {' and '.join(name for name in down if down[name])}.")
    return Health()


@unversioned.get(METRICS, response_class=PlainTextResponse)
async def get_metrics(_: Reader, backend: Served) -> Response:
    """In Prometheus's text format."""
    return Response(await backend.metrics.scrape(backend.ledger), media_type=metrics.CONTENT_TYPE)


@router.get("/jobs")
async def list_jobs(
    _: Reader, view: Visible, live: bool = False, cursor: JobName | None = None, limit: Limit = 100
) -> Page[Job]:
    """With `live`, only those that are joining or running."""
    return await view.jobs(cursor, limit, live)


@router.get("/jobs/{job}")
async def get_job(_: Reader, view: Visible, job: JobName, at: Moment | None = None) -> Job:
    """As it is, or as it was at a time."""
    return await view.stream(job, at)


@router.get("/jobs/{job}/logs")
async def get_logs(_: Operator, backend: Served, view: Visible, job: JobName) -> list[NodeLog]:
    """A job's output can hold its secrets, so readers do not get it."""
    return await logs.whole(backend.temporal, backend.store, await view.stream(job))


@router.post("/jobs/{job}/logs/reads")
async def read_logs(
    _: Operator, backend: Served, view: Visible, job: JobName, body: NewLogRead | None = None
) -> LogTail:
    """What is new since the answer that gave `after`. That has a mark for each node, too many for a URL."""
    return await logs.tail(
        backend.temporal, backend.store, await view.stream(job), body.after if body else {}
    )


@router.get("/jobs/{job}/lineage")
async def get_lineage(_: Reader, view: Visible, job: JobName) -> list[Descent]:
    return await view.lineage(job)


@router.post("/jobs/{job}/checkpoints", status_code=202)
async def start_checkpoint(start: _Start, body: NewCheckpoint | None = None) -> LinkedOperation:
    return await start("checkpoint", body or NewCheckpoint())


@router.post("/jobs/{job}/restores", status_code=202)
async def start_restore(start: _Start, body: NewRestore | None = None) -> LinkedOperation:
    return await start("restore", body or NewRestore())


@router.post("/jobs/{job}/verifications", status_code=202)
async def start_verification(start: _Start, body: NewVerification | None = None) -> LinkedOperation:
    """Reads a checkpoint, checks its targets and rehearses it there. The job may run meanwhile."""
    return await start("verify", body or NewVerification())


@router.post("/jobs/{job}/migrations", status_code=202)
async def start_migration(start: _Start, body: NewMigration) -> LinkedOperation:
    return await start("migrate", body)


@router.post("/jobs/{job}/kills", status_code=202)
async def start_kill(start: _Start, body: NewKill | None = None) -> LinkedOperation:
    return await start("kill", body or NewKill())


@router.get("/operations")
async def list_operations(
    _: Reader,
    backend: Served,
    view: Visible,
    job: JobName | None = None,
    state: Literal["running", Outcome] | None = None,
    cursor: _Position = None,
    limit: Limit = 100,
) -> Page[LinkedOperation]:
    page = await view.operations(job, state, cursor, limit)
    return Page(items=tuple(map(backend.linked, page.items)), next=page.next)


@router.get("/operations/{id}")
async def get_operation(_: Reader, backend: Served, id: OperationId) -> LinkedOperation:
    return backend.linked(await backend.ledger.operation(id))


@router.get(
    "/operations/{id}/progress",
    response_class=StreamingResponse,
    responses={200: {"content": {"text/event-stream": {}}}},
)
async def follow_operation(_: Reader, backend: Served, id: OperationId) -> StreamingResponse:
    """Server-sent events: `operation` at each change until the end, or `problem` in an outage."""
    events = _progress(backend, await backend.ledger.operation(id))
    headers = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}
    return StreamingResponse(events, media_type="text/event-stream", headers=headers)


async def _progress(backend: Backend, first: Operation) -> AsyncIterator[str]:
    sent, sent_at = None, 0.0
    try:
        async for operation in backend.watch(first):
            if operation != sent:
                yield f"event: operation\ndata: {backend.linked(operation).model_dump_json()}\n\n"
            elif time.monotonic() - sent_at >= _KEEP_ALIVE_SECONDS:
                yield ":\n\n"
            else:
                continue
            sent, sent_at = operation, time.monotonic()
    except Unavailable as error:
        yield f"event: problem\ndata: {problems.describe(error).model_dump_json()}\n\n"


@router.get("/operations/{id}/logs")
async def get_criu_logs(_: Operator, backend: Served, id: OperationId) -> list[NodeLog]:
    """CRIU's, from each node on which a dump, a rehearsal or a restore failed."""
    return await backend.criu_logs(id)


@router.post("/operations/{id}/cancellation", status_code=202)
async def cancel_operation(actor: Operator, backend: Served, id: OperationId) -> LinkedOperation:
    return backend.linked(await backend.cancel(id, actor))


@router.get("/checkpoints")
async def list_checkpoints(
    _: Reader, view: Visible, job: JobName | None = None, cursor: _Position = None, limit: Limit = 100
) -> Page[StoredCheckpoint]:
    return await view.checkpoints(job, cursor, limit)


@router.get("/checkpoints/{id}")
async def get_checkpoint(_: Reader, backend: Served, id: OperationId) -> StoredCheckpoint:
    return await backend.ledger.checkpoint(id)


@router.delete("/checkpoints/{id}")
async def remove_checkpoint(actor: Operator, backend: Served, id: OperationId) -> StoredCheckpoint:
    checkpoint = await backend.ledger.checkpoint(id)
    await backend.operations.remove(checkpoint, actor, telemetry.trace_id())
    return checkpoint


@router.get("/usage")
async def get_usage(_: Reader, backend: Served, view: Visible, job: JobName | None = None) -> Usage:
    """How much of the store each job and each owner takes up."""
    return await backend.meter.usage(view, job)


@router.get("/audit/events")
async def list_events(_: Reader, view: Visible, query: Annotated[_EventQuery, Query()]) -> Page[Event]:
    """Oldest first. Any event's `position` serves as a cursor."""
    return await view.events(query, query.cursor or 0, query.limit)


@router.get("/audit/gpu-locks")
async def list_gpu_locks(
    _: Reader,
    view: Visible,
    job: JobName | None = None,
    held: bool = False,
    cursor: _Position = None,
    limit: Limit = 100,
) -> Page[GpuLock]:
    """Newest first. With `held`, only those whose end the ledger has not seen."""
    return await view.gpu_locks(job, held, cursor, limit)


@router.get("/audit/verification")
async def verify_log(
    _: Reader, backend: Served, head: Annotated[str | None, Query(pattern="^[0-9a-f]{64}$")] = None
) -> Verification:
    return await backend.ledger.audit.verify(head)


@router.post("/audit/rebuilds")
async def rebuild_projections(_: Admin, backend: Served) -> Rebuilt:
    return await backend.ledger.audit.rebuild()


@router.get("/caller")
async def get_caller(_: Reader, view: Visible) -> Token:
    """The name, role and limits that the request itself has."""
    return view.caller


@router.get("/tokens")
async def list_tokens(_: Admin, view: Visible) -> list[Token]:
    return await view.tokens()


@router.post("/tokens", status_code=201)
async def create_token(actor: Admin, backend: Served, view: Visible, body: NewToken) -> IssuedToken:
    if body.name == ADMIN:
        raise Refused(f"{ADMIN} is the name of the token in the server's settings. Choose another name.")
    if not (caller := view.caller).includes(body):
        held = [f"is limited to {caller.limits}"] if caller.limited else []
        held += [f"expires at {caller.expires:%Y-%m-%d %H:%M:%S %Z}"] if caller.expires else []
        raise HTTPException(
            403,
            f"the token {actor} {' and '.join(held)}, so it cannot make a wider one. "
            f"Give {body.name} the same limits, or narrower ones.",
        )
    if body.has_expired(datetime.now(UTC)):
        raise BadUsage(f"the token {body.name} would have expired already. Give a time that is yet to come.")
    return await backend.ledger.tokens.create(body.name, body.role, actor, body)


@router.delete("/tokens/{name}", status_code=204)
async def revoke_token(actor: Admin, backend: Served, view: Visible, name: Name) -> None:
    if name == ADMIN:
        raise Refused(f"{ADMIN} is the token in the server's settings. Change RANKSNAP_TOKEN there instead.")
    await backend.ledger.tokens.revoke(name, actor, view.caller)
