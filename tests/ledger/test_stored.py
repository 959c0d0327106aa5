"""Logs that earlier releases wrote. A fixture is never edited: a new schema version adds one."""

import hashlib
import json
from datetime import UTC, datetime
from typing import get_args

import asyncpg
import pytest
from sqlalchemy.ext.asyncio import create_async_engine

from ranksnap.ledger import Ledger, database, log
from ranksnap.ledger.view import View
from ranksnap.model.access import Scope
from ranksnap.model.audit import EventFilter, EventType
from ranksnap.model.events import OperationRequested
from ranksnap.model.operation import Operation, StepRecord
from tests.ledger import facts as f
from tests.ledger.stored import load, rows


@pytest.fixture
async def stored(ledger, database_url):
    await load(database_url, version=1)


def test_every_type_of_event_is_in_a_fixture_and_can_be_searched_for():
    assert set(get_args(EventType)) == {row["type"] for row in rows(log.SCHEMA_VERSION)}


@pytest.mark.parametrize("version", range(1, log.SCHEMA_VERSION + 1))
async def test_a_stored_log_verifies_reads_back_whole_and_grows(ledger, database_url, version):
    await load(database_url, version)
    await ledger.join(f.joined("n1", job="later"))
    assert (await ledger.audit.verify(rows(version)[-1]["digest"])).intact
    events = (await ledger.audit.events(EventFilter(), limit=1000)).items
    for row, event in zip(rows(version), events[:-1], strict=True):
        assert set(json.loads(row["body"])) <= event.body.model_fields_set
    assert (await ledger.job("train")).checkpoint == f.op(0xC3)


async def test_the_views_answer_in_sql_and_are_all_that_a_reader_can_see(stored, sql):
    await sql.execute("""
        BEGIN; CREATE ROLE bi; GRANT USAGE ON SCHEMA audit TO bi;
        GRANT SELECT ON ALL TABLES IN SCHEMA audit TO bi; SET LOCAL ROLE bi
    """)
    answers = {
        "SELECT state FROM audit.jobs WHERE job = 'train'": "running",
        "SELECT bandwidth_verdict FROM audit.operations WHERE kind = 'restore'": "comparable",
        "SELECT node FROM audit.steps WHERE state = 'failed'": "n2",
        "SELECT nodes FROM audit.checkpoints": ["n1", "n2"],
        "SELECT locked FROM audit.gpu_locks WHERE released IS NULL": datetime(
            2026, 3, 2, 9, 0, 2, tzinfo=UTC
        ),
        "SELECT body::text FROM audit.events WHERE type = 'token_created'": (
            '{"name": "slurm", "role": "operator", "type": "token_created"}'
        ),
    }
    assert {query: await sql.fetchval(query) for query in answers} == answers
    with pytest.raises(asyncpg.InsufficientPrivilegeError):
        await sql.execute("SELECT * FROM tokens")


async def test_no_view_can_be_written_to(sql):
    views = await sql.fetch("SELECT is_updatable FROM information_schema.views WHERE table_schema = 'audit'")
    assert [view["is_updatable"] for view in views] == ["NO"] * 7


async def upgrade_to(url, revision):
    engine = create_async_engine(url.replace("postgresql:", "postgresql+asyncpg:"))
    async with engine.begin() as connection:
        await connection.run_sync(lambda c: database._upgrade(c, revision))
    await engine.dispose()


async def test_an_upgrade_shows_earlier_checkpoints_as_not_rehearsed_as_a_rebuild_does(database_url):
    await upgrade_to(database_url, "0003")
    await load(database_url, version=2)
    sql, ledger = await asyncpg.connect(database_url), Ledger(database_url)
    for table in ("operations", "checkpoints"):
        await sql.execute(f"UPDATE {table} SET document = (document::jsonb - 'rehearsed')::text")
    await ledger.migrate()

    async def views():
        return [
            await sql.fetch(f"SELECT * FROM audit.{v} ORDER BY id") for v in ("operations", "checkpoints")
        ]

    operations, checkpoints = await views()
    assert [row["rehearsed"] for row in operations] == [False, None, False, None, None]
    assert [row["rehearsed"] for row in checkpoints] == [False]
    await ledger.audit.rebuild()
    assert await views() == [operations, checkpoints]

    await ledger.admit(f.requested(1, "verify"))
    await ledger.admit(f.requested(2))
    await ledger.append([f.verified(1, 0xC3)])
    assert await sql.fetchval("SELECT rehearsed FROM audit.checkpoints") is True
    assert (await ledger.audit.verify(rows(2)[-1]["digest"])).intact
    await sql.close()
    await ledger.close()


async def test_an_upgrade_keeps_the_locks_and_steps_that_were_recorded_before_it(database_url):
    await upgrade_to(database_url, "0002")
    sql, ledger = await asyncpg.connect(database_url), Ledger(database_url)
    await sql.execute(
        "INSERT INTO events SELECT * FROM json_populate_recordset(NULL::events, $1)", json.dumps(rows(1))
    )
    await sql.execute("""
        INSERT INTO subjects SELECT 'node', body::jsonb ->> 'node', position, stream FROM events
        WHERE body::jsonb ->> 'node' IS NOT NULL
    """)
    request = f.requested(1).body.request
    step = StepRecord(step="dump", node="n1", state="completed", started=datetime.now(UTC), seconds=1)
    begun = Operation(**request.model_dump(), state="running", requested=step.started, steps=[step])
    insert = "INSERT INTO operations VALUES ($1, 'train', 1, 'running', true, $2, $3)"
    await sql.execute(insert, begun.id, request.model_dump_json(), begun.model_dump_json())
    before = await sql.fetch("SELECT * FROM audit.gpu_locks ORDER BY position")

    await ledger.migrate()
    assert await sql.fetch("SELECT * FROM audit.gpu_locks ORDER BY position") == before != []
    await ledger.append([f.step(1, "upload", "n1")])
    assert [s.step for s in (await ledger.operation(begun.id)).steps] == ["dump", "upload"]
    assert await sql.fetchval("SELECT count(*) FROM audit.steps") == 2
    await ledger.audit.rebuild()
    assert await sql.fetch("SELECT * FROM audit.gpu_locks ORDER BY position") == before
    await sql.close()
    await ledger.close()


async def test_an_upgrade_leaves_a_token_its_rights_and_marks_the_dry_runs(database_url):
    await upgrade_to(database_url, "0004")
    sql, ledger = await asyncpg.connect(database_url), Ledger(database_url)
    released = '{"name":"slurm","role":"operator","created":"2026-03-01T12:00:00Z"}'
    digest = hashlib.sha256(b"rs_old").hexdigest()
    await sql.execute("INSERT INTO tokens VALUES ('slurm', '@access', $1, $2)", digest, released)
    for number, kind in enumerate(("checkpoint", "kill")):  # which was carried out all the same
        request = f.requested(number, kind, job=kind).body.request.replace(dry_run=True)
        await ledger.append([f.event(OperationRequested(request=request), request.id, kind)])
    await ledger.append([f.joined("n1", user="alice"), f.joined("n1", user="bob", job="eval")])
    await sql.execute("UPDATE operations SET document = (document::jsonb - 'dry_run')::text")

    await ledger.migrate()
    token = await ledger.tokens.find("rs_old")
    assert (token.role, token.limited, token.expires) == ("operator", False, None)
    assert [job.owner for job in (await View(ledger, token).jobs(None, 10)).items] == ["bob", "alice"]
    assert [(await ledger.operation(f.op(number))).dry_run for number in (0, 1)] == [True, False]
    assert await sql.fetchval("SELECT array_agg(dry_run ORDER BY id) FROM audit.operations") == [True, False]

    # A server of that release would give it every job, so it must not find it, nor rebuild it.
    limited = await ledger.tokens.create("alices", "admin", "admin", Scope(owner="alice"))
    digest = hashlib.sha256(limited.secret.encode()).hexdigest()
    assert await sql.fetchval("SELECT name FROM tokens WHERE digest = $1", digest) is None
    assert await sql.fetchval("SELECT schema_version FROM events WHERE type = 'token_created'") > 3
    await sql.close()
    await ledger.close()
