"""Every way to lose the ledger, and to tamper with the store, on a bare ledger and store."""

import asyncio
import shutil
import zlib
from datetime import UTC, datetime

import asyncpg
import pytest
from temporalio.client import Client
from temporalio.exceptions import ApplicationError

from ranksnap.model import events as ev
from ranksnap.model.audit import EventFilter
from ranksnap.model.errors import Refused, Unavailable
from ranksnap.model.job import Member
from ranksnap.model.recovery import FoundStay, Roll
from ranksnap.model.retention import Expiry, Policy, RetentionOrder
from ranksnap.recovery import log_copy
from ranksnap.recovery.guard import Guard
from tests.ledger import facts as f
from tests.recovery.site import KEY, Site


@pytest.fixture
async def site(ledger, sql, temporal_address, tmp_path, monkeypatch):
    monkeypatch.setattr(log_copy, "BLOCK", 4)
    monkeypatch.setattr("ranksnap.recovery.guard._JOIN_SECONDS", 600)
    return Site(ledger, sql, await Client.connect(temporal_address), tmp_path)


def full(*cases):
    return [pytest.param(*case, marks=pytest.mark.full) for case in cases]


def held():
    return pytest.raises(ApplicationError, match="ranksnap recover")


async def a_days_work(site):
    """Returns a backup from after the first checkpoint. Two others are left, and the job is stopped."""
    await site.start()
    first = await site.save(1)
    backup = await site.backup()
    await site.ledger.retention.pin(await site.save(2), "best", "ada")
    await site.ledger.retention.set("train", Policy(keep_last=5), "ada")
    await site.ledger.remove_checkpoint(
        ev.NewEvent.now("train", ev.CheckpointRemoved(checkpoint=first.id), "ada")
    )
    await site.store.drop(first.id)
    await site.save(3)
    await site.stop()
    return backup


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


@pytest.mark.parametrize(
    "forgery", ["altered", *full(["copied"], ["renamed"], ["unsigned"], ["other key"], ["garbage"])]
)
async def test_a_forged_manifest_is_refused(site, forgery):
    await site.commit(1)
    site.set_key({"unsigned": None, "other key": "x" * 32}.get(forgery, KEY))
    await site.commit(2)
    site.set_key(KEY)
    manifest, genuine = site.file(2, "commit/manifest.json"), site.file(1, "commit/manifest.json").read_text()
    forged = {
        "altered": manifest.read_text().replace('"sse2"', '"avx2"'),
        "copied": genuine,
        "renamed": genuine.replace(f.op(1), f.op(2)),
        "garbage": "[",
    }
    manifest.write_text(forged.get(forgery) or manifest.read_text())
    if forgery in ("copied", "renamed"):
        shutil.copy(site.file(1, "signature"), site.file(2, "signature"))
    assert [refusal.name for refusal in (await site.recover()).refused] == [f.op(2)]
    assert await site.checkpoints() == [1]
    with held():
        await site.choose()
    assert not (await site.recover(ignore=[f.op(2)])).refused
    assert (await site.choose()).checkpoint.id == f.op(1)


@pytest.mark.full
async def test_a_manifest_that_differs_from_the_log_is_refused_and_never_restored(site):
    await site.start()
    saved = await site.save(1)
    await site.lose()
    manifest = site.file(1, "commit/manifest.json")
    manifest.write_text(manifest.read_text().replace('"ada"', '"root"'))
    result = await site.recover(trust=[saved.id])
    assert not result.checkpoints and "altered" in result.refused[0].reason
    with pytest.raises(ApplicationError, match="altered"):
        await site.call("read_manifest", await site.ledger.checkpoint(saved.id))


@pytest.mark.full
async def test_a_checkpoint_that_was_removed_or_rolled_back_stays_away_when_its_files_are_put_back(site):
    await site.start()
    await site.save(1)
    await site.commit(2)
    await site.ledger.append([f.removed(1), f.requested(2), f.finished(2, "rolled_back")])
    await site.lose()
    for _ in range(2):
        result = await site.recover()
        assert (result.checkpoints, result.refused, await site.checkpoints()) == ((), (), [])


async def test_an_event_cannot_be_planted(site):
    await site.start()
    await site.guard.copy.extend()
    ((genuine, tip),) = [(piece.read_bytes(), piece) for piece in site.pieces("tips")]
    token = await site.ledger.tokens.create("mine", "admin", "admin")
    await site.lose()
    (forged,) = site.pieces("tips")  # as well chained as a forger could make it
    packed = zlib.compress(zlib.decompress(forged.read_bytes().partition(b"\n")[2]), 9)
    tip.write_bytes(genuine)
    for content in (b"\n" + packed, genuine.partition(b"\n")[0] + b"\n" + packed, genuine):
        forged.write_bytes(content)
        (refusal,) = (await site.recover(keep_tokens=True)).refused
        assert "forged" in refusal.reason and not await site.ledger.tokens.find(token.secret)
    assert (await site.ledger.job("train")).state == "running" and await site.guard.is_behind()
    await site.recover(ignore=[refusal.name])
    assert not await site.guard.is_behind()


async def test_a_copy_that_was_cut_short_brings_no_revoked_token_back_and_fails_a_noted_head(site):
    token = await site.ledger.tokens.create("stolen", "admin", "admin")
    await site.guard.copy.extend()
    ((content, tip),) = [(piece.read_bytes(), piece) for piece in site.pieces("tips")]
    await site.ledger.tokens.revoke("stolen", "admin")
    head = await site.ledger.mending.end()
    await site.lose()
    site.pieces("tips")[0].unlink()
    tip.write_bytes(content)
    assert (await site.recover()).tokens == ("stolen",)
    assert not await site.ledger.tokens.find(token.secret)
    assert not (await site.ledger.audit.verify(head.digest)).intact


@pytest.mark.full
async def test_tokens_are_kept_on_request_but_for_those_revoked_since_the_backup(site):
    old = await site.ledger.tokens.create("old", "admin", "admin")
    backup = await site.backup()
    await site.ledger.tokens.revoke("old", "admin")
    new = await site.ledger.tokens.create("new", "reader", "admin")
    await site.lose(backup)
    await site.recover(keep_tokens=True)
    assert await site.ledger.tokens.find(new.secret) and not await site.ledger.tokens.find(old.secret)


@pytest.mark.full
async def test_a_former_history_that_is_put_back_changes_nothing(site):
    await a_days_work(site)
    await site.lose()
    await site.chatter(6)
    await site.guard.copy.extend()
    former = {piece: piece.read_bytes() for piece in site.pieces("tips")}
    await site.recover()
    for piece, content in former.items():
        piece.write_bytes(content)
    before = await site.tables()
    assert not await site.guard.is_behind() and (await site.recover()).events == 0
    assert before["events"] < (await site.tables())["events"]


@pytest.mark.parametrize("damage", ["missing", "truncated", "swapped"])
@pytest.mark.full
async def test_a_hole_in_the_copy_is_named_and_costs_no_checkpoint(site, damage):
    await a_days_work(site)
    await site.lose()
    first, second, *_ = site.pieces("blocks")
    content = {"truncated": second.read_bytes()[:-9], "swapped": first.read_bytes()}.get(damage)
    second.write_bytes(content) if content else second.unlink()
    (refusal,) = (await site.recover()).refused
    assert refusal.name.startswith("block-8-")
    assert sorted(await site.checkpoints()) == [2, 3] and (await site.choose()).checkpoint.id == f.op(3)


@pytest.mark.full
async def test_a_ledger_whose_own_events_were_altered_is_not_made_to_verify(site):
    await site.chatter(1)
    await site.lose()
    await site.chatter(2)
    await site.sql.execute(
        "ALTER TABLE events DISABLE TRIGGER append_only; UPDATE events SET actor = 'other'"
    )
    with pytest.raises(Refused, match="damaged"):
        await site.recover()


async def test_with_no_key_the_copy_counts_only_on_an_admins_word(site):
    site.set_key(None)
    await a_days_work(site)
    await site.lose()
    assert [refusal.name for refusal in (await site.recover()).refused] == [
        site.guard.copy.name,
        f.op(2),
        f.op(3),
    ]
    with held():
        await site.choose("never-seen")
    assert not (await site.recover(trust=[site.guard.copy.name])).refused
    assert await site.checkpoints() == [3, 2] and (await site.ledger.checkpoint(f.op(2))).pin


@pytest.mark.parametrize("before", [None, "x" * 32])
@pytest.mark.full
async def test_a_new_key_vouches_for_all_that_the_ledger_had(site, before):
    site.set_key(before)
    await a_days_work(site)
    await site.guard.copy.extend()
    site.set_key(KEY)
    await site.lose()
    assert not (await site.recover()).refused and await site.checkpoints() == [3, 2]


@pytest.mark.full
async def test_a_wrong_key_brings_nothing_back_and_starts_nothing_afresh(site):
    await a_days_work(site)
    await site.lose()
    site.set_key("x" * 32)
    result = await site.recover()
    assert "another RANKSNAP_RECOVERY_KEY" in result.warnings[0] and await site.checkpoints() == []
    with held():
        await site.choose()
    await site.recover(trust=[f.op(2)])
    site.set_key(KEY)
    await site.recover()
    assert await site.checkpoints() == [3, 2] and (await site.ledger.checkpoint(f.op(2))).pin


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
