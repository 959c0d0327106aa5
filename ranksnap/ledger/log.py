"""The rows of the event log: how they are numbered, chained and read back."""

import hashlib
import json
import zlib
from collections.abc import Iterable, Mapping, Sequence
from datetime import UTC, datetime
from typing import Any

from pydantic import ValidationError
from sqlalchemy import RowMapping, func, select, text, union_all
from sqlalchemy.dialects.postgresql import insert
from sqlalchemy.ext.asyncio import AsyncConnection

from ranksnap.ledger.tables import EVENT_COLUMNS, events, head
from ranksnap.model.errors import Refused
from ranksnap.model.events import (
    CheckpointCommitted,
    Event,
    EventBody,
    NewEvent,
    OperationRequested,
    TokenCreated,
)

SCHEMA_VERSION = 4
"""The newest that this release reads. A defaulted field can be added without raising it."""

# An event has the oldest version that can hold it, so that older servers read all that they can.
_VERSIONS = dict.fromkeys(
    ("checkpoint_pinned", "checkpoint_unpinned", "retention_set", "cancellation_requested"), 2
) | {"checkpoint_verified": 3, "recovery_begun": 4, "recovery_finished": 4}

_STREAM_LOCKS, _END_LOCK = 1, 2


def digest(previous: str, row: Mapping[Any, Any]) -> str:
    values = [previous, *(row[column] for column in EVENT_COLUMNS)]
    encoded = json.dumps(values, separators=(",", ":"), default=_timestamp)
    return hashlib.sha256(encoded.encode()).hexdigest()


def _timestamp(time: datetime) -> str:
    return time.replace(tzinfo=time.tzinfo or UTC).astimezone(UTC).isoformat(timespec="microseconds")


def _schema_version(body: EventBody) -> int:
    if isinstance(body, OperationRequested) and body.request.kind == "verify":
        return 3
    if isinstance(body, CheckpointCommitted) and body.origin:
        return 4
    if isinstance(body, TokenCreated) and (body.limited or body.expires):
        return 4  # an older server would rebuild it with no limits
    return _VERSIONS.get(body.type, 1)


def decode(row: Mapping[Any, Any]) -> Event:
    try:
        if row["schema_version"] <= SCHEMA_VERSION:
            return Event.model_validate({**row, "job": row["stream"], "body": json.loads(row["body"])})
    except (ValidationError, json.JSONDecodeError):
        pass
    raise Refused(
        f"event {row['position']} cannot be read: it is damaged, or from a later release. "
        "Run `ranksnap audit verify`, or upgrade ranksnap."
    )


async def lock_streams(connection: AsyncConnection, streams: Iterable[str]) -> None:
    """Until the transaction ends, nobody else changes these streams or their projections."""
    keys = sorted({zlib.crc32(stream.encode()) >> 1 for stream in streams})
    await connection.execute(
        text(f"SELECT pg_advisory_xact_lock({_STREAM_LOCKS}, k) FROM unnest(CAST(:keys AS int[])) AS k"),
        {"keys": keys},
    )


async def lock_end(connection: AsyncConnection) -> RowMapping | None:
    """The newest event's position, horizon and digest.

    The lock is held until the commit, and positions are given out only under it. So their order is the
    order of the commits, there are no gaps, and a reader that has seen one has seen all before it.
    """
    await connection.execute(select(func.pg_advisory_xact_lock(_END_LOCK, 0)))
    ends = union_all(
        *(
            select(table.c.position, table.c.horizon, table.c.digest)
            .order_by(table.c.position.desc())
            .limit(1)
            for table in (head, events)
        )
    )
    found = await connection.execute(ends.order_by(ends.selected_columns.position.desc()).limit(1))
    return found.mappings().first()


async def mark_end(connection: AsyncConnection, row: Mapping[Any, Any]) -> None:
    end = {column: row[column] for column in ("position", "horizon", "digest")}
    await connection.execute(
        insert(head).values(only_row=True, **end).on_conflict_do_update(index_elements=["only_row"], set_=end)
    )


async def known_keys(connection: AsyncConnection, keys: Sequence[str]) -> set[str]:
    query = text("SELECT key FROM events WHERE key = ANY(CAST(:keys AS text[]))")
    return set(await connection.scalars(query, {"keys": keys}))


async def ever_committed(connection: AsyncConnection, checkpoints: Iterable[str]) -> set[str]:
    query = text("""
        SELECT value FROM subjects JOIN events USING (position)
        WHERE kind = 'checkpoint' AND value = ANY(CAST(:ids AS text[])) AND type = 'checkpoint_committed'
    """)
    return set(await connection.scalars(query, {"ids": list(checkpoints)}))


async def write(connection: AsyncConnection, new: Sequence[NewEvent]) -> list[int]:
    """Append the events, whose streams the caller has locked, and return their positions."""
    versions = {}
    for stream in {event.job for event in new}:
        newest = select(func.max(events.c.version)).where(events.c.stream == stream)
        versions[stream] = await connection.scalar(newest) or 0
    empty = {"position": 0, "horizon": new[0].time, "digest": ""}
    last: Mapping[Any, Any] = await lock_end(connection) or empty
    recorded = datetime.now(UTC)
    rows = []
    for event in new:
        versions[event.job] += 1
        row = {
            "position": last["position"] + 1,
            "stream": event.job,
            "version": versions[event.job],
            "key": event.key,
            "type": event.body.type,
            "schema_version": _schema_version(event.body),
            "operation": event.operation,
            "time": event.time,
            "recorded": recorded,
            "horizon": max(last["horizon"], event.time),
            "actor": event.actor,
            "trace_id": event.trace_id,
            "body": event.body.model_dump_json(),
        }
        last = row | {"digest": digest(last["digest"], row)}
        rows.append(last)
    await connection.execute(events.insert(), rows)
    await mark_end(connection, last)
    return [row["position"] for row in rows]
