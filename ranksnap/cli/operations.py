"""`ranksnap checkpoint`, `restore`, `migrate`, `kill` and `cancel`."""

from typing import Annotated

import typer

from ranksnap.cli import options
from ranksnap.cli.options import AsJson, JobName

_EXIT_CODES = {"succeeded": 0, "rolled_back": 1, "refused": 1, "failed": 3, "running": 3}

_MaxPause = Annotated[
    str | None, typer.Option(metavar="TIME", help="Roll back if the pause would last longer, such as 30s.")
]
_NODE_MAP = typer.Option("--map", metavar="OLD=NEW,...", help="Put a node's ranks on another node.")
_GpuMap = Annotated[list[str] | None, typer.Option(metavar="OLD=NEW,...", help="The same for GPUs, by UUID.")]
_Includes = Annotated[
    list[str] | None,
    typer.Option("--include", metavar="PATH", help="Also save this file or folder of the job's. Repeatable."),
]
_Key = Annotated[
    str | None,
    typer.Option("--idempotency-key", metavar="KEY", help="A repeat with this key gives the same operation."),
]


def checkpoint(
    job: JobName,
    stop: Annotated[bool, typer.Option("--stop", help="End the job once the checkpoint exists.")] = False,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only check that it could be done.")] = False,
    files_only: Annotated[
        bool, typer.Option("--files-only", help="Save only its --include files. A restore starts it afresh.")
    ] = False,
    include: _Includes = None,
    max_pause: _MaxPause = None,
    key: _Key = None,
    as_json: AsJson = False,
) -> None:
    """Save a running job."""
    from ranksnap.api.schemas import NewCheckpoint
    from ranksnap.cli.session import session
    from ranksnap.cli.waiting import see_through

    with session("checkpoint") as api:
        body = NewCheckpoint(
            stop=stop,
            dry_run=dry_run,
            files_only=files_only,
            includes=options.paths(include, "--include"),
            max_pause_seconds=_pause(max_pause),
        )
        operation = see_through(api, lambda: api.checkpoint(job, body, key), as_json)
    raise typer.Exit(_EXIT_CODES[operation.state])


def restore(
    subject: Annotated[str, typer.Argument(metavar="JOB|CHECKPOINT")],
    node_map: Annotated[list[str] | None, _NODE_MAP] = None,
    gpu_map: _GpuMap = None,
    key: _Key = None,
    as_json: AsJson = False,
) -> None:
    """Bring a job back from a checkpoint. A job's name means its newest."""
    from ranksnap.api.schemas import NewRestore
    from ranksnap.cli.session import session
    from ranksnap.cli.waiting import see_through
    from ranksnap.model.ids import is_operation_id

    with session("restore") as api:
        body = NewRestore(
            checkpoint=subject if is_operation_id(subject) else None,
            node_map=options.pairs(node_map, "--map"),
            gpu_map=options.pairs(gpu_map, "--gpu-map"),
        )
        job = api.stored_checkpoint(subject).job if body.checkpoint else subject
        operation = see_through(api, lambda: api.restore(job, body, key), as_json)
    raise typer.Exit(_EXIT_CODES[operation.state])


def migrate(
    job: JobName,
    node_map: Annotated[list[str], _NODE_MAP],
    gpu_map: _GpuMap = None,
    include: _Includes = None,
    max_pause: _MaxPause = None,
    key: _Key = None,
    as_json: AsJson = False,
) -> None:
    """Move a running job to other nodes. They are checked before anything stops."""
    from ranksnap.api.schemas import NewMigration
    from ranksnap.cli.session import session
    from ranksnap.cli.waiting import see_through

    with session("migrate") as api:
        body = NewMigration(
            node_map=options.pairs(node_map, "--map"),
            gpu_map=options.pairs(gpu_map, "--gpu-map"),
            includes=options.paths(include, "--include"),
            max_pause_seconds=_pause(max_pause),
        )
        operation = see_through(api, lambda: api.migrate(job, body, key), as_json)
    raise typer.Exit(_EXIT_CODES[operation.state])


def kill(
    job: JobName,
    force: Annotated[
        bool, typer.Option("--force", help="Take it that the job is gone from nodes that do not answer.")
    ] = False,
    key: _Key = None,
    as_json: AsJson = False,
) -> None:
    """End a job on all its nodes. Its checkpoints stay."""
    from ranksnap.api.schemas import NewKill
    from ranksnap.cli.session import session
    from ranksnap.cli.waiting import see_through

    with session("kill") as api:
        operation = see_through(api, lambda: api.kill(job, NewKill(force=force), key), as_json)
    raise typer.Exit(_EXIT_CODES[operation.state])


def cancel(id: Annotated[str, typer.Argument(metavar="ID")], as_json: AsJson = False) -> None:
    """Cancel an operation, and wait for its rollback. Exits with 1 if it was too late."""
    from ranksnap.cli.session import session
    from ranksnap.cli.waiting import see_through

    with session("cancel") as api:
        operation = see_through(api, lambda: api.cancel(id), as_json)
    raise typer.Exit((_EXIT_CODES | {"succeeded": 1, "rolled_back": 0, "refused": 0})[operation.state])


def _pause(text: str | None) -> float | None:
    return None if text is None else options.seconds(text, "--max-pause")
