"""`ranksnap export` and `ranksnap import`. They reach the store themselves: no server carries the bytes."""

import asyncio
import re
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from ranksnap.cli import configuration
from ranksnap.cli.options import AsJson
from ranksnap.cli.output import answer, say, size
from ranksnap.cli.session import Outage, session
from ranksnap.model.errors import BadUsage, InDoubt, NotFound, Unavailable
from ranksnap.model.names import is_operation_id, short

if TYPE_CHECKING:
    from ranksnap.api.client import Client
    from ranksnap.api.schemas import StagedImport
    from ranksnap.model.retention import StoredCheckpoint


def export(
    subject: Annotated[str, typer.Argument(metavar="JOB|CHECKPOINT")],
    where: Annotated[str, typer.Argument(metavar="FILE|-|STORE")],
    keys: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Encrypt the export with the last key in this file.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Write one checkpoint to a file, to stdout, or into another store. It needs the store's credentials."""
    from ranksnap.storage import Store, exchange

    if (to_stdout := where == exchange.STREAM) and (as_json or sys.stdout.isatty()):
        raise BadUsage("with -, the export itself goes to stdout. Give it a pipe, and leave --json out.")
    with session() as api:
        id = subject if is_operation_id(subject) else api.job(subject).checkpoint
        if not id:
            raise NotFound(f"job {subject} has no checkpoint. Take one with `ranksnap checkpoint {subject}`.")
        checkpoint = api.stored_checkpoint(id)
    found = configuration.load()
    store = Store(found.store, found.encryption_keys)

    async def write() -> exchange.Exported:
        try:
            manifest = await store.manifest(checkpoint.id, checkpoint.digest)
        except NotFound as error:
            raise NotFound(f"{error}. `export` needs the server's RANKSNAP_STORE.") from None
        return await exchange.export(store, manifest, where, keys)

    done = asyncio.run(write())
    if found.encryption_keys and not keys:
        say("warning: the store is encrypted, and this export is not. --keys would encrypt it.")
    place = "stdout" if to_stdout else done.place
    text = f"Exported checkpoint {id} to {place}: {size(done.size)}, with the digest {done.digest}"
    if to_stdout:
        say(text)
    else:
        answer(as_json, done, text)


def import_(
    where: Annotated[str, typer.Argument(metavar="FILE|-|STORE/exports/ID")],
    owner: Annotated[
        str | None,
        typer.Option(metavar="USER", help="Whose job it is here. It is restored only as that user."),
    ] = None,
    name: Annotated[
        str | None, typer.Option("--as", metavar="NAME", help="The job's name. By default, the one it had.")
    ] = None,
    digest: Annotated[
        str | None,
        typer.Option(metavar="HEX", help="Refuse it unless it has the digest that `export` printed."),
    ] = None,
    keys: Annotated[
        Path | None, typer.Option(metavar="FILE", help="The keys of an export that is encrypted.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Check an export, and make it a checkpoint here. It needs an admin's token, and the store."""
    from ranksnap.api.schemas import NewImport, StagedImport
    from ranksnap.model.imports import demand_fit, given_to
    from ranksnap.storage import Store, exchange

    if digest is not None and not re.fullmatch("[0-9a-f]{64}", digest := digest.strip().lower()):
        raise BadUsage("--digest needs the 64 hexadecimal digits that `ranksnap export` printed.")
    if where == exchange.STREAM and sys.stdin.isatty():
        raise BadUsage("with -, the export comes from stdin. Give it a pipe.")
    found = configuration.load()
    store = Store(found.store, found.encryption_keys)

    async def read(api: "Client") -> "StoredCheckpoint":
        async with exchange.arriving(store, where, keys, found.encryption_keys) as arriving:
            saved = arriving.manifest
            if not owner:
                was = saved.images[0].footprint.user[:80]
                raise BadUsage(f"say whose job {saved.job} is here, with --owner. It was saved by {was!r}.")
            demand_fit(saved, owner)
            ticket = api.begin_import(NewImport(name=name or short(saved.job), owner=owner))
            staged = await arriving.stage(given_to(saved, ticket, owner), digest)
            checkpoint = _commit(api, ticket.id, StagedImport(owner=owner, digest=staged))
            await arriving.tidy()
            return checkpoint

    with session() as api:
        made = asyncio.run(read(api))
    advice = f"`ranksnap verify {made.id}` tries it out."
    answer(as_json, made, f"Imported checkpoint {made.id} of job {made.job}, for {owner}. {advice}")


def _commit(api: "Client", id: str, staged: "StagedImport") -> "StoredCheckpoint":
    """The bytes may have taken hours, so a server that restarts is waited for."""
    outage = Outage()
    while True:
        try:
            return api.commit_import(id, staged)
        except Unavailable as error:
            if not outage.endure(error):
                raise InDoubt(f"{error} If `ranksnap ls` does not list {id}, import it again.") from None
