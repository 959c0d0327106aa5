"""`ranksnap checkpoint`, `restore`, `verify`, `migrate`, `kill` and `cancel`."""

from typing import TYPE_CHECKING, Annotated, TypeVar

import typer

from ranksnap.cli import options
from ranksnap.cli.options import AsJson, JobName
from ranksnap.cli.session import session
from ranksnap.model.errors import BadUsage
from ranksnap.model.names import check_name, is_operation_id

if TYPE_CHECKING:
    from ranksnap.api.client import Client
    from ranksnap.api.schemas import NewRestore

_Body = TypeVar("_Body", bound="NewRestore")
_EXIT_CODES = {"succeeded": 0, "rolled_back": 1, "refused": 1, "failed": 3, "running": 3}
_NOT_REHEARSED = 4

_MaxPause = Annotated[
    str | None, typer.Option(metavar="TIME", help="Roll back if the pause would last longer, such as 30s.")
]
_Subject = Annotated[str, typer.Argument(metavar="JOB|CHECKPOINT")]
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
    wait: Annotated[
        str | None, typer.Option(metavar="TIME", help="Wait this long for a job that is joining or busy.")
    ] = None,
    key: _Key = None,
    as_json: AsJson = False,
) -> None:
    """Save a running job."""
    from ranksnap.api.schemas import LinkedOperation, NewCheckpoint
    from ranksnap.cli.patience import when_free
    from ranksnap.cli.waiting import outcome, reported

    seconds = options.seconds(wait, "--wait")
    with session() as api:
        body = NewCheckpoint(
            stop=stop,
            dry_run=dry_run,
            files_only=files_only,
            includes=options.paths(include, "--include"),
            max_pause_seconds=options.seconds(max_pause, "--max-pause"),
        )

        def conduct(key: str | None) -> LinkedOperation:
            return outcome(api, lambda: api.checkpoint(job, body, key), [])

        operation = when_free(api, job, seconds, key, conduct) if seconds else conduct(key)
        reported(api, operation, as_json)
    raise typer.Exit(_EXIT_CODES[operation.state])


def restore(
    subject: _Subject,
    node_map: Annotated[list[str] | None, _NODE_MAP] = None,
    gpu_map: _GpuMap = None,
    key: _Key = None,
    as_json: AsJson = False,
    name: Annotated[
        str | None, typer.Option("--as", metavar="NAME", help="Start a replica: a new job, beside the old.")
    ] = None,
    port: options.Ports = None,
    share: options.Shared = None,
) -> None:
    """Bring a job back from a checkpoint, or start a replica of it. A job's name means its newest."""
    from ranksnap.api.schemas import NewReplica, NewRestore
    from ranksnap.cli.waiting import see_through

    if name is None and (port or share):
        raise BadUsage("--port and --share are for a replica. Name it with --as.")
    with session() as api:
        job, body = _placed(api, NewRestore, subject, node_map, gpu_map)
        if name is None:
            operation = see_through(api, lambda: api.restore(job, body, key), as_json)
        else:
            terms = {"ports": options.ports(port), "shared": options.paths(share, "--share")}
            replica = NewReplica.model_validate(dict(body) | terms | {"name": check_name(name, "job name")})
            operation = see_through(api, lambda: api.replicate(job, replica, key), as_json)
    raise typer.Exit(_EXIT_CODES[operation.state])


def verify(
    subject: _Subject,
    node_map: Annotated[list[str] | None, _NODE_MAP] = None,
    gpu_map: _GpuMap = None,
    key: _Key = None,
    as_json: AsJson = False,
) -> None:
    """Read all of a checkpoint, check its nodes, and restore it there on trial. Nothing is started.

    A job's name means its newest, and the job may be running. Exits with 4 if nothing was found wrong,
    but a node could not try the restore.
    """
    from ranksnap.api.schemas import NewVerification
    from ranksnap.cli.waiting import see_through
    from ranksnap.model.steps import REHEARSE

    with session() as api:
        job, body = _placed(api, NewVerification, subject, node_map, gpu_map)
        operation = see_through(api, lambda: api.verify_checkpoint(job, body, key), as_json)
    untried = any((step.step, step.state) == (REHEARSE.name, "skipped") for step in operation.steps)
    raise typer.Exit(_EXIT_CODES[operation.state] or (_NOT_REHEARSED if untried else 0))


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
    from ranksnap.cli.waiting import see_through

    with session() as api:
        body = NewMigration(
            node_map=options.pairs(node_map, "--map"),
            gpu_map=options.pairs(gpu_map, "--gpu-map"),
            includes=options.paths(include, "--include"),
            max_pause_seconds=options.seconds(max_pause, "--max-pause"),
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
    from ranksnap.cli.waiting import see_through

    with session() as api:
        operation = see_through(api, lambda: api.kill(job, NewKill(force=force), key), as_json)
    raise typer.Exit(_EXIT_CODES[operation.state])


def cancel(id: Annotated[str, typer.Argument(metavar="ID")], as_json: AsJson = False) -> None:
    """Cancel an operation, and wait for its rollback. Exits with 1 if it was too late."""
    from ranksnap.cli.waiting import see_through

    with session() as api:
        operation = see_through(api, lambda: api.cancel(id), as_json)
    raise typer.Exit((_EXIT_CODES | {"succeeded": 1, "rolled_back": 0, "refused": 0})[operation.state])


def _placed(
    api: "Client", kind: type[_Body], subject: str, node_map: list[str] | None, gpu_map: list[str] | None
) -> tuple[str, _Body]:
    """The job that `subject` names or belongs to, and the request."""
    body = kind(
        checkpoint=subject if is_operation_id(subject) else None,
        node_map=options.pairs(node_map, "--map"),
        gpu_map=options.pairs(gpu_map, "--gpu-map"),
    )
    return api.stored_checkpoint(subject).job if body.checkpoint else subject, body
