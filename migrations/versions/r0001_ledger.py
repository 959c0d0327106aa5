"""The event log and its projections."""

from alembic import op

revision = "0001"
down_revision = None

_STATEMENTS = (
    """
    CREATE TABLE events (
        position bigint PRIMARY KEY CHECK (position > 0),
        stream text NOT NULL,
        version bigint NOT NULL CHECK (version > 0),
        key text NOT NULL UNIQUE,
        type text NOT NULL,
        schema_version integer NOT NULL,
        operation text,
        time timestamptz NOT NULL,
        recorded timestamptz NOT NULL,
        horizon timestamptz NOT NULL,
        actor text NOT NULL,
        trace_id text,
        body text NOT NULL,
        digest text NOT NULL,
        UNIQUE (stream, version)
    )
    """,
    "CREATE INDEX events_by_stream ON events (stream, position)",
    "CREATE INDEX events_by_operation ON events (operation, position)",
    "CREATE INDEX events_by_type ON events (type, position)",
    "CREATE INDEX events_by_actor ON events (actor, position)",
    "CREATE INDEX events_by_horizon ON events (horizon, position)",
    "CREATE INDEX events_by_time ON events (time)",
    """
    CREATE FUNCTION refuse_to_change_events() RETURNS trigger LANGUAGE plpgsql AS $$
    BEGIN
        RAISE EXCEPTION 'the event log is append-only' USING ERRCODE = 'insufficient_privilege';
    END $$
    """,
    """
    CREATE TRIGGER append_only BEFORE UPDATE OR DELETE OR TRUNCATE ON events
    FOR EACH STATEMENT EXECUTE FUNCTION refuse_to_change_events()
    """,
    """
    CREATE TABLE head (
        only_row boolean PRIMARY KEY CHECK (only_row),
        position bigint NOT NULL,
        horizon timestamptz NOT NULL,
        digest text NOT NULL
    )
    """,
    """
    CREATE TABLE subjects (
        kind text,
        value text,
        position bigint,
        job text NOT NULL,
        PRIMARY KEY (kind, value, position)
    )
    """,
    "CREATE INDEX subjects_by_job ON subjects (job)",
    'CREATE TABLE jobs (job text COLLATE "C" PRIMARY KEY, document text NOT NULL)',
    "CREATE TABLE departures (job text, keeper text, document text NOT NULL, PRIMARY KEY (job, keeper))",
    """
    CREATE TABLE operations (
        id text PRIMARY KEY,
        job text NOT NULL,
        position bigint NOT NULL,
        state text NOT NULL,
        admitted boolean NOT NULL,
        request text NOT NULL,
        document text NOT NULL
    )
    """,
    "CREATE UNIQUE INDEX one_open_operation ON operations (job) WHERE admitted AND state = 'running'",
    "CREATE INDEX operations_by_position ON operations (position)",
    "CREATE INDEX operations_by_job ON operations (job, position)",
    "CREATE INDEX operations_by_state ON operations (state, position)",
    """
    CREATE TABLE checkpoints (
        id text PRIMARY KEY,
        job text NOT NULL,
        position bigint NOT NULL,
        document text NOT NULL
    )
    """,
    "CREATE INDEX checkpoints_by_position ON checkpoints (position)",
    "CREATE INDEX checkpoints_by_job ON checkpoints (job, position)",
    """
    CREATE TABLE tokens (
        name text COLLATE "C" PRIMARY KEY,
        job text NOT NULL,
        digest text NOT NULL UNIQUE,
        document text NOT NULL
    )
    """,
)


def upgrade() -> None:
    for statement in _STATEMENTS:
        op.execute(statement)
