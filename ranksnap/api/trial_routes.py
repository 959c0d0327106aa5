"""The routes of `doctor --trial`. They start a job on nodes, so all are an admin's."""

from fastapi import APIRouter

from ranksnap.api.access import Admin, Served
from ranksnap.api.schemas import NewTrial
from ranksnap.model.ids import Name
from ranksnap.model.trial import Trial
from ranksnap.temporal import trials

router = APIRouter(prefix="/v1")


@router.post("/trials", status_code=202)
async def start_trial(actor: Admin, backend: Served, body: NewTrial) -> Trial:
    """Runs ranksnap's built-in job on those nodes. The caller cannot choose its command."""
    return await trials.start(backend.temporal, body.nodes, body.gpu_mib, actor)


@router.get("/trials/{name}")
async def get_trial(_: Admin, backend: Served, name: Name) -> Trial:
    return await trials.progress(backend.temporal, name)


@router.post("/trials/{name}/cancellation", status_code=202)
async def cancel_trial(_: Admin, backend: Served, name: Name) -> Trial:
    """It still cleans up, and is `running` until it has."""
    return await trials.cancel(backend.temporal, name)
