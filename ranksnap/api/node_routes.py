"""The routes about the cluster's nodes."""

from fastapi import APIRouter

from ranksnap.api.access import Admin, Reader, Served
from ranksnap.api.scope import FOR_ALL
from ranksnap.model.ids import Name
from ranksnap.model.nodes import NodeReport
from ranksnap.temporal import roll

router = APIRouter(prefix="/v1")


@router.get("/nodes", dependencies=[FOR_ALL])
async def list_nodes(_: Reader, backend: Served) -> list[NodeReport]:
    """Asks every node whose agent has ever started. One that does not answer has an `error`."""
    return await roll.survey(backend.temporal)


@router.delete("/nodes/{node}", status_code=204)
async def forget_node(_: Admin, backend: Served, node: Name) -> None:
    """Stops asking a node that has left the cluster. It is listed again when its agent runs."""
    await roll.forget(backend.temporal, node)
