"""The rows of the `events` table, as a release with that schema version wrote them."""

import json
from pathlib import Path

import asyncpg

from ranksnap.ledger import Ledger


def rows(version):
    lines = (Path(__file__).parent / f"fixtures/events-v{version}.jsonl").read_text().splitlines()
    return list(map(json.loads, lines))


async def load(url, version):
    """Into an empty ledger, whose other tables are then rebuilt from them."""
    connection, ledger = await asyncpg.connect(url), Ledger(url)
    insert = "INSERT INTO events SELECT * FROM json_populate_recordset(NULL::events, $1)"
    await connection.execute(insert, json.dumps(rows(version)))
    await ledger.audit.rebuild()
    await connection.close()
    await ledger.close()
