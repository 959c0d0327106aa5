"""The tables as queries see them. Constraints, indexes and triggers are in the migrations."""

from sqlalchemy import ARRAY, BigInteger, Boolean, Column, DateTime, Integer, MetaData, Table, Text

metadata = MetaData()

events = Table(
    "events",
    metadata,
    Column("position", BigInteger, primary_key=True, autoincrement=False),
    Column("stream", Text),
    Column("version", BigInteger),
    Column("key", Text),
    Column("type", Text),
    Column("schema_version", Integer),
    Column("operation", Text),
    Column("time", DateTime(timezone=True)),
    Column("recorded", DateTime(timezone=True)),
    # The latest `time` so far. It never falls, so an index finds where a period begins.
    Column("horizon", DateTime(timezone=True)),
    Column("actor", Text),
    Column("trace_id", Text),
    # JSON, kept as text because the digest covers its very bytes.
    Column("body", Text),
    Column("digest", Text),
)

# A copy of the log's end, without which the loss of the newest events would leave no mark.
head = Table(
    "head",
    metadata,
    Column("only_row", Boolean, primary_key=True),
    Column("position", BigInteger),
    Column("horizon", DateTime(timezone=True)),
    Column("digest", Text),
)

# The nodes, GPUs, checkpoints and outcomes that each event names.
subjects = Table(
    "subjects",
    metadata,
    Column("kind", Text, primary_key=True),
    Column("value", Text, primary_key=True),
    Column("position", BigInteger, primary_key=True),
    Column("job", Text),
)

jobs = Table("jobs", metadata, Column("job", Text, primary_key=True), Column("document", Text))

departures = Table(
    "departures",
    metadata,
    Column("job", Text, primary_key=True),
    Column("keeper", Text, primary_key=True),
    Column("document", Text),
)

operations = Table(
    "operations",
    metadata,
    Column("id", Text, primary_key=True),
    Column("job", Text),
    Column("position", BigInteger),
    Column("state", Text),
    Column("admitted", Boolean),
    Column("request", Text),
    Column("document", Text),
)

# Apart from their operation, or each append would rewrite all of them.
steps = Table(
    "steps",
    metadata,
    Column("operation", Text, primary_key=True),
    Column("position", BigInteger, primary_key=True),
    Column("job", Text),
    Column("document", Text),
)

checkpoints = Table(
    "checkpoints",
    metadata,
    Column("id", Text, primary_key=True),
    Column("job", Text),
    Column("position", BigInteger),
    Column("document", Text),
)

tokens = Table(
    "tokens",
    metadata,
    Column("name", Text, primary_key=True),
    Column("job", Text),
    Column("digest", Text),
    Column("document", Text),
)

policies = Table("policies", metadata, Column("job", Text, primary_key=True), Column("document", Text))

gpu_locks = Table(
    "gpu_locks",
    metadata,
    Column("position", BigInteger, primary_key=True, autoincrement=False),
    *(Column(name, Text) for name in ("job", "operation", "node")),
    Column("gpus", ARRAY(Text)),
    *(Column(name, DateTime(timezone=True)) for name in ("locked", "released")),
)

PROJECTIONS = (subjects, jobs, departures, operations, steps, checkpoints, tokens, policies, gpu_locks)
"""Each row comes from the events of one stream, which its `job` column names."""
