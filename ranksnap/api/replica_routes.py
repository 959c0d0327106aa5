"""Starting a replica."""

from contextlib import suppress
from typing import Annotated

from fastapi import APIRouter, Header, Response

from ranksnap.api.access import Operator, Served
from ranksnap.api.backend import keyed_id
from ranksnap.api.schemas import LinkedOperation, NewReplica
from ranksnap.api.scope import Visible
from ranksnap.model import restart
from ranksnap.model.errors import BadUsage, NotFound
from ranksnap.model.ids import JobName
from ranksnap.model.names import short
from ranksnap.model.replica import Replica, Source

router = APIRouter(prefix="/v1")


@router.post("/jobs/{job}/replicas", status_code=202)
async def start_replica(
    actor: Operator,
    backend: Served,
    view: Visible,
    response: Response,
    job: JobName,
    body: NewReplica,
    idempotency_key: Annotated[str | None, Header(min_length=1, max_length=255)] = None,
) -> LinkedOperation:
    """Starts a new job from one of this job's checkpoints. The operation is a restore of the new job."""
    original = await view.stream(job)
    if body.name == short(original.name):
        raise BadUsage(
            f"a replica of job {body.name} needs another name than that. Or restore the job itself."
        )
    owner, checkpoint = original.owner, body.checkpoint
    name = await view.new_name(body.name, owner)
    if idempotency_key and not checkpoint:
        with suppress(NotFound):  # a repeat means the checkpoint that was the newest then
            checkpoint = (await backend.ledger.request(keyed_id(actor, name, idempotency_key))).checkpoint
    source = Source(job=original.name, checkpoint=restart.wanted(original, "restore", checkpoint))
    replica = Replica(source=source, owner=owner, ports=body.ports, shared=body.shared)
    asked = body.model_dump(include={"node_map", "gpu_map"}) | {"checkpoint": source.checkpoint}
    operation = await backend.start("restore", name, asked | {"replica": replica}, view, idempotency_key)
    response.headers["Location"] = f"/v1/operations/{operation.id}"
    return backend.linked(operation)
