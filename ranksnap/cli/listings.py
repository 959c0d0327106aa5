"""The audit's answers as a table, JSON or CSV, printed as they arrive."""

import itertools
import json
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Generic, Literal, TypeVar

import typer

from ranksnap.api.client import Client
from ranksnap.cli import report
from ranksnap.cli.output import Row, Table, print_csv, say, size
from ranksnap.cli.session import Outage
from ranksnap.model import events as ev
from ranksnap.model.audit import Descent, EventFilter, GpuLock
from ranksnap.model.errors import BadUsage, RanksnapError, Unavailable
from ranksnap.model.operation import Operation
from ranksnap.model.record import Record

_Item = TypeVar("_Item", bound=Record)
_Form = Literal["table", "csv", "json", "json lines"]
_BATCH = 200
_FOLLOW_SECONDS = 0.5


def form(as_json: bool, as_csv: bool, endless: bool = False) -> _Form:
    if as_json and as_csv:
        raise BadUsage("choose one of --json and --csv")
    return "csv" if as_csv else "table" if not as_json else "json lines" if endless else "json"


def batches(items: Iterator[_Item], limit: int | None) -> Iterator[Sequence[_Item]]:
    items = itertools.islice(items, limit)
    while batch := list(itertools.islice(items, _BATCH)):
        yield batch


def event_batches(
    api: Client, wanted: EventFilter, after: int, limit: int | None, follow: bool
) -> Iterator[Sequence[ev.Event]]:
    outage, reached = Outage(), False
    while True:
        try:
            for batch in batches(api.events(wanted, after), limit):
                yield batch
                after, limit = batch[-1].position, limit and limit - len(batch)
        except Unavailable as error:
            if not (reached and outage.endure(error)):
                raise
            continue
        if not follow or limit == 0:
            return
        reached = True
        outage.end()
        time.sleep(_FOLLOW_SECONDS)


@dataclass(frozen=True)
class _Listing(Generic[_Item]):
    header: Sequence[str]
    row: Callable[[_Item], Row]

    def print(self, source: Iterable[Sequence[_Item]], form: _Form) -> None:
        # Nothing is printed before the first answer, so that an early failure stands alone.
        source = iter(source)
        source = itertools.chain([next(source, ())], source)
        if form == "json":
            _print_json_list(itertools.chain.from_iterable(source))
            return
        table = Table([name.upper().replace("_", " ") for name in self.header])
        if form == "csv":
            print_csv([self.header])
        for batch in source:
            if form == "json lines":
                sys.stdout.writelines(f"{_json(item)}\n" for item in batch)
            else:
                (print_csv if form == "csv" else table.print)(map(self.row, batch))
            sys.stdout.flush()


def _json(item: Record) -> str:
    return json.dumps(item.model_dump(mode="json"))


def _print_json_list(items: Iterator[Record]) -> None:
    sys.stdout.write("[")
    try:
        for number, item in enumerate(items):
            sys.stdout.write(f"{',' if number else ''}\n{_json(item)}")
    except RanksnapError as error:
        say(f"ranksnap: the list is incomplete: {error}")
        raise typer.Exit(1) from None
    finally:
        sys.stdout.write("\n]\n")


def _summary(body: ev.EventBody) -> str:
    match body:
        case ev.NodeJoined():
            return f"{body.member.node} runs {body.program}, as one of {body.size}"
        case ev.NodeLeft():
            return f"{body.node} {body.reason}" + (
                "" if body.exit_code is None else f", code {body.exit_code}"
            )
        case ev.OperationRequested():
            asked = body.request.model_dump(
                exclude_defaults=True,
                exclude={"id", "kind", "job", "actor", "trace_id", "owner", "visitor_groups"},
            )
            return " ".join([body.request.title, *(f"{name}={json.dumps(v)}" for name, v in asked.items())])
        case ev.CancellationRequested():
            return ""
        case ev.StepEnded():
            note = f": {body.note}" if body.note else ""
            return f"{body.step} on {body.node or 'server'}, {body.seconds:.2f} s{note}"
        case ev.CheckpointCommitted():
            made = body.checkpoint
            origin = f", by {body.origin}, for {body.owner}" if body.origin else ""
            return f"{made.id}, {size(made.size)}, {_rehearsed(made.rehearsed)}{origin}"
        case ev.CheckpointVerified():
            return f"{body.checkpoint} on {', '.join(body.nodes)}, {_rehearsed(body.rehearsed)}"
        case ev.CheckpointRemoved():
            return body.checkpoint + (
                f", by the policy to {report.rules(body.policy)}" if body.policy else ""
            )
        case ev.CheckpointPinned():
            return body.checkpoint + (f": {body.label}" if body.label else "")
        case ev.CheckpointUnpinned():
            return body.checkpoint
        case ev.RetentionSet():
            return report.rules(body.policy) if body.policy else "follow the default"
        case ev.JobRestored():
            original = f", as a replica of {body.replica_of}" if body.replica_of else ""
            return f"{body.checkpoint} on {', '.join(member.node for member in body.members)}{original}"
        case ev.BandwidthMeasured():
            return f"{report.rates(body.bandwidth)}: {body.bandwidth.verdict}"
        case ev.OperationFinished():
            return body.outcome + " (dry run)" * body.dry_run + (f": {body.error}" if body.error else "")
        case ev.TokenCreated():
            until = f"until {body.expires.isoformat(timespec='seconds')}" if body.expires else ""
            return ", ".join(filter(None, [body.name, body.role, body.limits, until]))
        case ev.TokenRevoked():
            return body.name
        case ev.RequestDenied():
            return f"{body.status} for {body.method} {body.path} from {body.client}: {body.reason}"
        case ev.RecoveryBegun():
            told = (("trusted", body.trusted), ("ignored", body.ignored))
            counts = f"{body.events} events came back, and {body.moved} were moved behind them"
            return "; ".join([counts, *(f"{how} {', '.join(names)}" for how, names in told if names)])
        case ev.RecoveryFinished():
            return f"{body.checkpoints} checkpoints and {body.jobs} running jobs came back"


def _rehearsed(was: bool) -> str:
    return "rehearsed" if was else "not rehearsed"


def _rollback(operation: Operation) -> Row:
    failed = next((step for step in operation.steps if step.state == "failed"), None)
    where = (failed.step, failed.node) if failed else (None, None)
    return operation.requested, operation.job, operation.id, operation.title, *where, operation.error


def _descent(link: Descent) -> Row:
    kind = f"replica of {link.replica_of}" if link.replica_of else link.kind
    return link.time, kind, link.operation, link.parent, link.actor, " ".join(link.nodes)


def _bandwidth(operation: Operation) -> Row:
    measured = operation.bandwidth
    before, after = (None if rate is None else rate / 2**20 for rate in (measured.before, measured.after))
    return operation.requested, operation.job, operation.id, before, after, measured.ratio, measured.verdict


EVENTS = _Listing[ev.Event](
    ("position", "time", "job", "operation", "actor", "type", "detail"),
    lambda e: (e.position, e.time, e.job, e.operation, e.actor, e.type, _summary(e.body)),
)
LOCKS = _Listing[GpuLock](
    ("locked", "released", "seconds", "job", "operation", "node", "gpus"),
    lambda k: (k.locked, k.released, k.seconds, k.job, k.operation, k.node, " ".join(k.gpus)),
)
LINEAGE = _Listing[Descent](
    ("time", "kind", "operation", "parent", "actor", "nodes"),
    _descent,
)
ROLLBACKS = _Listing[Operation](("requested", "job", "operation", "kind", "step", "node", "error"), _rollback)
BANDWIDTH = _Listing[Operation](
    ("requested", "job", "operation", "before_mib/s", "after_mib/s", "ratio", "verdict"), _bandwidth
)
