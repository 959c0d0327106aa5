"""`ranksnap ls`, `show` and `rm`."""

import itertools
import shutil
import sys
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from ranksnap.cli import options
from ranksnap.cli.options import AsJson
from ranksnap.cli.output import Table, answer, answer_in_table, plain, print_json, say, size
from ranksnap.cli.session import session
from ranksnap.model.errors import BadUsage, NotFound, Refused, Unavailable
from ranksnap.model.names import is_operation_id

if TYPE_CHECKING:
    from ranksnap.api.client import Client
    from ranksnap.api.schemas import LinkedOperation
    from ranksnap.model.retention import StoredCheckpoint


def ls(
    job: Annotated[str | None, typer.Argument(metavar="[JOB]")] = None,
    operations: Annotated[bool, typer.Option("--operations", help="List the newest operations.")] = False,
    limit: Annotated[int, typer.Option(min=1, max=10**9, help="How many operations.")] = 50,
    as_json: AsJson = False,
) -> None:
    """List jobs, their checkpoints, and how much of the store each job and each owner takes up."""
    with session() as api:
        named = [] if job is None else [api.job(job)]
        if operations:
            found = list(itertools.islice(api.operations(job), limit))
            header = ("OPERATION", "KIND", "JOB", "STATE", "REQUESTED", "ACTOR", "PAUSE")
            rows = ((o.id, o.title, o.job, o.state, o.requested, o.actor, o.pause_seconds) for o in found)
            answer_in_table(as_json, {"operations": found}, header, rows)
            return
        jobs, checkpoints = named or list(api.jobs()), list(api.checkpoints(job))
        usage = None
        with suppress(NotFound):  # from a server of an earlier release
            usage = api.usage(job)
    if as_json:
        print_json({"jobs": jobs, "checkpoints": checkpoints, "usage": usage})
        return
    stored = {use.job: size(use.stored_bytes) for use in usage.jobs} if usage else {}
    Table(("JOB", "STATE", "NODES", "OPERATION", "CHECKPOINT", "CHANGED", "OWNER", "IN STORE")).print(
        (
            j.name,
            j.state,
            _nodes([m.node for m in j.members], j.size),
            j.operation,
            j.checkpoint,
            j.updated,
            j.owner or None,
            stored.get(j.name),
        )
        for j in jobs
    )
    if checkpoints:
        print()
        Table(("CHECKPOINT", "JOB", "NODES", "CREATED", "SIZE", "NEW IN STORE", "REHEARSED", "PIN")).print(
            (
                c.id,
                c.job,
                _nodes(list(c.nodes), len(c.nodes)),
                c.created,
                size(c.size),
                size(c.stored_bytes),
                "yes" if c.rehearsed else "no",
                c.pin and (c.pin.label or "pinned"),
            )
            for c in checkpoints
        )
    if usage and usage.owners and job is None:
        print()
        Table(("OWNER", "CHECKPOINTS", "SIZE", "IN STORE")).print(
            (use.owner, use.checkpoints, size(use.size), size(use.stored_bytes)) for use in usage.owners
        )
    if usage and not usage.complete:
        say("ranksnap: the store has not said what removed checkpoints have left, so IN STORE may be low.")


def _nodes(names: list[str], size: int) -> str:
    listed = ",".join(names) if len(names) <= 4 else f"{names[0]} and {len(names) - 1} more"
    return listed if len(names) == size else f"{listed} ({len(names)} of {size})"


def show(
    subject: Annotated[str, typer.Argument(metavar="ID|JOB")],
    at: Annotated[str | None, typer.Option(metavar="TIME", help="Show a job as it was then.")] = None,
    nodes: Annotated[
        list[str] | None, typer.Option("--node", metavar="NAME", help="Draw this node's timeline.")
    ] = None,
    html: Annotated[
        str | None, typer.Option(metavar="FILE", help="Write the operation as one page; - for stdout.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Show an operation with its timeline, a checkpoint or a job."""
    from ranksnap.cli import report
    from ranksnap.cli.timeline import Timeline
    from ranksnap.cli.waiting import stored

    if html == "-" and as_json:
        raise BadUsage("choose one of --json and --html -")
    with session() as api:
        if not is_operation_id(subject):
            if nodes or html is not None:
                raise BadUsage(
                    "--html and --node need an operation's id. `ranksnap ls --operations` lists them."
                )
            (print_json if as_json else report.print_job)(api.job(subject, options.moment(at, "--at")))
            return
        if at is not None:
            raise BadUsage("--at applies to a job, not to an operation")
        operation = api.operation(subject)
        saved = stored(api, operation)
        if html is not None:
            _write_page(api, operation, saved, html)
    if as_json:
        print_json(dict(operation, stored_checkpoint=saved))
    if as_json or html is not None:
        return
    named = [node for listed in nodes or () for node in listed.split(",")]
    columns = shutil.get_terminal_size((100, 24)).columns
    drawing = list(Timeline(operation).draw(columns, named)) if operation.steps else []
    report.print_operation(operation, saved)
    if drawing:
        print("", *drawing, "", sep="\n")
    if operation.checkpoint and not saved:
        print(f"checkpoint {operation.checkpoint} has been removed")
    for line in (operation.error or "").splitlines():
        print(f"error: {plain(line)}")


def _write_page(
    api: "Client", operation: "LinkedOperation", saved: "StoredCheckpoint | None", file: str
) -> None:
    from ranksnap.cli import page

    logs = []
    try:
        logs = api.criu_logs(operation.id) if any(step.state == "failed" for step in operation.steps) else []
    except (Refused, Unavailable) as error:
        say(f"ranksnap: the page will lack CRIU's logs: {error}")
    data = page.render(operation, saved, logs).encode(errors="backslashreplace")
    if file == "-":
        sys.stdout.buffer.write(data)
        return
    try:
        Path(file).write_bytes(data)
    except OSError as error:
        raise Refused(f"cannot write {file!r}: {error.strerror}. Give --html another file.") from None
    say(f"Wrote {file}")


def rm(checkpoint: Annotated[str, typer.Argument(metavar="CHECKPOINT")], as_json: AsJson = False) -> None:
    """Remove a checkpoint, and free what no other one uses."""
    with session() as api:
        removed = api.remove_checkpoint(checkpoint)
    answer(as_json, removed, f"Removed checkpoint {removed.id} of job {removed.job}")
