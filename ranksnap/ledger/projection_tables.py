"""Loads the part of the projections that some events can touch, and saves what they changed."""

from collections.abc import Iterable, Sequence
from typing import Any

from pydantic import TypeAdapter
from sqlalchemy import ARRAY, ColumnElement, RowMapping, Table, Text, any_, func, literal, select
from sqlalchemy.dialects.postgresql import aggregate_order_by, insert
from sqlalchemy.ext.asyncio import AsyncConnection

from ranksnap.ledger import gpu_locks, tables
from ranksnap.ledger.projection import Fact, Projection, Tracked, subjects
from ranksnap.ledger.storable import term
from ranksnap.model import events as ev
from ranksnap.model.access import Token
from ranksnap.model.job import Job
from ranksnap.model.operation import Operation, OperationRequest, StepRecord
from ranksnap.model.retention import Policy, StoredCheckpoint

_STEPS = TypeAdapter(tuple[StepRecord, ...])


def tracked(row: RowMapping) -> Tracked:
    return Tracked(
        Operation.model_validate_json(row["document"]),
        OperationRequest.model_validate_json(row["request"]),
        row["admitted"],
        row["position"],
    )


def _among(column: ColumnElement[Any], values: Iterable[str]) -> ColumnElement[bool]:
    return column == any_(literal(list(values), ARRAY(Text)))


async def _rows(connection: AsyncConnection, table: Table, **among: Iterable[str]) -> Sequence[RowMapping]:
    query = select(table).where(*(_among(table.c[name], values) for name, values in among.items()))
    return (await connection.execute(query)).mappings().all()


async def _operations(connection: AsyncConnection, jobs: set[str], ids: set[str]) -> dict[str, Tracked]:
    """Those that these jobs have in progress, and those with these ids."""
    column = tables.operations.c
    is_open = _among(column.job, jobs) & column.admitted & (column.state == "running")
    found = await connection.execute(select(tables.operations).where(_among(column.id, ids) | is_open))
    return {row["id"]: tracked(row) for row in found.mappings()}


async def with_steps(connection: AsyncConnection, operations: Sequence[Operation]) -> tuple[Operation, ...]:
    """Steps are read after their operation, so one that has ended lacks none."""
    found = {operation.id: operation for operation in operations}
    column = tables.steps.c
    joined = func.string_agg(column.document, aggregate_order_by(literal(","), column.position))
    query = select(column.operation, joined).where(_among(column.operation, found)).group_by(column.operation)
    for id, documents in await connection.execute(query):
        steps = found[id].steps + _STEPS.validate_json(f"[{documents}]")
        found[id] = found[id].replace(steps=steps)
    return tuple(found.values())


async def _add_holdings(connection: AsyncConnection, state: Projection, jobs: set[str]) -> None:
    found = await _rows(connection, tables.checkpoints, job=jobs)
    for row in sorted(found, key=lambda row: row["position"]):
        state.checkpoints[row["id"]] = StoredCheckpoint.model_validate_json(row["document"])
    for row in await _rows(connection, tables.policies, job={*jobs, ev.ACCESS_STREAM}):
        state.policies[row["job"]] = Policy.model_validate_json(row["document"])
    named = tables.subjects.c
    query = select(named.job).where(named.kind == "checkpoint", _among(named.value, state.checkpoints))
    if others := set(await connection.scalars(query.distinct())) - jobs:
        state.operations = await _operations(connection, others, ids=set()) | state.operations
        found = await _rows(connection, tables.jobs, job=others)
        state.replicas = [job for row in found if (job := Job.model_validate_json(row["document"])).live]


async def load_holdings(connection: AsyncConnection, job: str) -> Projection:
    """A job's checkpoints, the policies that can apply to it, and its operations in progress."""
    state = Projection()
    state.operations = await _operations(connection, {job}, ids=set())
    await _add_holdings(connection, state, {job})
    return state


async def load(connection: AsyncConnection, events: Sequence[Fact]) -> Projection:
    streams = {event.job for event in events}
    ids = {event.operation for event in events if event.operation}
    keepers, holders, tokens = set(), set(), set()
    for event in events:
        match body := event.body:
            case ev.OperationRequested():
                ids.add(body.request.id)
            case ev.NodeJoined():
                keepers.add(body.member.keeper)
            case ev.NodeLeft():
                keepers.add(body.keeper)
            case ev.JobRestored():
                keepers.update(member.keeper for member in body.members)
            case (
                ev.CheckpointCommitted(origin=str())
                | ev.CheckpointRemoved()
                | ev.CheckpointPinned()
                | ev.CheckpointUnpinned()
                | ev.RetentionSet()
                | ev.CheckpointVerified()
            ):
                holders.add(event.job)
            case ev.TokenCreated() | ev.TokenRevoked():
                tokens.add(body.name)

    state = Projection()
    for row in await _rows(connection, tables.jobs, job=streams):
        state.jobs[row["job"]] = Job.model_validate_json(row["document"])
    state.operations = await _operations(connection, streams, ids)
    if keepers:
        for row in await _rows(connection, tables.departures, job=streams, keeper=map(term, keepers)):
            state.departures[row["job"], row["keeper"]] = ev.NodeLeft.model_validate_json(row["document"])
    if holders:
        await _add_holdings(connection, state, holders)
    if tokens:
        for row in await _rows(connection, tables.tokens, name=tokens):
            state.tokens[row["name"]] = Token.model_validate_json(row["document"]), row["digest"]
    return state


async def save(connection: AsyncConnection, state: Projection, applied: Sequence[tuple[int, Fact]]) -> None:
    """Write the state, to which these events, at these positions, have been applied."""
    changed: dict[Table, list[dict[str, Any]]] = {table: [] for table in tables.PROJECTIONS}
    for position, event in applied:
        changed[tables.subjects] += [
            {"kind": kind, "value": value, "position": position, "job": event.job}
            for kind, value in subjects(event)
        ]
        match body := event.body:
            case ev.OperationRequested():
                state.operations[body.request.id].position = position
            case ev.StepEnded() if (owner := state.operations.get(event.operation or "")) and owner.position:
                if owner.operation.job == event.job:
                    step = StepRecord.model_validate(dict(body, state=body.type.removeprefix("step_")))
                    row = {"operation": event.operation, "position": position, "job": event.job}
                    changed[tables.steps].append(row | {"document": step.model_dump_json()})
            case ev.CheckpointCommitted() if kept := state.checkpoints.get(body.checkpoint.id):
                row = {"id": kept.id, "job": event.job, "position": position}
                changed[tables.checkpoints].append(row | {"document": kept.model_dump_json()})
            case ev.CheckpointRemoved():
                await connection.execute(
                    tables.checkpoints.delete().where(tables.checkpoints.c.id == body.checkpoint)
                )
            case ev.CheckpointPinned() | ev.CheckpointUnpinned() | ev.CheckpointVerified() if (
                kept := state.checkpoints.get(body.checkpoint)
            ):
                update = tables.checkpoints.update().where(tables.checkpoints.c.id == kept.id)
                await connection.execute(update.values(document=kept.model_dump_json()))
            case ev.RetentionSet() if policy := state.policies.get(event.job):
                changed[tables.policies].append({"job": event.job, "document": policy.model_dump_json()})
            case ev.RetentionSet():
                await connection.execute(tables.policies.delete().where(tables.policies.c.job == event.job))
            case ev.TokenRevoked():
                await connection.execute(tables.tokens.delete().where(tables.tokens.c.name == body.name))
    changed[tables.gpu_locks] = await gpu_locks.changed_rows(connection, applied)
    changed[tables.jobs] = [
        {"job": name, "document": job.model_dump_json()} for name, job in state.jobs.items()
    ]
    changed[tables.departures] = [
        {"job": job, "keeper": keeper, "document": report.model_dump_json()}
        for (job, keeper), report in state.departures.items()
    ]
    changed[tables.tokens] = [
        {"name": name, "job": ev.ACCESS_STREAM, "digest": digest, "document": token.model_dump_json()}
        for name, (token, digest) in state.tokens.items()
    ]
    # One that ended goes before its successor, or the index of open operations would see two.
    streams = {event.job for _, event in applied}
    changed[tables.operations] = [
        {
            "id": item.operation.id,
            "job": item.operation.job,
            "position": item.position,
            "state": item.operation.state,
            "admitted": item.admitted,
            "request": item.request.model_dump_json(),
            "document": item.operation.model_dump_json(),
        }
        for item in sorted(state.operations.values(), key=lambda item: item.open)
        if item.operation.job in streams
    ]
    for table, rows in changed.items():
        if rows:
            statement = insert(table)
            others = {c.name: statement.excluded[c.name] for c in table.c if not c.primary_key}
            await connection.execute(
                statement.on_conflict_do_update(constraint=table.primary_key, set_=others), rows
            )
