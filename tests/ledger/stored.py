"""The rows of the `events` table, as a release with that schema version wrote them."""

import json
from pathlib import Path

import asyncpg

from ranksnap.ledger import Ledger


def rows(version):
    """Each fixture goes on from the one before it, as a log does over an upgrade."""
    files = (Path(__file__).parent / f"fixtures/events-v{n}.jsonl" for n in range(1, version + 1))
    return [json.loads(line) for file in files for line in file.read_text().splitlines()]


async def load(url, version):
    """Into an empty ledger, whose other tables are then rebuilt from them."""
    connection, ledger = await asyncpg.connect(url), Ledger(url)
    insert = "INSERT INTO events SELECT * FROM json_populate_recordset(NULL::events, $1)"
    await connection.execute(insert, json.dumps(rows(version)))
    await ledger.audit.rebuild()
    await connection.close()
    await ledger.close()
