"""Retention policies and pins, which are events like any other, and the removals that they call for."""

from datetime import UTC, datetime

from sqlalchemy import RowMapping, select, text

from ranksnap.ledger import projection_tables, rules, tables
from ranksnap.ledger.database import ALL, Among, Database
from ranksnap.ledger.projection import Projection
from ranksnap.ledger.storable import term
from ranksnap.ledger.writer import Writer
from ranksnap.model import events as ev
from ranksnap.model.audit import Page
from ranksnap.model.errors import NotFound, Refused
from ranksnap.model.operation import Checkpoint
from ranksnap.model.retention import Expiry, JobPolicy, Plan, Policy, StoredCheckpoint, fates

# Only spares a plan for each of the jobs that cannot have too many.
_MORE_THAN_THE_LAST = text("""
    SELECT job FROM (SELECT job, count(*) AS held FROM checkpoints GROUP BY job) AS jobs,
    LATERAL (
        SELECT document::jsonb AS policy FROM policies WHERE policies.job IN (jobs.job, :default)
        ORDER BY policies.job = :default LIMIT 1
    ) AS applying
    WHERE coalesce(policy ->> 'keep_last', policy ->> 'keep_seconds') IS NOT NULL
        AND held > coalesce((policy ->> 'keep_last')::integer, 1)
        AND now() - make_interval(secs => coalesce((policy ->> 'keep_seconds')::float8, 0)) >= (
            SELECT min((document::jsonb ->> 'created')::timestamptz) FROM checkpoints WHERE job = jobs.job
        )
    ORDER BY job
""").bindparams(default=ev.ACCESS_STREAM)
# Nodes join only when a job starts afresh, never when it is restored. A replica starts with a restore.
_PERIODIC_SINCE_START = text("""
    SELECT id FROM checkpoints JOIN operations USING (id)
    WHERE checkpoints.job = :job AND request::jsonb ->> 'trigger' = 'schedule'
        AND checkpoints.position > (
            SELECT max(position) FROM events WHERE stream = :job AND CASE type
                WHEN 'job_restored' THEN body::jsonb ->> 'replica_of' IS NOT NULL ELSE type = 'node_joined'
            END
        )
""")


class Retention:
    def __init__(self, database: Database, writer: Writer) -> None:
        self._database = database
        self._writer = writer

    async def set(
        self, job: str | None, policy: Policy | None, actor: str, trace_id: str | None = None
    ) -> None:
        """With no job, the default. With no policy, the job's own is taken away."""

        def changes_something(state: Projection, event: ev.NewEvent) -> None:
            if policy is None and event.job not in state.policies:
                raise NotFound(
                    f"job {job} has no policy of its own. `ranksnap retention ls` lists those that do."
                )

        event = ev.NewEvent.now(job or ev.ACCESS_STREAM, ev.RetentionSet(policy=policy), actor, trace_id)
        await self._writer.record([event], changes_something)

    async def policies(
        self, after: str | None = None, limit: int = 100, among: Among = ALL
    ) -> Page[JobPolicy]:
        """Those of single jobs, by name."""
        column = tables.policies.c
        query = select(tables.policies).where(column.job > term(after or ""), column.job != ev.ACCESS_STREAM)
        return await self._database.page(
            query.where(among).order_by(column.job), limit, _job_policy, cursor="job"
        )

    async def default(self) -> Policy:
        query = select(tables.policies.c.document).where(tables.policies.c.job == ev.ACCESS_STREAM)
        async with self._database.transaction() as connection:
            return Policy.model_validate_json(await connection.scalar(query) or "{}")

    async def pin(
        self, checkpoint: Checkpoint, label: str | None, actor: str, trace_id: str | None = None
    ) -> StoredCheckpoint:
        """With no label, not even an empty one, the pin is taken away."""

        def exists(state: Projection, _: ev.NewEvent) -> None:
            if checkpoint.id not in state.checkpoints:
                raise rules.no_checkpoint(checkpoint.id)

        body: ev.EventBody = (
            ev.CheckpointUnpinned(checkpoint=checkpoint.id)
            if label is None
            else ev.CheckpointPinned(checkpoint=checkpoint.id, label=label)
        )
        state = await self._writer.record([ev.NewEvent.now(checkpoint.job, body, actor, trace_id)], exists)
        return state.checkpoints[checkpoint.id]

    async def jobs_with_surplus(self) -> list[str]:
        """Those with a checkpoint that their policy no longer keeps."""
        candidates = await self._database.rows(_MORE_THAN_THE_LAST)
        return [row["job"] for row in candidates if (await self.plan(row["job"]))[0].due]

    async def plan(self, job: str, keep_periodic: int | None = None) -> tuple[Plan, list[StoredCheckpoint]]:
        """What the ledger alone says, and the checkpoints, newest first. It has no survivor yet.

        With `keep_periodic` it is that of `run --keep`, in place of the job's policy.
        """
        async with self._database.transaction() as connection:
            state = await projection_tables.load_holdings(connection, term(job))
            policy, covered = state.policy(job), set(state.checkpoints)
            if keep_periodic:
                policy = Policy(keep_last=keep_periodic)
                covered = set(await connection.scalars(_PERIODIC_SINCE_START, {"job": term(job)}))
        newest_first = state.newest_first(job)
        in_use = {checkpoint for checkpoint in covered if state.user_of(job, checkpoint)}
        found = fates(newest_first, policy, covered, in_use, datetime.now(UTC), state.replicated())
        return Plan(job=job, policy=policy, fates=tuple(found)), newest_first

    async def expire(self, expiry: Expiry) -> None:
        """All or none, and only if what the plan counted on still holds, with the job's stream locked."""
        order = expiry.order

        def plan_still_holds(state: Projection, event: ev.NewEvent) -> None:
            for survivor in filter(None, (expiry.survivor, expiry.rehearsed_survivor)):
                if survivor not in state.checkpoints:
                    raise Refused(f"checkpoint {survivor}, which was to stay, has been removed.")
            if state.policy(order.job) != expiry.policy:
                raise Refused(f"the retention policy of job {order.job} has changed.")
            rules.checkpoint_is_unused(state, event)

        bodies = (ev.CheckpointRemoved(checkpoint=id, policy=expiry.policy) for id in expiry.checkpoints)
        events = [ev.NewEvent.now(order.job, body, order.actor, order.trace_id) for body in bodies]
        await self._writer.record(events, plan_still_holds)


def _job_policy(row: RowMapping) -> JobPolicy:
    return JobPolicy(job=row["job"], policy=Policy.model_validate_json(row["document"]))
