"""Retention policies and pins. GPU locks and steps get tables, so that their number slows nothing down."""

from alembic import op

revision = "0003"
down_revision = "0002"

_STATEMENTS = (
    'CREATE TABLE policies (job text COLLATE "C" PRIMARY KEY, document text NOT NULL)',
    """
    CREATE VIEW audit.retention AS
    SELECT nullif(job, '@access') AS job, d.* FROM policies, jsonb_to_record(document::jsonb)
        AS d (keep_last integer, keep_seconds float8)
    """,
    """
    CREATE OR REPLACE VIEW audit.checkpoints AS
    SELECT id, job, d.created, d.nodes, d.size, d.stored_bytes, d.digest,
           d.pin ->> 'actor' AS pinned_by, d.pin ->> 'label' AS pin_label
    FROM checkpoints, jsonb_to_record(document::jsonb)
        AS d (created timestamptz, nodes text[], size bigint, stored_bytes bigint, digest text, pin jsonb)
    """,
    """
    CREATE TABLE gpu_locks (
        position bigint PRIMARY KEY,
        job text NOT NULL,
        operation text,
        node text NOT NULL,
        gpus text[] NOT NULL,
        locked timestamptz NOT NULL,
        released timestamptz
    )
    """,
    """
    INSERT INTO gpu_locks SELECT position, job, operation, node, gpus, locked, released
    FROM audit.gpu_locks WHERE node IS NOT NULL
    """,
    "CREATE INDEX gpu_locks_by_job ON gpu_locks (job, position)",
    "CREATE INDEX gpu_locks_held ON gpu_locks (job, position) WHERE released IS NULL",
    """
    CREATE OR REPLACE VIEW audit.gpu_locks AS
    SELECT position, job, operation, node, gpus, locked, released, d.seconds
    FROM gpu_locks, LATERAL (SELECT extract(epoch FROM released - locked)::float8) AS d (seconds)
    """,
    "DROP INDEX events_that_lock_gpus",
    # Steps from before now stay in their operation's document, until a rebuild.
    """
    CREATE TABLE steps (
        operation text,
        position bigint,
        job text NOT NULL,
        document text NOT NULL,
        PRIMARY KEY (operation, position)
    )
    """,
    "CREATE INDEX steps_by_job ON steps (job)",
    """
    CREATE OR REPLACE VIEW audit.steps AS
    SELECT operation, job, d.* FROM (
        SELECT operation, job, document::jsonb AS step FROM steps
        UNION ALL SELECT id, job, jsonb_array_elements(document::jsonb -> 'steps') FROM operations
    ) AS recorded, jsonb_to_record(recorded.step)
        AS d (step text, node text, state text, started timestamptz, seconds float8, note text)
    """,
    "CREATE INDEX live_jobs ON jobs (job) WHERE document::jsonb ->> 'state' IN ('joining', 'running')",
    """
    CREATE INDEX milestones ON events (stream, position)
    WHERE type IN ('node_joined', 'job_restored', 'checkpoint_committed', 'bandwidth_measured')
    """,
)


def upgrade() -> None:
    for statement in _STATEMENTS:
        op.execute(statement)
