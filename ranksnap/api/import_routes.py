"""The routes of `ranksnap import`, which moves the bytes itself. CRIU will read those as root."""

from contextlib import suppress

from fastapi import APIRouter

from ranksnap import telemetry
from ranksnap.api.access import Admin, Served
from ranksnap.api.schemas import NewImport, StagedImport
from ranksnap.model.errors import NotFound, Refused, StepError
from ranksnap.model.ids import OperationId, new_operation_id
from ranksnap.model.imports import Import, fault_of, given_to
from ranksnap.model.pod import POD, job_prefix
from ranksnap.model.retention import StoredCheckpoint
from ranksnap.storage import exchange

router = APIRouter(prefix="/v1")


@router.post("/imports")
async def begin_import(_: Admin, backend: Served, body: NewImport) -> Import:
    """Gives the new checkpoint's id. It refuses what it can before the bytes are moved."""
    job = await backend.ledger.names.of(body.name, body.owner)
    prefix = job_prefix(body.owner)
    if body.owner.startswith(POD) and not body.name.startswith(prefix):
        raise Refused(f"the name of a job of {body.owner} begins with {prefix}. Give it one with --as.")
    with suppress(NotFound):
        if (await backend.ledger.job(job)).live:
            raise Refused(f"job {job} is running. Give the import another name with --as.")
    await backend.guard.demand(job, "Nothing was imported.")
    await exchange.expect(backend.store, id := new_operation_id())
    return Import(id=id, job=job)


@router.post("/imports/{id}/commit")
async def commit_import(
    actor: Admin, backend: Served, id: OperationId, body: StagedImport
) -> StoredCheckpoint:
    """Makes a checkpoint of what the command has put in the store. It can be repeated."""
    ledger, store = backend.ledger, backend.store
    with suppress(NotFound):
        if (done := await ledger.checkpoint(id)).digest == body.digest:
            return done
    manifest = await exchange.staged(store, id, body.digest)
    if fault_of(manifest) or manifest != given_to(manifest, Import(id=id, job=manifest.job), body.owner):
        raise Refused(f"import {id} was not prepared for {body.owner}. Nothing was imported.")
    try:
        await store.check(manifest)
        checkpoint = manifest.checkpoint(await backend.guard.signer.commit(store, manifest))
        adopted = await ledger.adopt(checkpoint, body.owner, "import", actor, telemetry.trace_id())
    except (Refused, StepError) as error:
        if not await ledger.audit.ever_committed([id]):
            await store.drop(id)
            await exchange.unstage(store, id)
        raise Refused(f"{error} Nothing was imported.") from None
    await exchange.unstage(store, id)
    return adopted
