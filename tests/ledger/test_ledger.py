import asyncio
from datetime import datetime
from urllib.parse import urlsplit

import pytest

from ranksnap.ledger import Ledger
from ranksnap.model.audit import EventFilter
from ranksnap.model.errors import BadUsage, NotFound, Refused, Unavailable
from tests.ledger import facts as f
from tests.ledger.relay import Relay


async def types(ledger):
    return [event.type for event in (await ledger.audit.events(EventFilter())).items]


async def test_two_servers_can_migrate_at_once(database_url):
    ledgers = [Ledger(database_url) for _ in range(3)]
    await asyncio.gather(*(ledger.migrate() for ledger in ledgers))
    await ledgers[0].join(f.joined("n1"))
    assert (await ledgers[1].job("train")).size == 2
    await asyncio.gather(*(ledger.close() for ledger in ledgers))


async def test_a_schema_from_a_later_release_is_refused(ledger, sql):
    await sql.execute("UPDATE alembic_version SET version_num = 'later'")
    with pytest.raises(Refused, match="Upgrade ranksnap"):
        await ledger.migrate()


async def test_a_job_runs_from_the_last_join_to_the_last_departure(ledger):
    states = []
    for event in (f.joined("n1"), f.joined("n2"), f.left("n1", exit_code=0), f.left("n2", exit_code=7)):
        await ledger.append([event])
        states.append((await ledger.job("train")).state)
    assert states == ["joining", "running", "running", "exited"]
    assert [member.exit_code for member in (await ledger.job("train")).members] == [0, 7]


async def test_joining_is_idempotent_and_never_makes_a_second_copy(ledger):
    first = f.joined("n1")
    await ledger.join(first)
    await ledger.join(first)
    for event, cause in [
        (f.joined("n1", keeper="other"), "already joined"),
        (f.joined("n2", size=3), "--nodes 2, not 3"),
        (f.joined("n2", user="other"), "belongs to"),
    ]:
        with pytest.raises(Refused, match=cause):
            await ledger.join(event)
    await ledger.join(f.joined("n2"))
    await ledger.join(first)
    with pytest.raises(Refused, match="already running on n1, n2"):
        await ledger.join(f.joined("n3"))
    assert await types(ledger) == ["node_joined"] * 2


async def test_a_fresh_copy_starts_once_the_old_one_is_gone_and_no_restore_is_open(ledger):
    await ledger.append([f.joined("n1", 1), *f.checkpointed(1), f.left("n1", "stopped")])
    await ledger.admit(f.requested(2, "restore"))
    with pytest.raises(Refused, match=f"being restored by {f.op(2)}"):
        await ledger.join(f.joined("n3", 1))
    await ledger.append([f.finished(2, "rolled_back")])
    await ledger.join(f.joined("n3", 1))
    job = await ledger.job("train")
    assert ([m.node for m in job.members], job.earlier, job.checkpoint) == (["n3"], (), f.op(1))


async def test_a_departure_is_remembered_until_its_member_is_known_and_the_first_stands(ledger):
    await ledger.append([f.joined("n1", 1), f.left("n1", "stopped"), f.left("n1", "lost")])
    await ledger.append([f.left("n3", exit_code=5)])
    await ledger.append([f.left("n3", "lost")])
    await ledger.append([f.restored(2, 1, ["n3", "n4"])])
    job = await ledger.job("train")
    assert [(m.node, m.left, m.exit_code) for m in job.earlier + job.members] == [
        ("n1", "stopped", None),
        ("n3", "exited", 5),
        ("n4", None, None),
    ]
    assert (job.state, job.size) == ("running", 2)


async def test_an_operation_gathers_its_events_once_and_its_first_end_stands(ledger):
    await ledger.join(f.joined("n1", 1))
    await ledger.admit(f.requested(1, trace_id="t" * 32))
    assert (await ledger.job("train")).operation == f.op(1)
    assert [operation.id for operation in await ledger.open_operations()] == [f.op(1)]
    batch = [f.step(1, "dump", "n1"), f.step(1, "dump", "n1", "undo_failed"), f.committed(1)]
    await ledger.append(batch + batch)
    await ledger.append([*batch, f.finished(1, pause=1.5), f.finished(1, "failed")])
    await ledger.append([f.finished(1, "failed")])
    operation = await ledger.operation(f.op(1))
    assert [step.state for step in operation.steps] == ["completed", "undo_failed"]
    assert (operation.state, operation.pause_seconds, operation.stored_bytes) == ("succeeded", 1.5, 1024)
    assert (operation.actor, operation.trace_id) == ("research", "t" * 32)
    assert (await ledger.job("train")).operation is None
    assert await ledger.open_operations() == []
    assert (await types(ledger)).count("operation_finished") == 1


async def test_one_of_many_concurrent_requests_is_admitted_and_retries_get_the_same_answer(ledger):
    requests = [f.requested(number) for number in range(8)]
    answers = await asyncio.gather(*map(ledger.admit, requests), return_exceptions=True)
    (winner,) = (number for number, answer in enumerate(answers) if not isinstance(answer, Refused))
    loser = (winner + 1) % 8
    assert f.op(winner) in (await ledger.operation(f.op(loser))).error
    assert (await ledger.operation(f.op(loser))).state == "refused"
    await ledger.append([f.finished(winner)])
    assert await ledger.admit(requests[winner]) == answers[winner]
    with pytest.raises(Refused, match=f"busy with checkpoint {f.op(winner)}"):
        await ledger.admit(requests[loser])
    assert await ledger.admit(f.requested(9)) > answers[winner]


async def test_an_id_cannot_be_used_again_for_another_job(ledger):
    await ledger.admit(f.requested(1))
    with pytest.raises(Refused, match="belongs to another operation"):
        await ledger.admit(f.requested(1, job="other"))
    await ledger.append([f.finished(1, "refused", job="other")])
    assert (await ledger.operation(f.op(1))).state == "running"


async def test_a_checkpoint_is_removed_only_when_no_restore_could_use_it(ledger):
    await ledger.append([f.joined("n1", 1), *f.checkpointed(1), *f.checkpointed(2), *f.checkpointed(3)])
    await ledger.admit(f.requested(4, "restore", checkpoint=f.op(2)))
    with pytest.raises(Refused, match=f"in use by restore {f.op(4)}"):
        await ledger.remove_checkpoint(f.removed(2))
    removal = f.removed(3)
    await ledger.remove_checkpoint(removal)
    await ledger.remove_checkpoint(removal)
    assert (await ledger.job("train")).checkpoint == f.op(2)
    with pytest.raises(NotFound, match=f.op(3)):
        await ledger.checkpoint(f.op(3))
    with pytest.raises(NotFound, match=f.op(3)):
        await ledger.remove_checkpoint(f.removed(3))


async def test_no_text_or_number_makes_an_append_fail(ledger):
    hostile = "a\0b\udc80'; DROP TABLE events; --" + "".join(map(chr, range(0x4E00, 0x9FFF))) * 10
    await ledger.admit(f.requested(1))
    odd = {"key": hostile, "actor": hostile, "time": datetime(2026, 1, 1), "seconds": float("nan")}
    await ledger.append([f.step(1, hostile, hostile, "failed", hostile, (hostile,), **odd)])
    await ledger.append([f.left(hostile), f.finished(1, "failed", hostile)])
    assert (await ledger.operation(f.op(1))).error.startswith("a\\x00b\\udc80'; DROP TABLE")
    assert (await ledger.audit.verify()).events == 4
    assert (await ledger.audit.verify()).intact
    with pytest.raises(NotFound):
        await ledger.job(hostile)


async def test_listings_come_in_pages(ledger):
    for number, name in enumerate("cab"):
        await ledger.append([f.joined("n1", job=name), *f.checkpointed(number, job=name)])
    first = await ledger.jobs(limit=2)
    rest = await ledger.jobs(first.next, limit=2)
    assert ([job.name for job in first.items + rest.items], rest.next) == (["a", "b", "c"], None)
    first = await ledger.checkpoints(limit=2)
    rest = await ledger.checkpoints(before=int(first.next))
    assert [checkpoint.job for checkpoint in first.items + rest.items] == ["b", "a", "c"]
    assert [operation.id for operation in (await ledger.operations(job="a")).items] == [f.op(1)]


@pytest.mark.parametrize("fault", ["cut", pytest.param("freeze", marks=pytest.mark.full)])
@pytest.mark.timeout(60)
async def test_an_outage_is_named_and_survived(database_url, fault):
    port = urlsplit(database_url).port
    with Relay(port) as relay:
        ledger = Ledger(database_url.replace(f":{port}/", f":{relay.port}/"))
        await ledger.migrate()
        getattr(relay, fault)()
        for _ in range(2):
            with pytest.raises(
                Unavailable, match=rf"^cannot use PostgreSQL at 127.0.0.1:{relay.port}: .*\.$"
            ):
                await ledger.join(f.joined("n1"))
        relay.mend()
        await ledger.join(f.joined("n1"))
        assert (await ledger.job("train")).state == "joining"
        await ledger.close()


async def test_errors_do_not_show_the_password(database_url):
    ledger = Ledger(f"postgresql://nobody:hunter2@127.0.0.1:{urlsplit(database_url).port}/none")
    with pytest.raises(Unavailable, match="nobody") as raised:
        await ledger.job("train")
    assert "hunter2" not in str(raised.value)
    with pytest.raises(BadUsage, match="RANKSNAP_DATABASE"):
        Ledger("mysql://localhost/ranksnap")
