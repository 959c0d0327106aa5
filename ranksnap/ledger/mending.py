"""Reading the log for its copy in the store, and putting back the events that it has lost.

A log that has taken events since the loss has forked from its copy. The state of a job follows from the order
of its events, so the lost ones go back where they were, and the newer ones move behind them. Rows are chained
again with all else unchanged, which gives the lost ones their old positions and digests.
"""

import heapq
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from operator import itemgetter
from typing import Any

from sqlalchemy import ARRAY, BigInteger, Text, any_, func, literal, select, text
from sqlalchemy.ext.asyncio import AsyncConnection

from ranksnap.ledger import audit, log, projection_tables, tables
from ranksnap.ledger.database import Database
from ranksnap.ledger.tables import events
from ranksnap.model import events as ev
from ranksnap.model.errors import Refused
from ranksnap.model.job import Job
from ranksnap.model.operation import Checkpoint
from ranksnap.model.recovery import LogRow, Mark, Piece

Row = dict[str, Any]

_BATCH = 500
_DAY = 86_400
_ACCOUNTED_FOR = text("""
    SELECT id FROM checkpoints WHERE id = ANY(CAST(:ids AS text[]))
    UNION
    SELECT id FROM operations WHERE id = ANY(CAST(:ids AS text[])) AND state = ANY(CAST(:states AS text[]))
""")


@dataclass(frozen=True)
class Standing:
    """What the recoveries so far have left in force."""

    unfinished: bool = False
    fence: int = 0
    ignored: frozenset[str] = frozenset()


class Mending:
    def __init__(self, database: Database) -> None:
        self._database = database

    @staticmethod
    def is_chained(piece: Piece) -> bool:
        position, digest = piece.start
        for row in piece.rows:
            if row.position != position + 1 or row.digest != log.digest(digest, dict(row)):
                return False
            position, digest = row.position, row.digest
        return True

    async def end(self) -> Mark | None:
        query = select(events.c.position, events.c.digest).order_by(events.c.position.desc()).limit(1)
        return next((Mark(**row) for row in await self._database.rows(query)), None)

    async def marks(self, positions: Iterable[int]) -> set[Mark]:
        async with self._database.transaction() as connection:
            return await _marks(connection, positions)

    async def untroubled_since(self, mark: Mark) -> bool:
        """Whether the log still has that event, and no operation has failed after it."""
        named = tables.subjects.c
        failed = select(named.position).where(named.kind == "outcome", named.value == "failed")
        if await self._database.rows(failed.where(named.position > mark.position).limit(1)):
            return False
        return mark in await self.marks([mark.position])

    async def piece(self, after: int, last: int) -> Piece:
        query = select(events).where(events.c.position.between(after, last)).order_by(events.c.position)
        rows = [LogRow(**row) for row in await self._database.rows(query)]
        previous = rows.pop(0).digest if rows and rows[0].position == after else ""
        if not (len(rows) == last - after and self.is_chained(piece := Piece(previous=previous, rows=rows))):
            raise Refused(
                f"the log is damaged between events {after} and {last}. Run `ranksnap audit verify`."
            )
        return piece

    async def lacking(self, piece: Piece) -> list[LogRow]:
        async with self._database.transaction() as connection:
            known = await log.known_keys(connection, [row.key for row in piece.rows])
        return [row for row in piece.rows if row.key not in known]

    async def unaccounted(self, checkpoints: Collection[str], *, running: bool = False) -> set[str]:
        """Those that the log has neither committed nor given up. With `running`, also those in the making."""
        states = ["rolled_back", "refused", *([] if running else ["running"])]
        async with self._database.transaction() as connection:
            known = await connection.scalars(_ACCOUNTED_FOR, {"ids": list(checkpoints), "states": states})
            rest = set(checkpoints).difference(known)
            return rest - await log.ever_committed(connection, rest) if rest else rest

    async def live_jobs(self) -> list[Job]:
        live = text("document::jsonb ->> 'state' IN ('joining', 'running')")
        rows = await self._database.rows(select(tables.jobs).where(live).order_by(tables.jobs.c.job))
        return [Job.model_validate_json(row["document"]) for row in rows]

    async def checkpoints(self) -> list[Checkpoint]:
        rows = await self._database.rows(select(tables.checkpoints.c.document))
        return [Checkpoint.model_validate_json(row["document"]) for row in rows]

    async def standing(self) -> Standing:
        query = select(events).where(events.c.type.in_(["recovery_begun", "recovery_finished"]))
        found = Standing()
        for row in await self._database.rows(query.order_by(events.c.position)):
            match body := log.decode(row).body:
                case ev.RecoveryBegun():
                    found = Standing(True, found.fence, found.ignored.union(body.ignored))
                case ev.RecoveryFinished():
                    found = Standing(False, max(found.fence, body.fence), found.ignored)
        return found

    async def merge(
        self, branches: Sequence[Iterable[Piece]], begun: ev.NewEvent, revoked: Collection[str] = ()
    ) -> None:
        """All or nothing. A branch is read twice. `revoked` are the digests of tokens that must not work."""
        assert isinstance(begun.body, ev.RecoveryBegun)
        async with self._database.transaction(seconds=_DAY) as connection:
            # Every writer reads this table before any other, so its lock stands in for those of the streams.
            await connection.execute(text("LOCK TABLE events IN ACCESS EXCLUSIVE MODE"))
            await connection.execute(text("SET LOCAL statement_timeout = 0"))
            await connection.execute(text("SET LOCAL idle_in_transaction_session_timeout = '1min'"))
            counts = await _splice(connection, branches) if branches else {}
            live = select(tables.tokens.c.name).where(tables.tokens.c.digest.in_(revoked))
            revocations = (ev.TokenRevoked(name=name) for name in await connection.scalars(live))
            new = [begun.replace(body=begun.body.replace(**counts))]
            new += (ev.NewEvent.now(ev.ACCESS_STREAM, body, begun.actor) for body in revocations)
            state = await projection_tables.load(connection, new)
            for event in new:
                state.apply(event)
            positions = await log.write(connection, new)
            await projection_tables.save(connection, state, list(zip(positions, new, strict=True)))


async def _marks(connection: AsyncConnection, positions: Iterable[int]) -> set[Mark]:
    wanted = events.c.position == any_(literal(list(positions), ARRAY(BigInteger)))
    found = await connection.execute(select(events.c.position, events.c.digest).where(wanted))
    return {Mark(*row) for row in found}


async def _fork(connection: AsyncConnection, first: Piece) -> int:
    """The last position that the log shares with a branch. Where a piece is missing, time has to tell."""
    marks = {first.start, *(Mark(row.position, row.digest) for row in first.rows)}
    if shared := marks & ({Mark(0, "")} | await _marks(connection, (mark.position for mark in marks))):
        return max(shared).position
    earlier = select(func.max(events.c.position)).where(events.c.recorded <= first.rows[0].recorded)
    return await connection.scalar(earlier) or 0


async def _splice(connection: AsyncConnection, branches: Sequence[Iterable[Piece]]) -> dict[str, object]:
    fork = min([await _fork(connection, next(iter(branch))) for branch in branches])
    query = select(events).where(events.c.position >= fork).order_by(events.c.position)
    own = [dict(row) for row in (await connection.execute(query)).mappings()]
    chain = _Chain(connection, own.pop(0) if fork else None)
    if own:
        await _take_out(connection, Piece(previous=chain.digest, rows=[LogRow(**row) for row in own]), fork)
    lost = ((dict(row) for piece in branch for row in piece.rows) for branch in branches)
    rows: Iterator[Row] = heapq.merge(own, *lost, key=itemgetter("recorded"))
    while batch := list(islice(rows, _BATCH)):
        await chain.extend(batch)
    # All of the old rows go first, since some are keyed by a position that another stream now has.
    streams = sorted({*chain.streams, *(row["stream"] for row in own)})
    touched = any_(literal(streams, ARRAY(Text)))
    for table in tables.PROJECTIONS:
        await connection.execute(table.delete().where(table.c.job == touched))
    for stream in streams:
        await audit.replay(connection, stream)
    former = {Mark(row["position"], row["digest"]) for row in own}
    moved = len(former - await _marks(connection, (mark.position for mark in former)))
    added = chain.position - fork - len(own)
    return {"events": added, "moved": moved, "former_head": own[-1]["digest"] if moved else None}


async def _take_out(connection: AsyncConnection, tail: Piece, fork: int) -> None:
    if tail.start.position != fork or not Mending.is_chained(tail):  # new digests would hide it
        raise Refused(
            f"the ledger's own events after {fork} are damaged, so nothing was recovered. "
            "See `ranksnap audit verify`, and recover into an empty database."
        )
    await connection.execute(text("ALTER TABLE events DISABLE TRIGGER append_only"))
    await connection.execute(events.delete().where(events.c.position > fork))
    await connection.execute(text("ALTER TABLE events ENABLE TRIGGER append_only"))


class _Chain:
    def __init__(self, connection: AsyncConnection, last: Row | None) -> None:
        self._connection = connection
        self._versions: dict[str, int] = {}
        self._committed: set[str] = set()
        self._horizon = last["horizon"] if last else None
        self.position: int = last["position"] if last else 0
        self.digest: str = last["digest"] if last else ""

    @property
    def streams(self) -> Collection[str]:
        return self._versions.keys()

    async def extend(self, batch: Sequence[Row]) -> None:
        """An event that both logs have stands where it came first."""
        seen = await log.known_keys(self._connection, [row["key"] for row in batch])
        rows = []
        for row in batch:
            if row["key"] not in seen:
                seen.add(row["key"])
                rows.append(await self._linked(self._once(row)))
        if rows:
            await self._connection.execute(events.insert(), rows)
            await log.mark_end(self._connection, rows[-1])

    def _once(self, row: Row) -> Row:
        """Each log may have found a checkpoint by itself. A second commit would undo its pin or removal."""
        if row["type"] != "checkpoint_committed":
            return row
        body = log.decode(row).body
        assert isinstance(body, ev.CheckpointCommitted)
        if body.checkpoint.id not in self._committed:
            self._committed.add(body.checkpoint.id)
            return row
        note = f"checkpoint {body.checkpoint.id} was recorded again while the ledger lacked it"
        mark = ev.StepEnded(
            type="step_skipped", step="record", node=None, started=row["time"], seconds=0, note=note
        )
        return row | {"type": mark.type, "schema_version": 1, "body": mark.model_dump_json()}

    async def _linked(self, row: Row) -> Row:
        if (stream := row["stream"]) not in self._versions:
            newest = select(func.max(events.c.version)).where(events.c.stream == stream)
            self._versions[stream] = await self._connection.scalar(newest) or 0
        self._versions[stream] += 1
        self.position += 1
        self._horizon = max(self._horizon or row["time"], row["time"])
        row = row | {"position": self.position, "version": self._versions[stream], "horizon": self._horizon}
        self.digest = log.digest(self.digest, row)
        return row | {"digest": self.digest}
