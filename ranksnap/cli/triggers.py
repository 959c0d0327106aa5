"""The options with which `run` and `mpirun` restore and checkpoint a job by themselves."""

import signal
from typing import Annotated, NamedTuple

import typer

from ranksnap.cli import options
from ranksnap.cli.attendant import FORWARDED
from ranksnap.cli.options import seconds
from ranksnap.model.errors import BadUsage
from ranksnap.model.names import check_name, is_operation_id
from ranksnap.node.state.run_protocol import PatternRequest, WarmRequest

_WAIT_SECONDS = 300.0
_WARM_WAIT_SECONDS = 15.0
"""After that, to start cold is the better bet."""
_DAY = 86_400

Restore = Annotated[
    bool, typer.Option("--restore", help="Resume the job's newest checkpoint, or start afresh with none.")
]
From = Annotated[
    str | None,
    typer.Option("--from", metavar="JOB|CHECKPOINT", help="Start as a replica of that, or afresh with none."),
]
Warm = Annotated[str | None, typer.Option("--warm", hidden=True)]
Wait = Annotated[
    str | None,
    typer.Option("--wait", metavar="TIME", help="How long --restore or --from waits for others: 5m."),
]
CheckpointOn = Annotated[
    list[str] | None,
    typer.Option("--checkpoint-on", metavar="SIGNAL", help="On it: checkpoint, stop, exit 75. Repeatable."),
]
Every = Annotated[str | None, typer.Option("--every", metavar="TIME", help="Checkpoint this often.")]
Keep = Annotated[
    int | None,
    typer.Option("--keep", min=1, max=1000, help="Remove all but this many of the checkpoints of --every."),
]


class Triggers(NamedTuple):
    restore_wait: float | None = None
    signals: frozenset[int] = frozenset()
    every: int | None = None
    keep: int | None = None
    pattern: PatternRequest | None = None
    resumes: bool = True
    warm: WarmRequest | None = None


NONE = Triggers()


def read(
    restore: bool,
    wait: str | None,
    on: list[str] | None,
    every: str | None,
    keep: int | None,
    *,
    detach: bool,
    pattern: PatternRequest | None = None,
    warm: WarmRequest | None = None,
) -> Triggers:
    if warm and (restore or pattern or detach):
        raise BadUsage("--warm does not go with --restore, --from or --detach.")
    if wait is not None and not (restore or pattern or warm):
        raise BadUsage("--wait is for --restore or --from.")
    if keep and every is None:
        raise BadUsage("--keep is for --every.")
    if on and detach:
        raise BadUsage("--checkpoint-on needs a `run` that stays to get the signal. Leave out --detach.")
    patience = seconds(wait, "--wait") or (_WARM_WAIT_SECONDS if warm else _WAIT_SECONDS)
    if patience > _DAY:
        raise BadUsage("--wait can be at most 1d.")
    interval = seconds(every, "--every")
    if interval and not 1 <= interval <= 365 * _DAY:
        raise BadUsage("--every must be from 1s to 365d.")
    signals = frozenset(_signal(word) for text in on or () for word in text.split(","))
    waits, period = restore or pattern or warm, round(interval) if interval else None
    return Triggers(patience if waits else None, signals, period, keep, pattern, restore, warm)


def read_pattern(
    source: str | None, ports: list[str] | None, shared: list[str] | None
) -> PatternRequest | None:
    if source is None:
        if ports or shared:
            raise BadUsage("--port and --share are for --from.")
        return None
    name = source if is_operation_id(source) else check_name(source, "job or checkpoint for --from")
    return {"name": name, "ports": options.ports(ports), "shared": options.paths(shared, "--share")}


def _signal(text: str) -> signal.Signals:
    word = text.strip().upper()
    for number in FORWARDED:
        if word in (number.name, number.name.removeprefix("SIG"), str(number.value)):
            return number
    names = ", ".join(number.name.removeprefix("SIG") for number in FORWARDED)
    raise BadUsage(f"--checkpoint-on takes one of {names}, not {text[:40]!r}.")
