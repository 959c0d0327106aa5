"""`ranksnap keys`."""

import asyncio
from pathlib import Path
from typing import Annotated

import typer

from ranksnap.cli import configuration
from ranksnap.cli.options import AsJson
from ranksnap.cli.output import answer, answer_in_table
from ranksnap.model.errors import BadUsage

app = typer.Typer(help="Make, list and rotate the keys that encrypt the store. Needs no server.")


@app.command()
def add(
    file: Annotated[
        Path | None, typer.Argument(metavar="[FILE]", help="By default, that of the setting encryption_keys.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Add a new key to the end of a key file, which is made if there is none."""
    from ranksnap.storage import key_file

    if not (file := file or configuration.load().encryption_keys):
        raise BadUsage("name the key file, or set encryption_keys.")
    id = key_file.add(file)
    said = f"Added key {id} to {file}. Back the file up, and give it to every server and node."
    answer(as_json, {"id": id, "file": str(file)}, said)


@app.command()
def ls(as_json: AsJson = False) -> None:
    """List the keys in the file, and say which of them the store needs."""
    from ranksnap.storage import Store

    found = configuration.load()
    held, sealing = asyncio.run(Store(found.store, found.encryption_keys).keys.standing())
    ahead = held[-1] if held and held[-1] != sealing else None
    keys = [
        {"id": id, "use": "current" if id == sealing else "next" if id == ahead else "unused"} for id in held
    ]
    answer_in_table(as_json, keys, ("KEY", "USE"), (tuple(key.values()) for key in keys))


@app.command()
def rotate(as_json: AsJson = False) -> None:
    """Put the store under the file's last key. Every server and node must have that key first."""
    from ranksnap.storage import Store

    found = configuration.load()
    keys = Store(found.store, found.encryption_keys).keys
    rotated, id = asyncio.run(keys.rotate())
    said = (
        f"The store is now under key {id}. Older keys can be removed from the file."
        if rotated
        else f"The store was under key {id} already. To rotate, run `ranksnap keys add` first."
    )
    answer(as_json, {"id": id, "rotated": rotated}, said)
