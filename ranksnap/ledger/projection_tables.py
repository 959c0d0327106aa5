"""Loads the part of the projections that some events can touch, and saves what they changed."""

from collections.abc import Iterable, Sequence
from typing import Any

from sqlalchemy import ARRAY, ColumnElement, RowMapping, Table, Text, any_, literal, select
from sqlalchemy.dialects.postgresql import insert
from sqlalchemy.ext.asyncio import AsyncConnection

from ranksnap.ledger import tables
from ranksnap.ledger.projection import Fact, Projection, Tracked, subjects
from ranksnap.ledger.storable import term
from ranksnap.model import events as ev
from ranksnap.model.access import Token
from ranksnap.model.job import Job
from ranksnap.model.operation import Checkpoint, Operation, OperationRequest


def tracked(row: RowMapping) -> Tracked:
    return Tracked(
        Operation.model_validate_json(row["document"]),
        OperationRequest.model_validate_json(row["request"]),
        row["admitted"],
        row["position"],
    )


def _among(column: ColumnElement[Any], values: Iterable[str]) -> ColumnElement[bool]:
    return column == any_(literal(list(values), ARRAY(Text)))


async def load(connection: AsyncConnection, events: Sequence[Fact]) -> Projection:
    async def rows(table: Table, *conditions: ColumnElement[bool]) -> Sequence[RowMapping]:
        return (await connection.execute(select(table).where(*conditions))).mappings().all()

    streams = {event.job for event in events}
    ids = {event.operation for event in events if event.operation}
    keepers, pruned, tokens = set(), set(), set()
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
            case ev.CheckpointRemoved():
                pruned.add(event.job)
            case ev.TokenCreated() | ev.TokenRevoked():
                tokens.add(body.name)

    state = Projection()
    for row in await rows(tables.jobs, _among(tables.jobs.c.job, streams)):
        state.jobs[row["job"]] = Job.model_validate_json(row["document"])
    column = tables.operations.c
    is_open = _among(column.job, streams) & column.admitted & (column.state == "running")
    for row in await rows(tables.operations, _among(column.id, ids) | is_open):
        state.operations[row["id"]] = tracked(row)
    if keepers:
        column = tables.departures.c
        for row in await rows(
            tables.departures, _among(column.job, streams), _among(column.keeper, map(term, keepers))
        ):
            state.departures[row["job"], row["keeper"]] = ev.NodeLeft.model_validate_json(row["document"])
    if pruned:
        found = await rows(tables.checkpoints, _among(tables.checkpoints.c.job, pruned))
        for row in sorted(found, key=lambda row: row["position"]):
            state.checkpoints[row["id"]] = Checkpoint.model_validate_json(row["document"])
    if tokens:
        for row in await rows(tables.tokens, _among(tables.tokens.c.name, tokens)):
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
            case ev.CheckpointCommitted() if kept := state.checkpoints.get(body.checkpoint.id):
                row = {"id": kept.id, "job": event.job, "position": position}
                changed[tables.checkpoints].append(row | {"document": kept.model_dump_json()})
            case ev.CheckpointRemoved():
                await connection.execute(
                    tables.checkpoints.delete().where(tables.checkpoints.c.id == body.checkpoint)
                )
            case ev.TokenRevoked():
                await connection.execute(tables.tokens.delete().where(tables.tokens.c.name == body.name))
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
