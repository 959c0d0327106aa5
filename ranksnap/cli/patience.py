"""Starting an operation on a job that is still joining or busy, once it no longer is."""

import itertools
import time
from collections.abc import Callable

from ranksnap.api.client import Client
from ranksnap.api.schemas import LinkedOperation
from ranksnap.cli.output import say
from ranksnap.model.errors import NotFound, Refused

_REST_SECONDS, _LONGEST_REST_SECONDS = 0.25, 3.0


def when_free(
    api: Client, job: str, seconds: float, key: str | None, conduct: Callable[[str | None], LinkedOperation]
) -> LinkedOperation:
    """`conduct` starts the operation with the idempotency key that it is given, and waits for it."""
    deadline = time.monotonic() + seconds
    for turn in itertools.count():
        _await_freedom(api, job, seconds, deadline)
        # Another can get in first, and a key then stands for that refusal. A repeat takes the same turns.
        operation = conduct(f"{key}/{turn}" if key and turn else key)
        if not operation.busy or time.monotonic() >= deadline:
            break
    return operation


def _await_freedom(api: Client, job: str, seconds: float, deadline: float) -> None:
    told, rest = None, _REST_SECONDS
    while obstacle := _obstacle(api, job):
        if (left := deadline - time.monotonic()) <= 0:
            raise Refused(
                f"{obstacle}, and {seconds:g} s of --wait are over. The job was not touched. "
                f"See `ranksnap show {job}`, or wait longer."
            )
        if obstacle != told:
            say(f"{(told := obstacle)}. Waiting.")
        time.sleep(min(rest, left))
        rest = min(1.2 * rest, _LONGEST_REST_SECONDS)


def _obstacle(api: Client, name: str) -> str | None:
    """Only what can pass by itself. The server refuses the rest."""
    try:
        job = api.job(name)
    except NotFound:
        return f"there is no job named {name} yet"
    if job.operation:
        return f"job {job.name} is busy with {job.operation}"
    if job.state == "joining":
        return f"only {len(job.members)} of the {job.size} nodes of job {job.name} have joined"
    return None
