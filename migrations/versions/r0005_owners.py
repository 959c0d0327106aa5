"""Finding jobs by their owners and short names, and marking the dry runs that were recorded before."""

from alembic import op

revision = "0005"
down_revision = "0004"

# Earlier releases carried out any other kind, whatever its request said.
_DRY_RUN = """
    coalesce((request::jsonb ->> 'dry_run')::boolean, false)
    AND request::jsonb ->> 'kind' IN ('checkpoint', 'migrate')
"""
_STATEMENTS = (
    "CREATE INDEX jobs_by_owner ON jobs ((document::jsonb #>> '{members,0,user}'))",
    "CREATE INDEX jobs_by_short_name ON jobs (split_part(job, '@', 1))",
    """
    CREATE INDEX events_that_name_owners ON events (stream, position)
    WHERE type IN ('node_joined', 'job_restored', 'checkpoint_committed', 'operation_requested')
    """,
    f"""UPDATE operations SET document = (document::jsonb || '{{"dry_run": true}}')::text WHERE {_DRY_RUN}""",
    """
    CREATE OR REPLACE VIEW audit.jobs AS
    SELECT job, d.*, document::jsonb #>> '{members,0,user}' AS owner
    FROM jobs, jsonb_to_record(document::jsonb)
        AS d (state text, size numeric, operation text, checkpoint text, updated timestamptz)
    """,
    f"""
    CREATE OR REPLACE VIEW audit.operations AS
    SELECT id, job, state, d.kind, d.actor, d.requested, d.finished, d.checkpoint, d.pause_seconds,
           d.stored_bytes, d.error, d.trace_id,
           b.before AS bandwidth_before, b.after AS bandwidth_after, b.verdict AS bandwidth_verdict,
           d.rehearsed, {_DRY_RUN} AS dry_run
    FROM operations,
        jsonb_to_record(document::jsonb) AS d (
            kind text, actor text, requested timestamptz, finished timestamptz, checkpoint text,
            pause_seconds float8, stored_bytes bigint, error text, trace_id text, bandwidth jsonb,
            rehearsed boolean
        ),
        jsonb_to_record(d.bandwidth) AS b (before float8, after float8, verdict text)
    """,
)


def upgrade() -> None:
    for statement in _STATEMENTS:
        op.execute(statement)
