"""`ranksnap run`: the user's handle on a job's part on one node."""

import json
import os
import shutil
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

import typer

from ranksnap.cli import options, scheduler, triggers, warm_start
from ranksnap.cli.attendant import Attendant, attend_in_background
from ranksnap.cli.options import AsJson
from ranksnap.model.errors import BadUsage, Refused, Unavailable
from ranksnap.model.names import ENTRYPOINT, MAX_NODES, check_name
from ranksnap.node.sandbox import hidden
from ranksnap.node.state.run_protocol import LaunchRequest

Job = Annotated[
    str | None,
    typer.Option("--job", metavar="JOB", help="The job's name, the same on all nodes. Slurm has a default."),
]
Detach = Annotated[bool, typer.Option("--detach", help="Return once the command has started.")]
Includes = Annotated[
    list[Path] | None,
    typer.Option("--include", metavar="PATH", help="A file or folder to save with the job. Repeatable."),
]


def run(
    command: Annotated[list[str], typer.Argument(metavar="-- CMD...")],
    job: Job = None,
    nodes: Annotated[
        int | None, typer.Option(min=1, max=MAX_NODES, help="How many nodes the job has: 1, or Slurm's.")
    ] = None,
    node_index: Annotated[
        int | None, typer.Option(min=0, help="This node's place in the job, which a restore keeps.")
    ] = None,
    include: Includes = None,
    restore: triggers.Restore = False,
    wait: triggers.Wait = None,
    checkpoint_on: triggers.CheckpointOn = None,
    every: triggers.Every = None,
    keep: triggers.Keep = None,
    detach: Detach = False,
    as_json: AsJson = False,
    source: triggers.From = None,
    port: options.Ports = None,
    share: options.Shared = None,
    warm: triggers.Warm = None,
) -> None:
    """Start a command as this node's part of a job that can be checkpointed.

    Exits with the command's code, or with 75 when the job was checkpointed and stopped.
    """
    pattern = triggers.read_pattern(source, port, share)
    warmth = None if warm is None else warm_start.read(warm)
    asked = triggers.read(
        restore, wait, checkpoint_on, every, keep, detach=detach, pattern=pattern, warm=warmth
    )
    name, size, index = scheduler.place(job, nodes, node_index)
    finish(name, launch(name, size, command, include or (), detach=detach, index=index, asked=asked), as_json)


def finish(job: str, code: int | None, as_json: bool) -> None:
    if as_json:
        print(json.dumps({"job": job, "exit_code": code, "error": None}))
    raise typer.Exit(code or 0)


def launch(
    job: str,
    size: int,
    command: Sequence[str],
    includes: Sequence[Path],
    *,
    detach: bool,
    node: str | None = None,
    index: int | None = None,
    others: Sequence[str] = (),
    asked: triggers.Triggers = triggers.NONE,
) -> int | None:
    """Returns the exit code, or None for a job that runs on detached. `node` is by default this one."""
    check_name(job, "job name")
    if command[0] != ENTRYPOINT and not shutil.which(command[0]):
        raise BadUsage(f"{command[0]!r} is not a program that can be run here.")
    if any(path.resolve() == Path("/") for path in includes):
        raise BadUsage("--include cannot be the root folder.")
    request: LaunchRequest = {
        "job": job,
        "size": size,
        "node": node,
        "detach": detach,
        "argv": [_latin(word) for word in command],
        "env": {_latin(name): _latin(value) for name, value in os.environ.items()},
        "cwd": _latin(os.getcwd()),
        "includes": [str(path.resolve()) for path in includes],
        "index": index,
        "others": others,
        "own_gpu_memory": os.environ.get("RANKSNAP_OWN_GPU_MEMORY") or None,
        "restore_wait": asked.restore_wait,
        "periodic": {"seconds": asked.every, "keep": asked.keep} if asked.every else None,
    }
    if asked.pattern:
        request |= {"pattern": asked.pattern, "resumes": asked.resumes}
    if not node and (notice := hidden.notice()):
        print(f"ranksnap: {notice}", file=sys.stderr)
    if detach and asked.restore_wait:
        attend_in_background(job, request)
        return None
    if not asked.warm:
        return Attendant(job, asked.signals).attend(request)
    request |= {"warm": asked.warm, "resumes": False}
    can_do_without = command[0] != ENTRYPOINT  # only the node can see the image's
    attendant = Attendant(job, asked.signals, agent_seconds=asked.restore_wait if can_do_without else None)
    try:
        return attendant.attend(request)
    except (Refused, Unavailable) as error:
        if attendant.has_started or not can_do_without:
            raise
        warm_start.start_alone(command, error)


def _latin(text: str) -> str:
    return os.fsencode(text).decode("latin-1")
