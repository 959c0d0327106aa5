"""Searching the log, checking that it is whole, and deriving the other tables from it again."""

from collections.abc import AsyncIterator, Collection
from datetime import datetime
from functools import partial
from typing import Any

from sqlalchemy import ColumnElement, RowMapping, Select, func, select, union
from sqlalchemy.ext.asyncio import AsyncConnection

from ranksnap.ledger import log, projection_tables, tables
from ranksnap.ledger.database import ALL, Among, Database, matching, newest
from ranksnap.ledger.overview import LIVE_JOBS, TOTALS
from ranksnap.ledger.projection import Projection
from ranksnap.ledger.storable import term
from ranksnap.ledger.tables import events
from ranksnap.model.audit import Descent, EventFilter, GpuLock, Overview, Page, Rebuilt, Verification
from ranksnap.model.errors import NotFound
from ranksnap.model.events import CheckpointCommitted, Event, JobRestored, NodeJoined, TokenCreated
from ranksnap.model.job import Job

_BATCH = 500
_MAX_FAULTS = 20
_BEFORE_ALL = -(2**63)


class Audit:
    def __init__(self, database: Database) -> None:
        self._database = database

    async def events(
        self, wanted: EventFilter, after: int = 0, limit: int = 100, among: Among = ALL
    ) -> Page[Event]:
        """Oldest first. Asking again after the last position seen never misses an event."""
        if wanted.since:
            column = events.c
            first = select(column.position).where(column.horizon >= wanted.since)
            start = await self._database.rows(first.order_by(column.horizon, column.position).limit(1))
            if not start:
                return Page(items=())
            after = max(after, start[0]["position"] - 1)
        return await self._database.page(_search(wanted, after).where(among), limit, _without_secrets)

    async def job_as_of(self, name: str, time: datetime, among: Among = ALL) -> Job:
        state = Projection()
        async for row in self._rows(events.c.stream == term(name), events.c.time <= time, among):
            state.apply(log.decode(row))
            state.operations = {id: t for id, t in state.operations.items() if t.operation.state == "running"}
        if name not in state.jobs:
            raise NotFound(f"there was no job named {term(name)} at {time.isoformat(timespec='seconds')}.")
        return state.jobs[name]

    async def lineage(self, job: str, among: Among = ALL) -> list[Descent]:
        links: list[Descent] = []
        state, parent = Projection(), None
        shaping = events.c.type.in_(["node_joined", "node_left", "checkpoint_committed", "job_restored"])
        async for row in self._rows(events.c.stream == term(job), shaping, among):
            state.apply(event := log.decode(row))
            link = partial(Descent, time=event.time, operation=event.operation, actor=event.actor)
            match body := event.body:
                case NodeJoined():
                    nodes = tuple(member.node for member in state.jobs[event.job].members)
                    if len(nodes) > 1:
                        links[-1] = links[-1].replace(nodes=nodes)
                    else:
                        links.append(link(kind="start", parent=(parent := None), nodes=nodes))
                case CheckpointCommitted(origin="recovery"):
                    made = body.checkpoint
                    place = sum(earlier.time <= made.created for earlier in links)
                    before = _descends_from(links[place - 1]) if place else None
                    found = link(kind="checkpoint", time=made.created, parent=before, nodes=made.nodes)
                    links.insert(place, found)
                    parent = _descends_from(links[-1])
                case CheckpointCommitted(origin="import"):
                    links.append(link(kind="checkpoint", parent=None, nodes=body.checkpoint.nodes))
                    parent = parent if state.jobs[event.job].live else body.checkpoint.id
                case CheckpointCommitted():
                    links.append(link(kind="checkpoint", parent=parent, nodes=body.checkpoint.nodes))
                    parent = body.checkpoint.id
                case JobRestored():
                    nodes = tuple(member.node for member in body.members)
                    parent = body.checkpoint
                    links.append(link(kind="restore", parent=parent, nodes=nodes, replica_of=body.replica_of))
        return links

    async def ever_committed(self, checkpoints: Collection[str]) -> set[str]:
        """Those of them that the log knows, removed or not."""
        async with self._database.transaction() as connection:
            return await log.ever_committed(connection, checkpoints)

    async def gpu_locks(
        self,
        job: str | None = None,
        held: bool = False,
        before: int | None = None,
        limit: int = 100,
        among: Among = ALL,
    ) -> Page[GpuLock]:
        """Newest first."""
        column = tables.gpu_locks.c
        seconds = func.date_part("epoch", column.released - column.locked).label("seconds")
        query = newest(tables.gpu_locks, before, job=job).where(among).add_columns(seconds)
        if held:
            query = query.where(column.released.is_(None))
        return await self._database.page(query, limit, lambda row: GpuLock.model_validate(dict(row)))

    async def overview(self) -> Overview:
        jobs, (totals,) = await self._database.rows(LIVE_JOBS), await self._database.rows(TOTALS)
        return Overview.model_validate({**totals, "jobs": list(map(dict, jobs))})

    async def verify(self, head: str | None = None) -> Verification:
        """Check every event against the one before it, and that the log still holds `head`."""
        ends = select(
            select(func.coalesce(func.max(events.c.position), 0)).scalar_subquery(),
            select(func.coalesce(func.max(tables.head.c.position), 0)).scalar_subquery(),
            select(tables.head.c.digest).scalar_subquery(),
        )
        async with self._database.transaction() as connection:
            end, marked_end, marked_digest = (await connection.execute(ends)).one()
        count, position, digest, anchored = 0, 0, "", head is None
        faults: list[str] = []
        async for row in self._rows(events.c.position <= end):
            if len(faults) < _MAX_FAULTS and (fault := _broken_link(position, digest, row)):
                faults.append(fault)
            count, position, digest = count + 1, row["position"], row["digest"]
            anchored = anchored or digest == head
        if end < marked_end:
            faults.append(_missing(end + 1, marked_end))
        elif end > marked_end:
            faults.append(f"the events after {marked_end} were not appended by ranksnap")
        elif end and digest != marked_digest:
            faults.append(f"event {end} is not the one that ranksnap appended")
        del faults[_MAX_FAULTS:]
        if not anchored:
            faults.append(f"no event has the digest {head}: the log was cut short or rewritten")
        return Verification(intact=not faults, events=count, head=digest or None, faults=tuple(faults))

    async def rebuild(self) -> Rebuilt:
        """One stream to a transaction: readers never see half of it, and only that job's writers wait."""
        names = union(
            select(events.c.stream), *(select(t.c.job.collate("default")) for t in tables.PROJECTIONS)
        )
        async with self._database.transaction() as connection:
            streams = list(await connection.scalars(names))
        counts = []
        for stream in streams:
            async with self._database.transaction(seconds=3600) as connection:
                counts.append(await _rebuild_stream(connection, stream))
        async with self._database.transaction() as connection:
            if end := await log.lock_end(connection):
                await log.mark_end(connection, end)
        return Rebuilt(streams=sum(map(bool, counts)), events=sum(counts))

    async def _rows(self, *conditions: ColumnElement[bool]) -> AsyncIterator[RowMapping]:
        after = _BEFORE_ALL
        while rows := await self._database.rows(_batch(after, *conditions)):
            for row in rows:
                yield row
            after = rows[-1]["position"]


def _descends_from(link: Descent) -> str | None:
    """The last checkpoint in the past of the job, just after this link."""
    return link.operation if link.kind == "checkpoint" else link.parent


def _broken_link(position: int, digest: str, row: RowMapping) -> str | None:
    """Between a row and the one before it, which had this position and digest."""
    if row["position"] > position + 1:
        return _missing(position + 1, row["position"] - 1)
    if row["digest"] != log.digest(digest, row):
        return f"event {row['position']} does not match its digest: it was altered or inserted"
    return None


def _missing(first: int, last: int) -> str:
    return f"event {first} was removed" if first == last else f"events {first} to {last} were removed"


def _batch(after: int, *conditions: ColumnElement[bool]) -> Select[Any]:
    query = select(events).where(events.c.position > after, *conditions)
    return query.order_by(events.c.position).limit(_BATCH)


async def _rebuild_stream(connection: AsyncConnection, stream: str) -> int:
    await log.lock_streams(connection, [stream])
    for table in tables.PROJECTIONS:
        await connection.execute(table.delete().where(table.c.job == stream))
    return await replay(connection, stream)


async def replay(connection: AsyncConnection, stream: str) -> int:
    """Derives a stream's projections, of which there are none, and counts its events."""
    count = after = 0
    while rows := (await connection.execute(_batch(after, events.c.stream == stream))).mappings().all():
        batch = [log.decode(row) for row in rows]
        state = await projection_tables.load(connection, batch)
        for event in batch:
            state.apply(event)
        await projection_tables.save(connection, state, [(event.position, event) for event in batch])
        count, after = count + len(batch), batch[-1].position
    return count


def _search(wanted: EventFilter, after: int) -> Select[Any]:
    equal = {"stream": wanted.job, "operation": wanted.operation, "actor": wanted.actor, "type": wanted.type}
    query = matching(events, **equal).where(events.c.position > after).order_by(events.c.position)
    for kind in ("checkpoint", "node", "gpu", "outcome"):
        if (value := getattr(wanted, kind)) is not None:
            named = tables.subjects.alias()
            query = query.join(named, named.c.position == events.c.position).where(
                named.c.kind == kind, named.c.value == term(value), named.c.position > after
            )
    if wanted.since:
        query = query.where(events.c.time >= wanted.since)
    if wanted.until:
        query = query.where(events.c.time < wanted.until)
    return query


def _without_secrets(row: RowMapping) -> Event:
    event = log.decode(row)
    if isinstance(event.body, TokenCreated):
        return event.replace(body=event.body.replace(digest=""))
    return event
