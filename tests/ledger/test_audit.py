import asyncio
import contextlib
import random
from datetime import UTC, datetime, timedelta

import asyncpg
import pytest

from ranksnap.ledger import Ledger, audit, log, tables
from ranksnap.model.audit import EventFilter
from ranksnap.model.errors import NotFound, Refused, Unavailable
from ranksnap.model.retention import Policy
from tests.ledger import facts as f

NOON = datetime(2026, 3, 1, 12, tzinfo=UTC)


def at(minutes):
    return NOON + timedelta(minutes=minutes)


@pytest.fixture
async def history(ledger):
    await ledger.append(
        [
            f.joined("n1", time=at(1)),
            f.joined("n2", time=at(2)),
            f.requested(1, time=at(3), actor="slurm"),
            f.step(1, "quiesce", "n1", gpus=("GPU-a",), time=at(6)),
            f.step(1, "quiesce", "n2", gpus=("GPU-b",), time=at(4)),
            f.committed(1, time=at(7)),
            f.finished(1, time=at(8)),
            f.requested(2, job="other", time=at(9)),
            f.finished(2, "rolled_back", job="other", time=at(10)),
            f.left("n1", "killed", time=at(11)),
            f.left("n2", "killed", time=at(12)),
        ]
    )


async def projections(sql):
    return {t.name: sorted(map(repr, await sql.fetch(f"SELECT * FROM {t.name}"))) for t in tables.PROJECTIONS}


async def test_each_filter_finds_its_events_over_several_pages(ledger, history):
    for conditions, expected in [
        ({"job": "other"}, [8, 9]),
        ({"operation": f.op(1), "type": "step_completed"}, [4, 5]),
        ({"checkpoint": f.op(1)}, [6]),
        ({"node": "n2"}, [2, 5, 6, 11]),
        ({"node": "n1", "gpu": "GPU-a"}, [4]),
        ({"actor": "slurm"}, [3]),
        ({"actor": "' OR ''='"}, []),
        ({"outcome": "rolled_back"}, [9]),
        ({"since": at(5), "until": at(8)}, [4, 6]),
        ({"since": at(4), "until": at(5)}, [5]),
        ({"since": at(13)}, []),
    ]:
        found, after = [], "0"
        while after:
            page = await ledger.audit.events(EventFilter(**conditions), int(after), limit=2)
            found, after = found + [event.position for event in page.items], page.next
        assert found == expected, conditions


async def test_a_job_can_be_seen_as_it_was(ledger, history):
    past = [await ledger.audit.job_as_of("train", at(minutes)) for minutes in (1, 5, 8, 12)]
    assert [(job.state, job.operation, job.checkpoint) for job in past] == [
        ("joining", None, None),
        ("running", f.op(1), None),
        ("running", None, f.op(1)),
        ("killed", None, f.op(1)),
    ]
    assert past[-1] == await ledger.job("train")
    with pytest.raises(NotFound):
        await ledger.audit.job_as_of("train", at(0))


async def test_the_database_rejects_changes_to_events(sql, history):
    for statement in ("UPDATE events SET actor = 'other'", "DELETE FROM events", "TRUNCATE events"):
        with pytest.raises(asyncpg.InsufficientPrivilegeError, match="append-only"):
            await sql.execute(statement)


@pytest.mark.parametrize(
    ("statement", "fault"),
    [
        ("UPDATE events SET actor = 'other' WHERE position = 3", "event 3 does not match"),
        ("UPDATE events SET body = replace(body, 'n1', 'n9') WHERE position = 4", "event 4 does not match"),
        ("DELETE FROM events WHERE position = 5", "event 5 was removed"),
        ("DELETE FROM events WHERE position > 9", "events 10 to 11 were removed"),
        (
            "INSERT INTO events SELECT 12, stream, 99, 'forged', type, schema_version, operation, time, "
            "recorded, horizon, actor, trace_id, body, digest FROM events WHERE position = 11",
            "event 12 does not match",
        ),
    ],
)
async def test_verify_finds_tampering_even_after_a_rebuild_and_an_append(
    ledger, sql, history, statement, fault
):
    assert (await ledger.audit.verify()).intact
    await sql.execute(f"ALTER TABLE events DISABLE TRIGGER append_only; {statement}")
    before = await ledger.audit.verify()
    await ledger.audit.rebuild()
    await ledger.append([f.joined("n1", job="later")])
    for result in (before, await ledger.audit.verify()):
        assert not result.intact
        assert fault in result.faults[0]


async def test_a_head_kept_elsewhere_exposes_a_chain_that_was_forged_whole(ledger, sql, history):
    kept = (await ledger.audit.verify()).head
    await ledger.append([f.joined("n1", job="later")])
    assert (await ledger.audit.verify(kept)).intact
    await sql.execute("ALTER TABLE events DISABLE TRIGGER append_only; UPDATE events SET actor = 'other'")
    digest = ""
    for row in await sql.fetch("SELECT * FROM events ORDER BY position"):
        digest = log.digest(digest, row)
        await sql.execute("UPDATE events SET digest = $1 WHERE position = $2", digest, row["position"])
    await sql.execute("UPDATE head SET digest = $1", digest)
    assert (await ledger.audit.verify()).intact
    assert "rewritten" in (await ledger.audit.verify(kept)).faults[0]


async def test_32_writers_with_retries_leave_no_gap_and_a_follower_misses_nothing(ledger, sql, database_url):
    servers = [Ledger(database_url) for _ in range(4)]

    async def append(server, batch):
        """On a busy machine its turn may not come in time. The service then sends it again."""
        for _ in range(3):
            with contextlib.suppress(Unavailable):
                return await server.append(batch)
        return await server.append(batch)

    async def write(writer):
        for turn in range(4):
            batch = [f.step(writer, f"{turn}.{part}", "n1", job=f"job{writer % 11}") for part in range(2)]
            await asyncio.gather(*(append(servers[(writer + retry) % 4], batch) for retry in range(2)))

    async def follow():
        seen = []
        while not seen or seen[-1] < 256:
            seen += [
                e.position for e in (await ledger.audit.events(EventFilter(), max(seen, default=0))).items
            ]
        return seen

    followed, *_ = await asyncio.gather(follow(), *map(write, range(32)))
    await asyncio.gather(*(server.close() for server in servers))
    assert followed == list(range(1, 257))
    result = await ledger.audit.verify()
    assert (result.intact, result.events) == (True, 256)
    assert await sql.fetch("SELECT FROM events GROUP BY stream HAVING count(*) <> max(version)") == []


async def act_at_random(ledger, seed, turns):
    """Plausible facts in implausible orders, as retries and crashes deliver them."""
    rng = random.Random(seed)
    operations = {job: [base] for job, base in (("a", 1000), ("b", 2000))}
    for turn in range(turns):
        job = rng.choice("ab")
        node, other = rng.sample([f"n{turn // 15 + i}" for i in range(3)], 2)
        number = rng.choice(operations[job][-2:])
        with contextlib.suppress(Refused, NotFound):
            match rng.randrange(13):
                case 0:
                    await ledger.join(f.joined(node, job=job))
                case 1:
                    await ledger.append([f.left(node, rng.choice(["exited", "lost", "stopped"]), job=job)])
                case 2 | 3:
                    operations[job].append(operations[job][-1] + 1)
                    await ledger.admit(
                        f.requested(operations[job][-1], rng.choice(["checkpoint", "restore", "verify"]), job)
                    )
                case 4:
                    await ledger.append([f.step(number, "dump", node, job=job), f.committed(number, job=job)])
                case 5:
                    await ledger.append([f.restored(number, number, [node, other], job=job)])
                case 6:
                    await ledger.remove_checkpoint(f.removed(number, job=job))
                case 7:
                    await ledger.tokens.create(node, "reader", "research")
                    await ledger.tokens.revoke(other, "research")
                case 8:
                    await ledger.retention.set(
                        rng.choice([job, None]), Policy(keep_last=turn + 1), "research"
                    )
                    await ledger.retention.set(rng.choice("ab"), None, "research")
                case 9:
                    saved = await ledger.checkpoint(f.op(number))
                    await ledger.append([f.verified(operations[job][-1], number, turn % 2 == 0, job=job)])
                    await ledger.retention.pin(saved, rng.choice([None, "best"]), "research")
                case 10:
                    step = rng.choice(["quiesce", "restore", "resume"])
                    await ledger.append([f.step(number, step, node, job=job, gpus=("GPU-a",))])
                case _:
                    await ledger.append([f.finished(n, job=job) for n in operations[job][-4:]])


@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=pytest.mark.full) for seed in range(1, 12))])
async def test_rebuilt_projections_equal_the_live_ones(ledger, sql, monkeypatch, seed):
    await act_at_random(ledger, seed, 250)
    live = await projections(sql)
    assert all(live.values())
    for batch in (7, 500):
        monkeypatch.setattr(audit, "_BATCH", batch)
        await sql.execute(
            "TRUNCATE head, operations, steps, tokens, subjects, policies, gpu_locks;"
            " UPDATE jobs SET job = job || '-stray'"
        )
        assert (await ledger.audit.rebuild()).events == await sql.fetchval("SELECT count(*) FROM events")
        assert await projections(sql) == live
    assert (await ledger.audit.verify()).intact


@pytest.mark.full
async def test_a_rebuild_is_invisible_to_readers_and_writers(ledger, sql, history):
    writing = asyncio.create_task(act_at_random(ledger, 0, 80))
    expected = await ledger.job("train")

    async def read():
        while not writing.done():
            assert await ledger.job("train") == expected

    async def rebuild():
        while not writing.done():
            await ledger.audit.rebuild()

    await asyncio.gather(writing, read(), rebuild())
    live = await projections(sql)
    await ledger.audit.rebuild()
    assert await projections(sql) == live
