"""The ledger as one caller may see it. What is outside its scope looks like what does not exist.

A name can have changed hands. So a job's *tenure* begins with the first start, restore or import for an
owner within the scope that follows the last for any other. All that began before that is hidden.
"""

from collections.abc import Collection, Sequence
from contextlib import suppress
from datetime import datetime
from typing import Any

from sqlalchemy import (
    ARRAY,
    CTE,
    ColumnElement,
    Numeric,
    Table,
    Text,
    and_,
    any_,
    cast,
    exists,
    func,
    literal,
    literal_column,
    select,
    true,
)
from sqlalchemy.dialects.postgresql import JSONB

from ranksnap.ledger import rules, tables
from ranksnap.ledger.database import matching
from ranksnap.ledger.ledger import Ledger
from ranksnap.ledger.storable import term
from ranksnap.model.access import Token
from ranksnap.model.audit import Descent, EventFilter, GpuLock, Page
from ranksnap.model.errors import NotFound, Refused
from ranksnap.model.events import Event
from ranksnap.model.job import Job
from ranksnap.model.names import short
from ranksnap.model.operation import Operation
from ranksnap.model.pod import CONTAINER, user_of
from ranksnap.model.retention import JobPolicy, StoredCheckpoint
from ranksnap.model.usage import Use

_Condition = ColumnElement[bool]
_Column = ColumnElement[Any]
_ARRIVALS: _Column = literal_column(
    "('node_joined', 'job_restored', 'checkpoint_committed', 'operation_requested')"
)


def _at(document: _Column, path: str) -> _Column:
    """The path is no parameter, or the indexes on these expressions would not be used."""
    return cast(document, JSONB).op("#>>", return_type=Text)(literal_column(f"'{{{path}}}'"))


def _owner() -> _Column:
    return _at(tables.jobs.c.document, "members,0,user")


def _began(operation: _Column, position: _Column) -> _Column:
    """Where an operation was requested. With none, `position`."""
    asked = tables.operations.alias()
    requested = select(asked.c.position).where(asked.c.id == operation).correlate_except(asked)
    return func.coalesce(requested.scalar_subquery(), position)


class View:
    def __init__(self, ledger: Ledger, caller: Token) -> None:
        self._ledger = ledger
        self.caller = caller

    async def name(self, name: str, checkpoint: str | None = None) -> str:
        """The stream of the job that is meant. For a caller with no limit, there need be no such job.

        Where several owners use the name, one of its checkpoints says whose is meant.
        """
        with suppress(NotFound):
            if checkpoint and short(stream := (await self.checkpoint(checkpoint)).job) == name:
                return stream
        if job := await self._meant(name):
            return job.name
        if self.caller.limited:
            raise rules.no_job(name)
        return name

    async def new_name(self, name: str, owner: str) -> str:
        """The stream for a job that the caller is about to make."""
        if not self.caller.covers(name, owner):
            raise Refused(
                f"a job named {name}, owned by {owner}, would be outside your limits ({self.caller.limits}). "
                "Nothing was started. Choose another name."
            )
        return await self._ledger.names.of(name, owner)

    async def job(self, name: str) -> Job:
        if job := await self._meant(name):
            return await self.stream(job.name)
        raise rules.no_job(name)

    async def stream(self, name: str, at: datetime | None = None) -> Job:
        """The job under a name that `name` has given, as it is or as it was."""
        audit = self._ledger.audit
        job = await (audit.job_as_of(name, at, self._events(name)) if at else self._ledger.job(name))
        if not self.caller.covers(job.name, job.owner):
            raise rules.no_job(name)
        return job if at else (await self._without_others([job]))[0]

    async def lineage(self, name: str) -> list[Descent]:
        return await self._ledger.audit.lineage((await self.stream(name)).name, self._events(name))

    async def demand_operation(self, id: str) -> None:
        job = (await self._ledger.request(id)).job
        if not await self._which(tables.operations, [id], self._operations(job)):
            raise rules.no_operation(id)

    async def checkpoint(self, id: str) -> StoredCheckpoint:
        found = await self._ledger.checkpoint(id)
        if not await self._which(tables.checkpoints, [id], self._checkpoints(found.job)):
            raise rules.no_checkpoint(id)
        return found

    async def demand_every_checkpoint(self, job: str) -> None:
        """For retention, which acts on all that are under a name."""
        hidden = (tables.checkpoints.c.job == job) & ~self._checkpoints(job)
        if self.caller.limited and await self._ledger.rows(select(tables.checkpoints.c.id).where(hidden)):
            raise Refused(
                f"job {job} has a checkpoint from before it was yours, so its retention is an operator's."
            )

    async def jobs(self, after: str | None, limit: int, live: bool = False) -> Page[Job]:
        among = self._jobs()
        if live:
            among &= _at(tables.jobs.c.document, "state").in_(["joining", "running"])
        page = await self._ledger.jobs(after, limit, among)
        return Page(items=await self._without_others(page.items), next=page.next)

    async def operations(
        self, job: str | None, state: str | None, before: int | None, limit: int
    ) -> Page[Operation]:
        job = await self._filter(job)
        return await self._ledger.operations(job, state, before, limit, self._operations(job))

    async def checkpoints(self, job: str | None, before: int | None, limit: int) -> Page[StoredCheckpoint]:
        job = await self._filter(job)
        return await self._ledger.checkpoints(job, before, limit, self._checkpoints(job))

    async def events(self, wanted: EventFilter, after: int, limit: int) -> Page[Event]:
        job = await self._filter(wanted.job)
        return await self._ledger.audit.events(wanted.replace(job=job), after, limit, self._events(job))

    async def gpu_locks(self, job: str | None, held: bool, before: int | None, limit: int) -> Page[GpuLock]:
        job, column = await self._filter(job), tables.gpu_locks.c
        among = self._held(job, column.job, _began(column.operation, column.position))
        return await self._ledger.audit.gpu_locks(job, held, before, limit, among)

    async def policies(self, after: str | None, limit: int) -> Page[JobPolicy]:
        its_job = tables.jobs.c.job == tables.policies.c.job
        among = exists().where(its_job, self._jobs()) if self.caller.limited else true()
        return await self._ledger.retention.policies(after, limit, among)

    async def removed(self, job: str | None, checkpoints: Sequence[str]) -> dict[str, str]:
        """Those of them that were committed and no longer exist, each with its job."""
        job, column = await self._filter(job), tables.events.c
        query = matching(tables.events, stream=job, type="checkpoint_committed").where(
            column.operation == any_(literal(list(checkpoints), ARRAY(Text))),
            ~exists().where(tables.checkpoints.c.id == column.operation),
            self._events(job),
        )
        rows = await self._ledger.rows(query.with_only_columns(column.operation, column.stream))
        return {row["operation"]: row["stream"] for row in rows}

    async def uses(self, job: str | None, also: Collection[str]) -> list[Use]:
        """What the checkpoints that exist add up to, for each job that has any and for those in `also`."""
        job, jobs, saved = await self._filter(job), tables.jobs.c, tables.checkpoints.c
        sums = (func.sum(cast(_at(saved.document, f), Numeric)).label(f) for f in ("size", "stored_bytes"))
        held = (
            matching(tables.checkpoints, job=job)
            .where(self._checkpoints(job))
            .with_only_columns(saved.job, func.count().label("checkpoints"), *sums)
            .group_by(saved.job)
            .subquery()
        )
        figures = (func.coalesce(c, 0).label(c.name) for c in held.c if c.name != "job")
        query = (
            select(jobs.job, func.coalesce(_owner(), "").label("owner"), *figures)
            .outerjoin_from(tables.jobs, held, held.c.job == jobs.job)
            .where(held.c.job.is_not(None) | (jobs.job == any_(literal(list(also), ARRAY(Text)))))
        )
        return [Use.model_validate(dict(row)) for row in await self._ledger.rows(query.order_by(jobs.job))]

    async def tokens(self) -> list[Token]:
        """Those that the caller could have made."""
        return [token for token in await self._ledger.tokens.all() if self.caller.includes(token)]

    async def _meant(self, name: str) -> Job | None:
        return await self._ledger.names.meant(term(name), self._jobs())

    async def _filter(self, name: str | None) -> str | None:
        job = await self._meant(name) if name else None
        return job.name if job else name

    async def _without_others(self, jobs: Sequence[Job]) -> tuple[Job, ...]:
        """An operation of the last owner's can outlast its job, and leave a checkpoint under the name."""
        if not (self.caller.limited and jobs):
            return tuple(jobs)
        one = None if jobs[1:] else jobs[0].name
        running = await self._which(tables.operations, [j.operation for j in jobs], self._operations(one))
        saved = await self._which(tables.checkpoints, [j.checkpoint for j in jobs], self._checkpoints(one))
        return tuple(
            job.replace(
                operation=job.operation if job.operation in running else None,
                checkpoint=job.checkpoint if job.checkpoint in saved else None,
                earlier=tuple(m for m in job.earlier if self.caller.covers(job.name, m.user)),
            )
            for job in jobs
        )

    async def _which(self, table: Table, ids: Sequence[str | None], among: _Condition) -> set[str]:
        if not (named := [id for id in ids if id]):
            return set()
        return {
            row["id"]
            for row in await self._ledger.rows(select(table.c.id).where(table.c.id.in_(named), among))
        }

    def _owns(self, user: _Column) -> _Condition:
        scope, conditions = self.caller, []
        if scope.owner:
            conditions.append(user == scope.owner)
        if scope.namespace:
            conditions.append((user == user_of(scope.namespace)) | user.startswith(CONTAINER))
        return and_(true(), *conditions)

    def _jobs(self) -> _Condition:
        """What `Scope.covers` says."""
        column = tables.jobs.c
        named = (column.job.startswith(prefix, autoescape=True) for prefix in self.caller.prefixes)
        return and_(self._owns(_owner()), *named)

    def _events(self, job: str | None) -> _Condition:
        column = tables.events.c
        return self._held(job, column.stream, _began(column.operation, column.position))

    def _checkpoints(self, job: str | None) -> _Condition:
        column = tables.checkpoints.c
        return self._held(job, column.job, _began(column.id, column.position))

    def _operations(self, job: str | None) -> _Condition:
        return self._held(job, tables.operations.c.job, tables.operations.c.position)

    def _held(self, job: str | None, stream: _Column, position: _Column) -> _Condition:
        """Whether a row is within a tenure. `job` only spares the work of finding the others."""
        if not self.caller.limited:
            return true()
        tenures = self._tenures(job)
        return exists().where(tenures.c.job == stream, tenures.c.since <= position)

    def _tenures(self, job: str | None) -> CTE:
        stream = tables.jobs.c.job.collate("default")

        def arrivals(of_ours: bool) -> tuple[Any, _Condition]:
            rows = tables.events.alias()
            body = rows.c.body
            imported = func.nullif(_at(body, "owner"), "")
            # A request for a replica can begin a tenure. It ends none, since it may have been refused.
            asked = [_at(body, "request,replica,owner")] if of_ours else []
            user = func.coalesce(_at(body, "member,user"), _at(body, "members,0,user"), imported, *asked)
            whose = self._owns(user) if of_ours else ~self._owns(user)
            return rows, and_(
                rows.c.stream == stream, rows.c.type.op("IN")(_ARRIVALS), user.is_not(None), whose
            )

        theirs, foreign = arrivals(False)
        last = select(func.coalesce(func.max(theirs.c.position), 0)).where(foreign).correlate_except(theirs)
        ours, own = arrivals(True)
        first = (
            select(_began(ours.c.operation, ours.c.position))
            .where(own, ours.c.position > last.scalar_subquery())
            .order_by(ours.c.position)
            .limit(1)
            .correlate_except(ours)
        )
        query = select(stream.label("job"), first.scalar_subquery().label("since")).where(self._jobs())
        return (
            (query.where(tables.jobs.c.job == term(job)) if job else query).cte().prefix_with("MATERIALIZED")
        )
