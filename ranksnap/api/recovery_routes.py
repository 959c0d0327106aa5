"""The routes of recovery."""

from fastapi import APIRouter

from ranksnap.api.access import Admin, Served
from ranksnap.api.backend import Backend
from ranksnap.model.recovery import Recovery, RecoveryOrder
from ranksnap.temporal.recovery import Recoverer

router = APIRouter(prefix="/v1")


def _recoverer(backend: Backend) -> Recoverer:
    return Recoverer(backend.settings, backend.ledger, backend.store, backend.temporal, backend.guard)


@router.post("/recovery/previews")
async def preview_recovery(_: Admin, backend: Served, body: RecoveryOrder | None = None) -> Recovery:
    """What the store and the nodes have, and the ledger lacks. It changes nothing."""
    return await _recoverer(backend).look(body or RecoveryOrder())


@router.post("/recovery/runs")
async def run_recovery(actor: Admin, backend: Served, body: RecoveryOrder | None = None) -> Recovery:
    """Brings that back. It is safe to repeat."""
    return await _recoverer(backend).recover(body or RecoveryOrder(), actor)
