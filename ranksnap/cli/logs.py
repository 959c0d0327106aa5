"""`ranksnap logs`."""

import json
import sys
import time
from collections.abc import Iterator
from typing import TYPE_CHECKING, Annotated

import typer

from ranksnap.cli.options import AsJson
from ranksnap.cli.output import print_json, say
from ranksnap.cli.session import Outage, session
from ranksnap.model.errors import BadUsage, Unavailable
from ranksnap.model.names import is_operation_id

if TYPE_CHECKING:
    from ranksnap.api.client import Client
    from ranksnap.model.job import NodeLog

_REST_SECONDS, _LONGEST_REST_SECONDS = 1.0, 5.0
_NODES_A_SECOND = 8
"""Each look asks every node, so a large job is looked at less often."""


def logs(
    subject: Annotated[str, typer.Argument(metavar="JOB|ID")],
    follow: Annotated[
        bool, typer.Option("--follow", "-f", help="Keep printing, across moves, until the job ends.")
    ] = False,
    as_json: AsJson = False,
) -> None:
    """Print what a job has written, node by node; or CRIU's logs of an operation's failed steps."""
    if follow and is_operation_id(subject):
        raise BadUsage("--follow needs a job's name. CRIU's logs do not grow, so leave it out for those.")
    with session() as api:
        if follow:
            raise typer.Exit(_follow(api, subject, as_json))
        found = api.criu_logs(subject) if is_operation_id(subject) else api.logs(subject)
    if not found and is_operation_id(subject):
        say(f"No dump, rehearsal or restore failed in {subject}, so no log of CRIU's was kept.")
    if as_json:
        print_json(found)
    for log in found:
        if not as_json:
            say(f"==> {log.node} <==")
            _write(log)
        if log.error:
            say(f"ranksnap: no log from {log.node}: {log.error}")
    raise typer.Exit(1 if found and all(log.error for log in found) else 0)


def _write(log: "NodeLog") -> None:
    sys.stdout.buffer.write(log.text.encode(errors="replace"))
    sys.stdout.flush()


def _follow(api: "Client", job: str, as_json: bool) -> int:
    shown = None
    troubles: dict[str, str | None] = {}
    for log in _growth(api, job):
        if log.error and log.error == troubles.get(log.node) and not log.text:
            continue
        troubles[log.node] = log.error
        if log.error:
            say(f"ranksnap: the log of job {job} on {log.node}: {log.error}")
        if as_json:
            print(json.dumps(log.model_dump()), flush=True)
        elif log.text:
            if shown != (shown := log.node):
                say(f"==> {log.node} <==")
            _write(log)
    return 1 if troubles and all(troubles.values()) and not shown else 0


def _growth(api: "Client", job: str) -> Iterator["NodeLog"]:
    found = api.job(job)
    # By its address, in case another owner takes up the same name meanwhile.
    tail, outage, rest = api.log_tail(found.address), Outage(), _REST_SECONDS
    yield from tail.logs
    while not tail.ended:
        time.sleep(max(rest, found.size / _NODES_A_SECOND))
        try:
            tail = api.log_tail(found.address, tail.after)
        except Unavailable as error:
            if not outage.endure(error):
                raise
            continue
        outage.end()
        yield from tail.logs
        rest = _REST_SECONDS if tail.logs else min(1.3 * rest, _LONGEST_REST_SECONDS)
