"""Recording what happens to jobs, and reading their state."""

from collections.abc import Sequence

from sqlalchemy import RowMapping, Table, select

from ranksnap.ledger import projection_tables, rules, tables
from ranksnap.ledger.audit import Audit
from ranksnap.ledger.database import Database
from ranksnap.ledger.paging import page
from ranksnap.ledger.retention import Retention
from ranksnap.ledger.storable import term
from ranksnap.ledger.tokens import Tokens
from ranksnap.ledger.writer import Listener, Writer
from ranksnap.model.audit import Page
from ranksnap.model.errors import NotFound, Refused
from ranksnap.model.events import NewEvent, OperationRequested
from ranksnap.model.job import Job
from ranksnap.model.operation import Operation, OperationRequest
from ranksnap.model.retention import StoredCheckpoint


class Ledger:
    """Every call can be repeated, and raises `Unavailable` within seconds if PostgreSQL is not there."""

    def __init__(self, url: str, listener: Listener | None = None) -> None:
        self._database = Database(url)
        self._writer = Writer(self._database, listener)
        self.audit = Audit(self._database)
        self.tokens = Tokens(self._database, self._writer)
        self.retention = Retention(self._database, self._writer)

    async def migrate(self) -> None:
        await self._database.migrate()

    async def close(self) -> None:
        await self._database.close()

    async def append(self, events: Sequence[NewEvent]) -> None:
        """All or none. A key seen before is skipped, and so is a second end of a member or an operation."""
        if events:
            await self._writer.record(events)

    async def admit(self, event: NewEvent) -> int:
        """Record a request, and return its position: a fencing token. On a busy job it ends as refused."""
        assert isinstance(event.body, OperationRequested)
        asked = event.body.request.id
        state = await self._writer.record([event], rules.one_operation_at_a_time)
        tracked = state.operations.get(asked)
        if tracked is None or tracked.operation.job != event.job:
            raise Refused(f"the id {asked} belongs to another operation. Choose a new one.")
        if not tracked.admitted:
            raise Refused(tracked.operation.error or f"job {event.job} was busy")
        return tracked.position

    async def join(self, event: NewEvent) -> None:
        """Join the copy that is still gathering, or start a fresh one if none lives."""
        await self._writer.record([event], rules.one_copy_at_a_time)

    async def remove_checkpoint(self, event: NewEvent) -> None:
        await self._writer.record([event], rules.checkpoint_is_unused)

    async def job(self, name: str) -> Job:
        if row := await self._row(tables.jobs, name):
            return Job.model_validate_json(row["document"])
        raise NotFound(f"there is no job named {term(name)}. `ranksnap ls` lists the jobs.")

    async def operation(self, id: str) -> Operation:
        (operation,) = (await self._with_steps([await self._operation_row(id)])).values()
        return operation

    async def request(self, id: str) -> OperationRequest:
        return projection_tables.tracked(await self._operation_row(id)).request

    async def checkpoint(self, id: str) -> StoredCheckpoint:
        if row := await self._row(tables.checkpoints, id):
            return StoredCheckpoint.model_validate_json(row["document"])
        raise rules.no_checkpoint(term(id))

    async def open_operations(self) -> list[Operation]:
        """Without their steps."""
        column = tables.operations.c
        query = select(column.document).where(column.state == "running").order_by(column.position)
        async with self._database.transaction() as connection:
            return [Operation.model_validate_json(document) for document in await connection.scalars(query)]

    async def jobs(self, after: str | None = None, limit: int = 100) -> Page[Job]:
        """By name."""
        query = select(tables.jobs).where(tables.jobs.c.job > term(after or "")).order_by(tables.jobs.c.job)
        async with self._database.transaction() as connection:
            rows = (await connection.execute(query.limit(limit + 1))).mappings().all()
        return page(rows, limit, lambda row: Job.model_validate_json(row["document"]), cursor="job")

    async def operations(
        self, job: str | None = None, state: str | None = None, before: int | None = None, limit: int = 100
    ) -> Page[Operation]:
        """Newest first."""
        rows = await self._newest(tables.operations, {"job": job, "state": state}, before, limit)
        whole = await self._with_steps(rows[:limit])
        return page(rows, limit, lambda row: whole[row["id"]])

    async def checkpoints(
        self, job: str | None = None, before: int | None = None, limit: int = 100
    ) -> Page[StoredCheckpoint]:
        """Those that still exist, newest first."""
        rows = await self._newest(tables.checkpoints, {"job": job}, before, limit)
        return page(rows, limit, lambda row: StoredCheckpoint.model_validate_json(row["document"]))

    async def _with_steps(self, rows: Sequence[RowMapping]) -> dict[str, Operation]:
        async with self._database.transaction() as connection:
            return await projection_tables.with_steps(connection, rows)

    async def _operation_row(self, id: str) -> RowMapping:
        if row := await self._row(tables.operations, id):
            return row
        raise NotFound(f"there is no operation {term(id)}. `ranksnap ls --operations` lists them.")

    async def _row(self, table: Table, key: str) -> RowMapping | None:
        (column,) = table.primary_key
        async with self._database.transaction() as connection:
            return (await connection.execute(select(table).where(column == term(key)))).mappings().first()

    async def _newest(
        self, table: Table, equal: dict[str, str | None], before: int | None, limit: int
    ) -> Sequence[RowMapping]:
        query = (
            select(table.c.id, table.c.position, table.c.document)
            .order_by(table.c.position.desc())
            .limit(limit + 1)
        )
        query = query.where(*(table.c[name] == term(v) for name, v in equal.items() if v is not None))
        if before is not None:
            query = query.where(table.c.position < before)
        async with self._database.transaction() as connection:
            return (await connection.execute(query)).mappings().all()
