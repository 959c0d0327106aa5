"""`ranksnap run`: the user's handle on a job's part on one node."""

import json
import os
import shutil
import signal
import socket
import sys
import threading
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Annotated

import typer

from ranksnap import paths
from ranksnap.cli.options import AsJson
from ranksnap.model.errors import BadUsage, RankLost, Refused, Unavailable
from ranksnap.model.names import MAX_NODES, check_name
from ranksnap.node import wire

_FORWARDED = (signal.SIGHUP, signal.SIGINT, signal.SIGQUIT, signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2)
_ENDINGS = {
    "stopped": "was checkpointed and stopped. Go on with `ranksnap restore {job}`.",
    "killed": "was killed.",
    "lost": "was lost on this node.",
}

Job = Annotated[str, typer.Option("--job", metavar="JOB", help="The job's name, the same on all nodes.")]
Detach = Annotated[bool, typer.Option("--detach", help="Return once the command has started.")]
Includes = Annotated[
    list[Path] | None,
    typer.Option("--include", metavar="PATH", help="A file or folder to save with the job. Repeatable."),
]


def run(
    command: Annotated[list[str], typer.Argument(metavar="-- CMD...")],
    job: Job,
    nodes: Annotated[int, typer.Option(min=1, max=MAX_NODES, help="How many nodes the job has.")] = 1,
    include: Includes = None,
    detach: Detach = False,
    as_json: AsJson = False,
) -> None:
    """Start a command as this node's part of a job that can be checkpointed.

    Exits with the command's code, or with 75 when the job was checkpointed and stopped.
    """
    finish(job, launch(job, nodes, command, include or (), detach=detach), as_json)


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
) -> int | None:
    """Returns the exit code, or None for a job that runs on detached. `node` is by default this one."""
    check_name(job, "job name")
    if not shutil.which(command[0]):
        raise BadUsage(f"{command[0]!r} is not a program that can be run here.")
    if any(path.resolve() == Path("/") for path in includes):
        raise BadUsage("--include cannot be the root folder.")
    request = {
        "job": job,
        "size": size,
        "node": node,
        "detach": detach,
        "argv": [_latin(word) for word in command],
        "env": {_latin(name): _latin(value) for name, value in os.environ.items()},
        "cwd": _latin(os.getcwd()),
        "includes": [str(path.resolve()) for path in includes],
    }
    with _connect() as keeper:
        with suppress(ConnectionError):  # a refusal can come before the request is all sent
            wire.send_json(keeper, request)
        frame = wire.receive(keeper, with_fds=True)
        if frame is None:
            raise Unavailable(f"the agent went away before job {job} started. See its log.")
        started = frame.json()
        if "error" in started:
            raise Refused(started["error"])
        if started["warning"]:
            print(f"ranksnap: {started['warning']}", file=sys.stderr)
        return None if detach else _attend(job, keeper, frame.fds[0])


def _latin(text: str) -> str:
    return os.fsencode(text).decode("latin-1")


def _connect() -> socket.socket:
    try:
        return wire.connect(paths.agent_socket())
    except OSError as error:
        raise Unavailable(
            f"no agent answers at {paths.agent_socket()} ({error.strerror}). "
            "Start one with `ranksnap up` or `ranksnap agent`."
        ) from None


def _attend(job: str, keeper: socket.socket, job_input: int) -> int:
    def forward(number: int, _: object) -> None:
        with suppress(ConnectionError):
            wire.send_json(keeper, {"signal": number})

    for number in _FORWARDED:
        if signal.getsignal(number) != signal.SIG_IGN:  # as under nohup
            signal.signal(number, forward)
    signal.signal(signal.SIGTTIN, signal.SIG_IGN)  # in the background, a terminal then reads as empty
    threading.Thread(target=_feed, args=(job_input,), daemon=True).start()
    while frame := wire.receive(keeper):
        if frame.kind != wire.MESSAGE:
            with suppress(OSError):  # the job's log still gets it
                _write(frame.kind, frame.data)
        elif "exit" in (end := frame.json()):
            if ending := _ENDINGS.get(end["reason"]):
                print(f"ranksnap: job {job} {ending.format(job=job)}", file=sys.stderr)
            return int(end["exit"])
    raise RankLost(f"the keeper of job {job} died, and the job with it.")


def _feed(job_input: int) -> None:
    with suppress(OSError):
        while data := os.read(0, 1 << 16):
            _write(job_input, data)
    os.close(job_input)


def _write(fd: int, data: bytes) -> None:
    while data:
        data = data[os.write(fd, data) :]
