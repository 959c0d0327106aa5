"""Read-only views for BI tools, in a schema of their own so that one grant covers them."""

from alembic import op

revision = "0002"
down_revision = "0001"

_LOCKS_GPUS = """
    type = 'step_completed' AND body::jsonb ->> 'step' IN ('quiesce', 'restore')
    AND body::jsonb -> 'gpus' <> '[]'
"""
# After an undo that nobody confirmed, the next preflight is the first sign that the ranks run again.
_FREES_GPUS = """(
    later.type = 'node_left'
    OR later.type = 'step_undone' AND later.body::jsonb ->> 'step' IN ('quiesce', 'fetch')
    OR later.type = 'step_completed'
        AND later.body::jsonb ->> 'step' IN ('resume', 'release', 'stop', 'preflight')
)"""

# Each view joins its table to the parsed JSON, which also keeps PostgreSQL from making it updatable.
_STATEMENTS = (
    "CREATE SCHEMA audit",
    """
    CREATE VIEW audit.events AS
    SELECT position, stream AS job, version, type, operation, time, recorded, actor, trace_id,
           CASE type WHEN 'token_created' THEN d - 'digest' ELSE d END AS body, digest
    FROM events, CAST(body AS jsonb) AS d
    """,
    """
    CREATE VIEW audit.jobs AS
    SELECT job, d.* FROM jobs, jsonb_to_record(document::jsonb)
        AS d (state text, size numeric, operation text, checkpoint text, updated timestamptz)
    """,
    """
    CREATE VIEW audit.operations AS
    SELECT id, job, state, d.kind, d.actor, d.requested, d.finished, d.checkpoint, d.pause_seconds,
           d.stored_bytes, d.error, d.trace_id,
           b.before AS bandwidth_before, b.after AS bandwidth_after, b.verdict AS bandwidth_verdict
    FROM operations,
        jsonb_to_record(document::jsonb) AS d (
            kind text, actor text, requested timestamptz, finished timestamptz, checkpoint text,
            pause_seconds float8, stored_bytes bigint, error text, trace_id text, bandwidth jsonb
        ),
        jsonb_to_record(d.bandwidth) AS b (before float8, after float8, verdict text)
    """,
    """
    CREATE VIEW audit.steps AS
    SELECT id AS operation, job, d.* FROM operations, jsonb_to_recordset(document::jsonb -> 'steps')
        AS d (step text, node text, state text, started timestamptz, seconds float8, note text)
    """,
    """
    CREATE VIEW audit.checkpoints AS
    SELECT id, job, d.* FROM checkpoints, jsonb_to_record(document::jsonb)
        AS d (created timestamptz, nodes text[], size bigint, stored_bytes bigint, digest text)
    """,
    f"CREATE INDEX events_that_lock_gpus ON events (position) WHERE {_LOCKS_GPUS}",
    f"""
    CREATE VIEW audit.gpu_locks AS
    SELECT taken.position, taken.stream AS job, taken.operation, d.node, d.gpus, d.started AS locked,
           freed.time AS released, extract(epoch FROM freed.time - d.started)::float8 AS seconds
    FROM (SELECT * FROM events WHERE {_LOCKS_GPUS}) AS taken
    CROSS JOIN jsonb_to_record(taken.body::jsonb) AS d (node text, gpus text[], started timestamptz)
    LEFT JOIN LATERAL (
        SELECT later.time FROM subjects JOIN events AS later USING (position)
        WHERE subjects.kind = 'node' AND subjects.value = d.node AND subjects.position > taken.position
            AND later.stream = taken.stream AND {_FREES_GPUS}
        ORDER BY subjects.position LIMIT 1
    ) AS freed ON true
    """,
)


def upgrade() -> None:
    for statement in _STATEMENTS:
        op.execute(statement)
