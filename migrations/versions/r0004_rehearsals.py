"""Whether a checkpoint was rehearsed, and a verify that runs beside its job's other operation."""

from alembic import op

revision = "0004"
down_revision = "0003"

_STATEMENTS = (
    "DROP INDEX one_open_operation",
    """
    CREATE UNIQUE INDEX one_open_operation ON operations (job, (request::jsonb ->> 'kind' = 'verify'))
    WHERE admitted AND state = 'running'
    """,
    # As a rebuild would have it: no earlier release rehearsed.
    """
    UPDATE operations SET document = (document::jsonb || '{"rehearsed": false}')::text
    WHERE id IN (SELECT operation FROM events WHERE type = 'checkpoint_committed')
    """,
    """
    CREATE OR REPLACE VIEW audit.checkpoints AS
    SELECT id, job, d.created, d.nodes, d.size, d.stored_bytes, d.digest,
           d.pin ->> 'actor' AS pinned_by, d.pin ->> 'label' AS pin_label,
           coalesce(d.rehearsed, false) AS rehearsed
    FROM checkpoints, jsonb_to_record(document::jsonb) AS d (
        created timestamptz, nodes text[], size bigint, stored_bytes bigint, digest text, pin jsonb,
        rehearsed boolean
    )
    """,
    """
    CREATE OR REPLACE VIEW audit.operations AS
    SELECT id, job, state, d.kind, d.actor, d.requested, d.finished, d.checkpoint, d.pause_seconds,
           d.stored_bytes, d.error, d.trace_id,
           b.before AS bandwidth_before, b.after AS bandwidth_after, b.verdict AS bandwidth_verdict,
           d.rehearsed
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
