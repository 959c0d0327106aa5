"""Recording what happens to jobs, and reading their state."""

from collections.abc import Sequence

from sqlalchemy import RowMapping, Table, select

from ranksnap.ledger import projection_tables, rules, tables
from ranksnap.ledger.audit import Audit
from ranksnap.ledger.database import Database
from ranksnap.ledger.paging import page
from ranksnap.ledger.storable import term
from ranksnap.ledger.tokens import Tokens
from ranksnap.ledger.writer import record
from ranksnap.model.audit import Page
from ranksnap.model.errors import NotFound, Refused
from ranksnap.model.events import NewEvent, OperationRequested
from ranksnap.model.job import Job
from ranksnap.model.operation import Checkpoint, Operation, OperationRequest


class Ledger:
    """Every call can be repeated, and raises `Unavailable` within seconds if PostgreSQL is not there."""

    def __init__(self, url: str) -> None:
        self._database = Database(url)
        self.audit = Audit(self._database)
        self.tokens = Tokens(self._database)

    async def migrate(self) -> None:
        await self._database.migrate()

    async def close(self) -> None:
        await self._database.close()

    async def append(self, events: Sequence[NewEvent]) -> None:
        """All or none. A key seen before is skipped, and so is a second end of a member or an operation."""
        if events:
            await record(self._database, events)

    async def admit(self, event: NewEvent) -> int:
        """Record a request, and return its position: a fencing token. On a busy job it ends as refused."""
        assert isinstance(event.body, OperationRequested)
        asked = event.body.request.id
        state = await record(self._database, [event], rules.one_operation_at_a_time)
        tracked = state.operations.get(asked)
        if tracked is None or tracked.operation.job != event.job:
            raise Refused(f"the id {asked} belongs to another operation. Choose a new one.")
        if not tracked.admitted:
            raise Refused(tracked.operation.error or f"job {event.job} was busy")
        return tracked.position

    async def join(self, event: NewEvent) -> None:
        """Join the copy that is still gathering, or start a fresh one if none lives."""
        await record(self._database, [event], rules.one_copy_at_a_time)

    async def remove_checkpoint(self, event: NewEvent) -> None:
        await record(self._database, [event], rules.checkpoint_is_unused)

    async def job(self, name: str) -> Job:
        if row := await self._row(tables.jobs, name):
            return Job.model_validate_json(row["document"])
        raise NotFound(f"there is no job named {term(name)}. `ranksnap ls` lists the jobs.")

    async def operation(self, id: str) -> Operation:
        return Operation.model_validate_json((await self._operation_row(id))["document"])

    async def request(self, id: str) -> OperationRequest:
        return projection_tables.tracked(await self._operation_row(id)).request

    async def checkpoint(self, id: str) -> Checkpoint:
        if row := await self._row(tables.checkpoints, id):
            return Checkpoint.model_validate_json(row["document"])
        raise rules.no_checkpoint(term(id))

    async def open_operations(self) -> list[Operation]:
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
        return page(rows, limit, lambda row: Operation.model_validate_json(row["document"]))

    async def checkpoints(
        self, job: str | None = None, before: int | None = None, limit: int = 100
    ) -> Page[Checkpoint]:
        """Those that still exist, newest first."""
        rows = await self._newest(tables.checkpoints, {"job": job}, before, limit)
        return page(rows, limit, lambda row: Checkpoint.model_validate_json(row["document"]))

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
        query = select(table.c.position, table.c.document).order_by(table.c.position.desc()).limit(limit + 1)
        query = query.where(*(table.c[name] == term(v) for name, v in equal.items() if v is not None))
        if before is not None:
            query = query.where(table.c.position < before)
        async with self._database.transaction() as connection:
            return (await connection.execute(query)).mappings().all()
