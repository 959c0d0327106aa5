"""Every way to lose the ledger, on a bare ledger and store."""

import asyncio
from datetime import UTC, datetime, timedelta

import asyncpg
import pytest

from ranksnap.model.audit import EventFilter
from ranksnap.model.errors import Unavailable
from ranksnap.model.job import Member
from ranksnap.model.recovery import FoundStay, Roll
from ranksnap.model.retention import Expiry, Policy, RetentionOrder
from ranksnap.recovery.guard import Guard
from tests.ledger import facts as f
from tests.recovery.site import KEY, Site, a_days_work, full, held


@pytest.mark.parametrize(
    ("from_backup", "forked"), [(False, False), (True, True), *full((False, True), (True, False))]
)
async def test_the_lost_log_comes_back_as_it_was_and_what_came_since_follows_it(site, from_backup, forked):
    backup = await a_days_work(site)
    before, head = await site.tables(), await site.ledger.mending.end()
    await site.lose(backup := backup * from_backup)
    if forked:
        await site.stop()  # which both logs then have
        await site.start("k2", "eval")
        await site.chatter(5)
        await site.guard.copy.extend()
    with held():
        await site.choose()

    meanwhile = await site.tables()
    seen = await site.look()
    assert await site.tables() == meanwhile
    assert [(c.id, c.owner, c.pinned) for c in seen.checkpoints] == [
        (f.op(2), "ada", True),
        (f.op(3), "ada", False),
    ]
    assert (seen.events, seen.refused, seen.removed) == (head.position - backup - forked, (), ())

    assert await site.recover() == seen.replace(done=True)
    after = await site.tables()
    assert all(before[table] <= after[table] for table in before) and await site.checkpoints() == [3, 2]
    since = [e.body for e in (await site.ledger.audit.events(EventFilter(), head.position)).items]
    assert [body.type for body in since] == [
        *(["node_joined", *["request_denied"] * 5] * forked),
        *("recovery_begun", "recovery_finished"),
    ]
    assert (since[-2].events, since[-2].moved, since[-1].checkpoints) == (seen.events, 7 * forked, 2)
    assert (await site.choose()).checkpoint.id == f.op(3)
    assert len(site.pieces("tips")) == 1
    with pytest.raises(asyncpg.InsufficientPrivilegeError):
        await site.sql.execute("DELETE FROM events")

    await site.lose()
    await site.recover()
    assert after["events"] <= (await site.tables())["events"]


@pytest.mark.full
async def test_a_join_that_was_reported_again_under_another_name_leaves_no_second_job(site):
    await site.start(job="train@ada")
    await site.chatter(1)
    await site.lose()
    await site.start()
    await site.recover()
    assert [job.name for job in (await site.ledger.jobs()).items] == ["train@ada"]


@pytest.mark.full
async def test_two_losses_with_no_recovery_between_them_are_mended_in_their_order(site):
    await site.start()
    saved, backup = await site.save(1), await site.backup()
    for label in ("first", "second"):
        await site.chatter(5)
        await site.ledger.retention.pin(saved, label, "ada")
        await site.lose(backup)
    assert (await site.recover()).events == 12
    assert (await site.ledger.checkpoint(saved.id)).pin.label == "second"


async def test_until_recovery_nothing_is_restored_removed_or_collected(site):
    await site.start()
    first, second = await site.save(1), await site.save(2)
    await site.ledger.retention.set("train", policy := Policy(keep_last=1), "ada")
    backup = await site.backup()
    await site.ledger.retention.pin(first, "best", "ada")
    await site.commit(3, "aborted")
    await site.lose(backup)

    order = RetentionOrder(job="train", actor="retention")
    expiry = Expiry(order=order, policy=policy, survivor=second.id, checkpoints=(first.id,))
    asked = {"record_removal": f.removed(1), "expire_checkpoints": expiry, "read_manifest": second}
    for activity, argument in asked.items():
        with held():
            await site.call(activity, argument)
    with held():
        await site.choose("never-seen")
    await site.call("drop", f.op(3))
    assert await site.call("free_chunks", "train") == 0
    await site.recover()
    assert await site.checkpoints() == [2, 1] and await site.call("free_chunks", "train") > 0


async def test_a_day_old_backup_neither_expires_what_was_pinned_since_nor_revives_a_token(site, monkeypatch):
    class Yesterday(datetime):
        @classmethod
        def now(cls, zone):
            return datetime.now(zone) - timedelta(days=1)

    with monkeypatch.context() as patched:
        for module in ("ranksnap.ledger.log", "ranksnap.model.events", f.__name__, Site.__module__):
            patched.setattr(f"{module}.datetime", Yesterday)
        await site.start()
        first, *_ = [await site.save(number) for number in (1, 2, 3)]
        await site.ledger.retention.set("train", policy := Policy(keep_seconds=3600), "ada")
        token = await site.ledger.tokens.create("gone", "admin", "admin")
        backup = await site.backup()
    await site.ledger.retention.pin(first, "best", "ada")
    await site.ledger.tokens.revoke("gone", "admin")
    await site.save(4)
    await site.stop()
    before = await site.tables()
    await site.lose(backup)

    stale, _ = await site.ledger.retention.plan("train")
    assert stale.due == [f.op(1), f.op(2)]
    order = RetentionOrder(job="train", actor="retention")
    expiry = Expiry(order=order, policy=policy, survivor=f.op(3), checkpoints=stale.due)
    with held():
        await site.call("expire_checkpoints", expiry)
    await site.recover(keep_tokens=True)
    assert before["events"] < (await site.tables())["events"]
    assert not await site.ledger.tokens.find(token.secret)
    assert (await site.call("plan_retention", "train")).due == [f.op(2), f.op(3)]
    assert (await site.choose()).checkpoint.id == f.op(4)


async def test_the_store_is_listed_only_when_a_checkpoint_may_have_been_lost(site, monkeypatch):
    listings, listing = [], site.store.checkpoint_ids
    monkeypatch.setattr(site.store, "checkpoint_ids", lambda: listings.append(1) or listing())
    monkeypatch.setattr("ranksnap.recovery.guard._CLEAN_SECONDS", 3600)
    await site.start()
    await site.call("read_manifest", await site.save(1))
    assert not listings
    backup = await site.backup()
    for number in (2, 3):
        await site.save(number)
        await site.choose("replica", "train")
    await site.ledger.admit(f.requested(4))
    await site.commit(4)
    await site.choose()
    assert len(listings) == 1

    await site.ledger.append([f.finished(4, "failed")])
    with held():
        await site.choose()
    await site.store.drop(f.op(4))
    await site.choose()
    await site.lose(backup, copied=False)
    with held():
        await site.choose()


async def test_fences_never_fall(site):
    async def fence(number):
        admission = await site.call("admit", f.requested(number))
        await site.ledger.append([f.finished(number, "refused")])
        return admission.position

    await site.start()
    backup = await site.backup()
    await site.chatter(1)
    await site.guard.copy.extend()
    await site.chatter(20)  # which the copy never gets
    fences = [await fence(1)]
    await site.lose(backup, copied=False)
    fences.append(await fence(2))
    await site.recover()
    fences += [await fence(3), await fence(4)]
    assert fences == sorted(set(fences))


@pytest.mark.parametrize("cut_at", ["recovery_begun", "checkpoint_committed", "recovery_finished"])
@pytest.mark.full
async def test_a_recovery_that_is_cut_short_leaves_all_held_and_is_finished_by_the_next(site, cut_at):
    await a_days_work(site)
    await site.commit(4)
    token = await site.ledger.tokens.create("slurm", "operator", "admin")
    await site.lose()
    await site.chatter(1)
    await site.sql.execute(f"""
        CREATE FUNCTION cut() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN RAISE disk_full; END $$;
        CREATE TRIGGER cut BEFORE INSERT ON events FOR EACH ROW
        WHEN (NEW.type = '{cut_at}' AND NEW.actor = 'admin') EXECUTE FUNCTION cut()
    """)
    with pytest.raises(Unavailable):
        await site.recover()
    assert (await site.ledger.audit.verify()).intact and not await site.ledger.tokens.find(token.secret)
    with held():
        await site.choose("never-seen")
    await site.sql.execute("DROP TRIGGER cut ON events")
    await site.recover()
    assert await site.checkpoints() == [4, 3, 2] and (await site.choose()).checkpoint.id == f.op(4)


async def test_what_the_copy_never_got_is_known_by_signatures_and_tombstones(site):
    await site.start()
    await site.save(1)
    await site.guard.copy.extend()
    await site.save(2)
    await site.store.drop(f.op(1))
    await site.lose(copied=False)
    site.rolls["n1"] = Roll(departures=(f.left("n1", "stopped", keeper="k1"),))
    result = await site.recover()
    assert [(c.id, c.vouched_by) for c in result.checkpoints] == [(f.op(2), "signature")]
    assert (result.removed, result.ended) == ((f.op(1),), ("train",))
    assert await site.checkpoints() == [2] and (await site.choose()).checkpoint.id == f.op(2)


@pytest.mark.full
async def test_a_checkpoint_whose_workflow_was_lost_before_the_ledger_heard_of_it_comes_back(site):
    await site.start()
    await site.ledger.admit(f.requested(1))
    await site.commit(1)
    await site.stop()
    await site.recover()
    assert (await site.ledger.operation(f.op(1))).state == "failed"
    assert (await site.choose()).checkpoint.id == f.op(1)


@pytest.mark.full
async def test_tokens_are_kept_on_request_but_for_those_revoked_since_the_backup(site):
    old = await site.ledger.tokens.create("old", "admin", "admin")
    backup = await site.backup()
    await site.ledger.tokens.revoke("old", "admin")
    new = await site.ledger.tokens.create("new", "reader", "admin")
    await site.lose(backup)
    await site.recover(keep_tokens=True)
    assert await site.ledger.tokens.find(new.secret) and not await site.ledger.tokens.find(old.secret)


async def test_a_store_of_the_first_release_holds_only_its_own_jobs_and_is_taken_on_trust(site):
    site.set_key(None)
    await site.commit(1)
    site.set_key(KEY)
    for job, source in (("train", None), ("eval", "train"), ("eval", f.op(1))):
        with held():
            await site.choose(job, source)
    with held():
        await site.call("record_report", f.joined("n1", 1, user="bob"))
    assert (await site.choose("eval")).checkpoint is None
    assert [c.vouched_by for c in (await site.recover(trust=[f.op(1)])).checkpoints] == ["trust"]
    assert (await site.choose()).checkpoint.id == f.op(1)


@pytest.mark.full
async def test_several_servers_keep_one_copy_and_a_new_one_mends_it(site):
    copies = [Guard(site.settings, site.store, site.ledger).copy for _ in range(3)]
    for count in (1, 3, 4, 9):
        await asyncio.gather(*(copy.extend() for copy in copies), site.chatter(count), copies[0].extend())
    await site.guard.copy.extend()
    site.pieces("blocks")[1].unlink()
    await site.guard.copy.extend(again="missing")
    assert (len(site.pieces("blocks")), len(site.pieces("tips"))) == (4, 1)
    await site.lose(copied=False)
    assert (await site.recover()).events == 17


def running(node, size, arrival=None):
    stay = FoundStay(
        job="train", member=Member(node=node, keeper=f"k-{node}", user="ada"), size=size, arrival=arrival
    )
    return Roll(running=(stay,))


async def test_a_job_that_runs_is_found_and_keeps_its_checkpoints(site):
    site.rolls["n1"] = running("n1", 1, f.joined("n1", 1, user="ada", time=datetime.now(UTC)))
    await site.commit(1)
    assert [job.nodes for job in (await site.recover()).jobs] == [("n1",)]
    assert (await site.ledger.job("train")).keepers == {"n1": "k-n1"}
    await site.stop("k-n1")
    assert (await site.choose()).checkpoint.id == f.op(1)


@pytest.mark.full
async def test_a_restored_job_is_whole_only_once_all_its_nodes_have_answered(site):
    await site.commit(1)
    site.rolls["n1"] = running("n1", 2)
    await site.recover()
    job = await site.ledger.job("train")
    assert (len(job.live), len(job.members)) == (1, 2) and "still running" in (await site.choose()).obstacle
    site.rolls["n2"] = running("n2", 2)
    await site.recover()
    job = await site.ledger.job("train")
    assert (job.state, job.live, list(job.keepers)) == ("running", job.members, ["n1", "n2"])
