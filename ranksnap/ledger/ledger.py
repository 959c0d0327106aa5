"""Recording what happens to jobs, and reading their state."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import TypeVar

from sqlalchemy import RowMapping, Table, select

from ranksnap.ledger import gaps, projection_tables, rules, tables
from ranksnap.ledger.audit import Audit
from ranksnap.ledger.database import ALL, Among, Database, newest
from ranksnap.ledger.mending import Mending
from ranksnap.ledger.names import Names
from ranksnap.ledger.retention import Retention
from ranksnap.ledger.storable import term
from ranksnap.ledger.tokens import Tokens
from ranksnap.ledger.warm import WarmKeys
from ranksnap.ledger.writer import Listener, Writer
from ranksnap.model import restart
from ranksnap.model.audit import Page
from ranksnap.model.errors import NotFound, Refused
from ranksnap.model.events import CheckpointCommitted, NewEvent, OperationFinished, OperationRequested
from ranksnap.model.job import Job
from ranksnap.model.operation import Checkpoint, Kind, Operation, OperationRequest
from ranksnap.model.retention import Origin, StoredCheckpoint

_Item = TypeVar("_Item", Job, Operation, StoredCheckpoint)


class Ledger:
    """Every call can be repeated, and raises `Unavailable` within seconds if PostgreSQL is not there."""

    def __init__(self, url: str, listener: Listener | None = None) -> None:
        self._database = Database(url)
        self._writer = Writer(self._database, listener)
        self.audit = Audit(self._database)
        self.mending = Mending(self._database)
        self.names = Names(self._database)
        self.rows = self._database.rows
        self.tokens = Tokens(self._database, self._writer)
        self.warm = WarmKeys(self._database)
        self.retention = Retention(self._database, self._writer)

    async def migrate(self) -> None:
        await self._database.migrate()

    async def close(self) -> None:
        await self._database.close()

    async def append(self, events: Sequence[NewEvent]) -> None:
        """All or none. A key seen before is skipped, and so is a second end of a member or an operation."""
        if events:
            await self._writer.record(events)

    async def append_surely(self, events: Sequence[NewEvent]) -> None:
        """For an operation's events: one that PostgreSQL refuses leaves a mark, and the others go in."""
        honest = [await self._owning_up(event) for event in events]
        try:
            await self.append(honest)
        except Refused as refusal:
            if len(events) == 1:
                await self.append([gaps.mark(honest[0], refusal)])
                return
            for event in events:
                with suppress(Refused):  # its mark too, which the server's log tells of
                    await self.append_surely([event])

    async def _owning_up(self, event: NewEvent) -> NewEvent:
        if isinstance(event.body, OperationFinished):
            with suppress(NotFound):
                return gaps.own_up(event, await self.operation(event.operation or ""))
        return event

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

    async def adopt(
        self, checkpoint: Checkpoint, owner: str, origin: Origin, actor: str, trace_id: str | None = None
    ) -> StoredCheckpoint:
        """Record a checkpoint that is in the store, and that no operation will record. Its job may be new."""
        id = checkpoint.id
        if not await self.audit.ever_committed([id]):
            body = CheckpointCommitted(checkpoint=checkpoint, origin=origin, owner=owner)
            event = NewEvent.now(checkpoint.job, body, actor, trace_id)
            await self._writer.record(
                [event.replace(key=f"{id}/found", operation=id)], rules.name_is_the_owners
            )
        with suppress(NotFound):
            if (stored := await self.checkpoint(id)).digest == checkpoint.digest:
                return stored
        raise Refused(f"the id {id} belongs to another checkpoint, or to one that was removed.")

    async def remove_checkpoint(self, event: NewEvent) -> None:
        await self._writer.record([event], rules.checkpoint_is_unused)

    async def job(self, name: str) -> Job:
        if row := await self._row(tables.jobs, name):
            return Job.model_validate_json(row["document"])
        raise rules.no_job(term(name))

    async def operation(self, id: str) -> Operation:
        row = await self._operation_row(id)
        (operation,) = await self._with_steps([Operation.model_validate_json(row["document"])])
        return operation

    async def admitted(self, id: str) -> bool:
        """False if another operation had its job."""
        return projection_tables.tracked(await self._operation_row(id)).admitted

    async def request(self, id: str) -> OperationRequest:
        return projection_tables.tracked(await self._operation_row(id)).request

    async def checkpoint(self, id: str) -> StoredCheckpoint:
        if row := await self._row(tables.checkpoints, id):
            return StoredCheckpoint.model_validate_json(row["document"])
        raise rules.no_checkpoint(term(id))

    async def checkpoint_for(self, job: Job, kind: Kind, asked: str | None) -> Checkpoint:
        """The one that a restore or a verify of this job reads."""
        return restart.owned(job, await self.checkpoint(restart.wanted(job, kind, asked)))

    async def open_operations(self) -> list[Operation]:
        """Without their steps."""
        column = tables.operations.c
        query = select(column.document).where(column.state == "running").order_by(column.position)
        return [Operation.model_validate_json(row["document"]) for row in await self._database.rows(query)]

    async def jobs(self, after: str | None = None, limit: int = 100, among: Among = ALL) -> Page[Job]:
        """By name."""
        query = select(tables.jobs).where(tables.jobs.c.job > term(after or "")).order_by(tables.jobs.c.job)
        return await self._database.page(query.where(among), limit, _document(Job), cursor="job")

    async def operations(
        self,
        job: str | None = None,
        state: str | None = None,
        before: int | None = None,
        limit: int = 100,
        among: Among = ALL,
    ) -> Page[Operation]:
        """Newest first."""
        query = newest(tables.operations, before, job=job, state=state).where(among)
        page = await self._database.page(query, limit, _document(Operation))
        return Page(items=await self._with_steps(page.items), next=page.next)

    async def checkpoints(
        self, job: str | None = None, before: int | None = None, limit: int = 100, among: Among = ALL
    ) -> Page[StoredCheckpoint]:
        """Those that still exist, newest first."""
        query = newest(tables.checkpoints, before, job=job).where(among)
        return await self._database.page(query, limit, _document(StoredCheckpoint))

    async def _with_steps(self, operations: Sequence[Operation]) -> tuple[Operation, ...]:
        async with self._database.transaction() as connection:
            return await projection_tables.with_steps(connection, operations)

    async def _operation_row(self, id: str) -> RowMapping:
        if row := await self._row(tables.operations, id):
            return row
        raise rules.no_operation(term(id))

    async def _row(self, table: Table, key: str) -> RowMapping | None:
        (column,) = table.primary_key
        return next(iter(await self._database.rows(select(table).where(column == term(key)))), None)


def _document(kind: type[_Item]) -> Callable[[RowMapping], _Item]:
    return lambda row: kind.model_validate_json(row["document"])
