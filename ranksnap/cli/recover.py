"""`ranksnap recover`."""

from typing import TYPE_CHECKING, Annotated

import typer

from ranksnap.cli.options import AsJson
from ranksnap.cli.output import Table, cell, plain, print_json, say, size
from ranksnap.cli.session import session
from ranksnap.model.errors import InDoubt

if TYPE_CHECKING:
    from ranksnap.model.recovery import Recovery


def recover(
    yes: Annotated[bool, typer.Option("--yes", help="Bring it back. Without this, nothing changes.")] = False,
    trust: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME", help="Take this checkpoint, or copy of the log, without a signature."),
    ] = None,
    ignore: Annotated[
        list[str] | None, typer.Option(metavar="NAME", help="Leave out for good what was refused.")
    ] = None,
    keep_tokens: Annotated[
        bool, typer.Option("--keep-tokens", help="Let the tokens that come back go on working.")
    ] = False,
    as_json: AsJson = False,
) -> None:
    """Show what the store and the nodes have and the ledger lacks, and with --yes bring it back.

    Run it after PostgreSQL or Temporal was lost, or put back from a backup. It is safe to repeat. Exits
    with 1 if something is refused.
    """
    from ranksnap.model.recovery import RecoveryOrder

    with session() as api:
        order = RecoveryOrder(trust=tuple(trust or ()), ignore=tuple(ignore or ()), keep_tokens=keep_tokens)
        try:
            result = api.recover(order) if yes else api.preview_recovery(order)
        except InDoubt:
            raise InDoubt(
                "the server stopped answering in mid-recovery. Run the same command again."
            ) from None
    if as_json:
        print_json(result)
    else:
        _print(result, keep_tokens)
    for warning in result.warnings:
        say(f"warning: {warning}")
    for refusal in result.refused:
        say(f"ranksnap: refused {refusal.name}: {refusal.reason}")
    raise typer.Exit(1 if result.refused else 0)


def _print(result: "Recovery", keep_tokens: bool) -> None:
    if result.events:
        print(f"Events: {result.events}, the last recorded at {cell(result.last_event)}")
    if result.checkpoints:
        print("Checkpoints:")
        Table(("CHECKPOINT", "JOB", "OWNER", "CREATED", "SIZE", "PINNED", "VOUCHED BY"), "  ").print(
            (c.id, c.job, c.owner, c.created, size(c.size), "yes" if c.pinned else None, c.vouched_by)
            for c in result.checkpoints
        )
    if result.jobs:
        print("Running jobs:")
        Table(("JOB", "OWNER", "NODES"), "  ").print(
            (j.name, j.owner, " ".join(j.nodes)) for j in result.jobs
        )
    tokens = "kept" if keep_tokens else "revoked" if result.done else "to be revoked without --keep-tokens"
    lists = {
        "Checkpoints that were removed": result.removed,
        "Jobs that have ended on a node": result.ended,
        "Schedules of --every": result.schedules,
        f"Tokens, {tokens}": result.tokens,
    }
    for title, names in lists.items():
        if names:
            print(plain(f"{title}: {', '.join(names)}"))
    if not (result.events or result.checkpoints or result.jobs or any(lists.values())):
        print("Nothing else can be brought back." if result.refused else "The ledger lacks nothing.")
    elif result.done:
        print("The ledger has all of that again.")
    else:
        print("The ledger lacks all of that. Nothing was changed: add --yes to bring it back.")
