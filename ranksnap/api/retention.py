"""The routes of retention: policies, pins and runs."""

from fastapi import APIRouter, Depends

from ranksnap import telemetry
from ranksnap.api.access import Admin, Operator, Reader, Served
from ranksnap.api.routes import Limit
from ranksnap.api.scope import FOR_ALL, Visible
from ranksnap.model.audit import Page
from ranksnap.model.ids import JobName, OperationId
from ranksnap.model.retention import (
    JobPolicy,
    NewPin,
    NewPolicy,
    Plan,
    Policy,
    Retained,
    RetentionOrder,
    StoredCheckpoint,
)
from ranksnap.retention import checked_plan

router = APIRouter(prefix="/v1")


async def _wholly_the_callers(view: Visible, job: JobName) -> None:
    await view.demand_every_checkpoint(job)


_WHOLE = [Depends(_wholly_the_callers)]


@router.get("/retention/policies")
async def list_policies(
    _: Reader, view: Visible, cursor: JobName | None = None, limit: Limit = 100
) -> Page[JobPolicy]:
    """Those of single jobs, by name."""
    return await view.policies(cursor, limit)


@router.get("/retention/default", dependencies=[FOR_ALL])
async def get_default_policy(_: Reader, backend: Served) -> Policy:
    return await backend.ledger.retention.default()


@router.put("/retention/default")
async def set_default_policy(actor: Admin, backend: Served, body: NewPolicy) -> Policy:
    """It covers each job that has no policy of its own. One with no rule keeps all."""
    await backend.ledger.retention.set(None, policy := Policy(**dict(body)), actor, telemetry.trace_id())
    return policy


@router.get("/jobs/{job}/retention", dependencies=_WHOLE)
async def get_retention_plan(_: Reader, backend: Served, job: JobName) -> Plan:
    """The policy that applies, and what a run would do now."""
    return await checked_plan(backend.ledger, backend.store, (await backend.ledger.job(job)).name)


@router.put("/jobs/{job}/retention", dependencies=_WHOLE)
async def set_policy(actor: Operator, backend: Served, job: JobName, body: NewPolicy) -> Policy:
    """The job need not have started yet. A policy with no rule keeps all, whatever the default."""
    await backend.ledger.retention.set(job, policy := Policy(**dict(body)), actor, telemetry.trace_id())
    return policy


@router.delete("/jobs/{job}/retention", dependencies=_WHOLE)
async def unset_policy(actor: Operator, backend: Served, job: JobName) -> Policy:
    """Returns the default, which applies from now on."""
    await backend.ledger.retention.set(job, None, actor, telemetry.trace_id())
    return await backend.ledger.retention.default()


@router.post("/jobs/{job}/retention/runs", dependencies=_WHOLE)
async def run_retention(actor: Operator, backend: Served, job: JobName) -> Retained:
    """Applies the policy now, and answers when the bytes are freed."""
    await backend.ledger.job(job)
    return await backend.operations.retain(
        RetentionOrder(job=job, actor=actor, trace_id=telemetry.trace_id())
    )


@router.put("/checkpoints/{id}/pin")
async def pin_checkpoint(
    actor: Operator, backend: Served, id: OperationId, body: NewPin | None = None
) -> StoredCheckpoint:
    checkpoint = await backend.ledger.checkpoint(id)
    return await backend.ledger.retention.pin(
        checkpoint, body.label if body else "", actor, telemetry.trace_id()
    )


@router.delete("/checkpoints/{id}/pin")
async def unpin_checkpoint(actor: Operator, backend: Served, id: OperationId) -> StoredCheckpoint:
    checkpoint = await backend.ledger.checkpoint(id)
    if checkpoint.pin is None:
        return checkpoint
    return await backend.ledger.retention.pin(checkpoint, None, actor, telemetry.trace_id())
