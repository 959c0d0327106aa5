"""Connections to PostgreSQL. This is the one place where the driver's errors are mapped."""

import asyncio
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager
from pathlib import Path
from typing import Any, TypeVar
from urllib.parse import parse_qs, urlsplit

import asyncpg
from sqlalchemy import (
    ColumnElement,
    Connection,
    Executable,
    RowMapping,
    Select,
    Table,
    exc,
    func,
    select,
    text,
    true,
)
from sqlalchemy.ext.asyncio import AsyncConnection, create_async_engine

from ranksnap import migrations
from ranksnap.ledger.storable import term
from ranksnap.model.audit import Page
from ranksnap.model.errors import BadUsage, RanksnapError, Refused, Unavailable

_CONNECT_SECONDS = 8
_TRANSACTION_SECONDS = 10
_MIGRATION_LOCK = 0x72616E6B736E6170
_SESSION = {
    "application_name": "ranksnap",
    "statement_timeout": f"{_TRANSACTION_SECONDS}s",
    # A server that freezes in mid-transaction must not keep the others from appending.
    "idle_in_transaction_session_timeout": f"{_TRANSACTION_SECONDS}s",
    # The log's locks count on each statement seeing all that was committed before it.
    "default_transaction_isolation": "read committed",
    # Values differ too much in how many events they match for one plan to suit them all.
    "plan_cache_mode": "force_custom_plan",
}
_FAULTS = (OSError, exc.DBAPIError, exc.TimeoutError, asyncpg.PostgresError, asyncpg.InterfaceError)
# SQLSTATE's classes for bad data, broken constraints, bad statements, sizes past a limit, and triggers.
_OF_THE_STATEMENT = ("21", "22", "23", "42", "54", "P0")
# These pass, once a migration has run or a grant is back: no right, no such table, no such column.
_OF_THE_SCHEMA = ("42501", "42P01", "42703")

_Item = TypeVar("_Item")
Among = ColumnElement[bool]
"""The rows that a listing may hold."""
ALL: Among = true()


class Database:
    def __init__(self, url: str) -> None:
        self._place = _place(url)
        self._engine = create_async_engine(
            "postgresql+asyncpg://",
            async_creator=lambda: asyncpg.connect(url, timeout=_CONNECT_SECONDS, server_settings=_SESSION),
            pool_pre_ping=True,
            pool_size=5,
            max_overflow=5,
        )

    @asynccontextmanager
    async def transaction(self, seconds: float = _TRANSACTION_SECONDS) -> AsyncIterator[AsyncConnection]:
        """Raises `Refused` if sending the same again would fail again, and else `Unavailable`."""
        try:
            async with asyncio.timeout(seconds), self._engine.begin() as connection:
                yield connection
        except _FAULTS as error:
            raise self._explained(error) from error

    def _explained(self, error: BaseException) -> RanksnapError:
        if isinstance(error, exc.DBAPIError) and error.orig:
            error = error.orig.__cause__ or error.orig
        state = getattr(error, "sqlstate", None) or ""
        if state.startswith(_OF_THE_STATEMENT) and state not in _OF_THE_SCHEMA:
            return Refused(
                f"PostgreSQL at {self._place} refused a statement: {_cause(error)}. "
                "If its tables were changed by hand, undo that and run `ranksnap audit rebuild`."
            )
        return Unavailable(
            f"cannot use PostgreSQL at {self._place}: {_cause(error)}. "
            "Check that it is running, and try again."
        )

    async def rows(self, query: Executable) -> Sequence[RowMapping]:
        async with self.transaction() as connection:
            return (await connection.execute(query)).mappings().all()

    async def page(
        self, query: Select[Any], limit: int, read: Callable[[RowMapping], _Item], cursor: str = "position"
    ) -> Page[_Item]:
        """One row more than the limit is asked for, which tells whether there is a next page."""
        rows = await self.rows(query.limit(limit + 1))
        more = len(rows) > limit
        return Page(items=tuple(map(read, rows[:limit])), next=str(rows[limit - 1][cursor]) if more else None)

    async def migrate(self) -> None:
        async with self.transaction(seconds=3600) as connection:
            await connection.execute(text("SET LOCAL statement_timeout = 0"))
            await connection.execute(text("SET LOCAL idle_in_transaction_session_timeout = '5min'"))
            await connection.execute(select(func.pg_advisory_xact_lock(_MIGRATION_LOCK)))
            await connection.run_sync(_upgrade)

    async def close(self) -> None:
        await self._engine.dispose()


def matching(table: Table, **equal: str | None) -> Select[Any]:
    """The rows that have these values. None matches all."""
    return select(table).where(*(table.c[name] == term(v) for name, v in equal.items() if v is not None))


def newest(table: Table, before: int | None, **equal: str | None) -> Select[Any]:
    query = matching(table, **equal).order_by(table.c.position.desc())
    return query if before is None else query.where(table.c.position < before)


def _upgrade(connection: Connection, revision: str = "head") -> None:
    from alembic import command, config, util

    settings = config.Config(attributes={"connection": connection})
    settings.set_main_option("script_location", str(Path(migrations.__file__).parent).replace("%", "%%"))
    try:
        command.upgrade(settings, revision)
    except util.CommandError as error:
        raise Refused(
            f"the database has a schema that this release does not know ({error}). Upgrade ranksnap."
        ) from error


def _place(url: str) -> str:
    """Where the URL leads, without its password."""
    try:
        parts = urlsplit(url)
    except ValueError:
        parts = urlsplit("")
    if parts.scheme not in ("postgresql", "postgres"):
        raise BadUsage("RANKSNAP_DATABASE must be a URL such as postgresql://user@host:5432/ranksnap")
    return parts.netloc.rpartition("@")[2] or parse_qs(parts.query).get("host", ["its local socket"])[0]


def _cause(error: BaseException) -> str:
    if isinstance(error, TimeoutError | exc.TimeoutError):
        return "it did not answer in time"
    if isinstance(error, ConnectionRefusedError):
        return "connection refused"
    return str(error).partition("\n")[0].rstrip(".") or type(error).__name__
