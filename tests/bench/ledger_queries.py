"""How audit queries and an export grow when the log grows tenfold."""

import asyncio
import os
import statistics
import subprocess
import tempfile
import time
from datetime import UTC, datetime, timedelta
from pathlib import Path

import asyncpg
import psutil

from ranksnap.lab.services import SERVICES
from ranksnap.ledger import Ledger
from ranksnap.model.audit import EventFilter
from tests.api.service import Service
from tests.ledger import facts as f

BLOCK = 1000
START = datetime(2026, 1, 1, tzinfo=UTC)

# Each copy of the first block is an hour later, and has its own job and operation ids.
COPY_EVENTS = f"""
    INSERT INTO events
    SELECT position + n * {BLOCK}, stream || n, version, key || '.' || n, type, schema_version,
        operation || '.' || n, time + n * interval '1h', recorded, horizon + n * interval '1h',
        actor || n % 10, trace_id, body, digest
    FROM generate_series($1::int, $2::int) AS n, events WHERE position <= {BLOCK} ORDER BY 1
"""
COPY_SUBJECTS = f"""
    INSERT INTO subjects
    SELECT kind, CASE kind WHEN 'outcome' THEN value WHEN 'checkpoint' THEN value || '.' || n
        ELSE value || '.' || n % 10 END, position + n * {BLOCK}, job || n
    FROM generate_series($1::int, $2::int) AS n, subjects WHERE position <= {BLOCK}
"""


def first_block():
    for number in range(BLOCK // 50):
        when = {"time": START + timedelta(minutes=number)}
        yield f.requested(number, **when)
        for step in range(47):
            yield f.step(number, f"step{step // 8}", f"n{step % 8}", gpus=(f"GPU-{step % 8}",), **when)
        yield f.committed(number, **when)
        yield f.finished(number, "succeeded" if number % 5 else "rolled_back", **when)


def filters(size):
    """Each asks for what lies late in the log, where a scan from the start would be slowest."""
    last = size // BLOCK - 1
    late = START + timedelta(hours=last - 2)
    return {
        "job": EventFilter(job=f"train{last}"),
        "operation": EventFilter(operation=f"{f.op(3)}.{last}"),
        "checkpoint": EventFilter(checkpoint=f"{f.op(3)}.{last}"),
        "node": EventFilter(node="n3.9"),
        "gpu": EventFilter(gpu="GPU-3.9"),
        "actor": EventFilter(actor="research9"),
        "type": EventFilter(type="checkpoint_committed"),
        "type, no match": EventFilter(type="step_failed"),
        "outcome": EventFilter(outcome="rolled_back"),
        "since": EventFilter(since=late),
        "since, until": EventFilter(
            since=START + timedelta(hours=9), until=START + timedelta(hours=9, minutes=1)
        ),
        "job, node": EventFilter(job=f"train{last}", node="n3.9"),
        "outcome, since": EventFilter(outcome="rolled_back", since=late),
    }


async def first_page_seconds(ledger, wanted):
    async def once():
        began = time.perf_counter()
        await ledger.audit.events(wanted)
        return time.perf_counter() - began

    return statistics.median([await once() for _ in range(21)])


def export_peak_mib(service, count):
    """Of the command, and of the server."""
    with service.spawn("audit", "--csv", "--limit", count, stdout=subprocess.DEVNULL) as command:
        _, status, usage = os.wait4(command.pid, 0)
    assert status == 0
    return usage.ru_maxrss / 1024, psutil.Process(service.services.pids()["server"]).memory_info().rss / 2**20


async def grow(service, sizes):
    ledger, sql = Ledger(service.endpoints.database), await asyncpg.connect(service.endpoints.database)
    await ledger.append(list(first_block()))
    seconds, have = [], BLOCK
    for size in sizes:
        for statement in (COPY_EVENTS, COPY_SUBJECTS):
            await sql.execute(statement, have // BLOCK, size // BLOCK - 1)
        await sql.execute("VACUUM ANALYZE")
        seconds.append({name: await first_page_seconds(ledger, w) for name, w in filters(size).items()})
        have = size
    await ledger.close()
    await sql.close()
    pages = {name: [at[name] for at in seconds] for name in seconds[0]}
    return {
        "first page, ms": {name: [round(s * 1000, 1) for s in both] for name, both in pages.items()},
        "worst ratio": round(max(large / small for small, large in pages.values()), 2),
        "export, MiB in the command and the server": {
            size // 4: list(map(round, export_peak_mib(service, size // 4))) for size in sizes
        },
    }


def measure(_repeats, sizes=(100_000, 1_000_000)):
    """Each query is timed 21 times."""
    with tempfile.TemporaryDirectory() as home:
        service = Service(Path(home))
        try:
            service.revive()
            return {"events": sizes} | asyncio.run(grow(service, sizes))
        finally:
            service.services.stop(*SERVICES)
