"""How operations and jobs read on a terminal."""

from collections.abc import Iterable, Iterator

from ranksnap.api.schemas import LinkedOperation
from ranksnap.cli.output import Row, Table, cell, plain, size
from ranksnap.model.bandwidth import Bandwidth, Figure
from ranksnap.model.job import Job
from ranksnap.model.operation import Operation, StepRecord
from ranksnap.model.retention import Policy, StoredCheckpoint


def words(state: str) -> str:
    return state.replace("_", " ")


def step_rows(steps: Iterable[StepRecord]) -> Iterator[Row]:
    """One row for all the nodes on which a step ended alike, with the time of the slowest."""
    groups: dict[tuple[str, str], list[StepRecord]] = {}
    for step in steps:
        groups.setdefault((step.step, step.state), []).append(step)
    for (name, state), group in groups.items():
        slowest = max(group, key=lambda step: step.seconds)
        nodes = sorted({step.node or "server" for step in group})
        where = ", ".join(nodes) if len(nodes) <= 4 else f"{len(nodes)} nodes, slowest {slowest.node}"
        note = next((step.note for step in (slowest, *group) if step.note), "")
        yield name, words(state), f"{slowest.seconds:6.2f} s", where, note.partition("\n")[0]


def rates(figure: Bandwidth | Figure) -> str:
    before, after = ("-" if rate is None else f"{size(rate)}/s" for rate in (figure.before, figure.after))
    ratio = "" if figure.ratio is None else f" ({figure.ratio:.2f}x{_interval(figure)})"
    return f"{before} before, {after} after{ratio}"


def _interval(figure: Bandwidth | Figure) -> str:
    if figure.low is None:  # an earlier release gave none
        return ""
    upper = "or more" if figure.high is None else f"to {figure.high:.2f}"
    return f", 95% interval {figure.low:.2f} {upper}"


def rules(policy: Policy) -> str:
    parts = [f"the last {policy.keep_last}"] if policy.keep_last else []
    if seconds := policy.keep_seconds:
        units = {"d": 86_400, "h": 3600, "m": 60}
        unit = next((unit for unit in units if seconds % units[unit] == 0), "s")
        parts.append(f"all for {seconds / units.get(unit, 1):.10g}{unit}")
    return f"keep {', and '.join(parts) or 'all'}"


def rehearsal(operation: Operation, saved: StoredCheckpoint | None) -> str | None:
    """Whether the operation rehearsed its checkpoint. None if it neither made nor verified one."""
    if operation.rehearsed is None:
        return None
    if operation.rehearsed:
        return "yes"
    if saved and saved.files_only:
        return "no: it holds no process"
    if saved and saved.rehearsed:
        return "not by this operation, but by another"
    return "no, so it is not known to restore"


def print_operation(operation: LinkedOperation, saved: StoredCheckpoint | None) -> None:
    outcome = words(operation.state)
    if operation.finished:
        outcome += f" in {(operation.finished - operation.requested).total_seconds():.2f} s"
    print(f"{operation.title} {operation.id} of job {operation.job}: {outcome}")
    Table(indent="  ").print(step_rows(operation.steps))
    Table().print(_facts(operation, saved))


def _facts(operation: LinkedOperation, saved: StoredCheckpoint | None) -> Iterator[Row]:
    if operation.dry_run:
        yield "dry run:", "it only checked. Nothing was saved, and the job was not paused"
    if operation.checkpoint:
        yield "checkpoint:", operation.checkpoint
    if operation.pause_seconds is not None:
        yield "pause:", f"{operation.pause_seconds:.2f} s"
    if saved:
        new = f", {size(operation.stored_bytes)} new in the store" if saved.id == operation.id else ""
        yield "size:", size(saved.size) + new + ("; files only" if saved.files_only else "")
        if pin := saved.pin:
            yield "pinned:", f"{cell(pin.time)} by {pin.actor}" + (f": {pin.label}" if pin.label else "")
    if said := rehearsal(operation, saved):
        yield "rehearsed:", said
    yield from _bandwidth(operation)
    yield from (("warning:", warning) for warning in operation.warnings)
    yield "requested:", f"{cell(operation.requested)} by {operation.actor}"
    if operation.trace_id:
        yield "trace:", operation.trace_id
    if operation.temporal_ui:
        yield "Temporal UI:", operation.temporal_ui


def _bandwidth(operation: Operation) -> Iterator[Row]:
    bandwidth = operation.bandwidth
    if bandwidth.basis:
        yield "bandwidth:", f"{rates(bandwidth)}: {bandwidth.verdict}"
    elif operation.checkpoint and operation.state == "succeeded" and operation.kind != "verify":
        yield "bandwidth:", bandwidth.verdict
    for label, figure in (("  job's traffic", bandwidth.traffic), ("  probe", bandwidth.probe)):
        if figure.before is not None or figure.after is not None:
            transport = figure.samples_after.transport or figure.samples_before.transport
            yield label, rates(figure) + (f" over {transport.upper()}" if transport else "")
    yield from (("  note", note) for note in bandwidth.notes)


def print_job(job: Job) -> None:
    print(plain(f"job {job.name}: {job.state}, {len(job.live)} of {job.size} nodes live"))
    rows = ((m.node, m.user or None, m.left or "live", m.exit_code) for m in job.members if m.node)
    Table(("NODE", "USER", "STATE", "EXIT CODE"), indent="  ").print(rows)
    Table().print([("operation:", job.operation), ("checkpoint:", job.checkpoint), ("changed:", job.updated)])
    if job.source:
        ports = ((m.node, ", ".join(f"{old} is {new}" for old, new in m.ports.items())) for m in job.live)
        origin = ("replica of:", f"{job.source.job}, from {job.source.checkpoint}")
        Table().print([origin, *((f"ports on {node}:", listed) for node, listed in ports if listed)])
