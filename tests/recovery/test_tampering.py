"""Every way to tamper with the store or to lack its key, on a bare ledger and store."""

import shutil
import zlib

import pytest
from temporalio.exceptions import ApplicationError

from ranksnap.model.errors import Refused
from tests.ledger import facts as f
from tests.recovery.site import KEY, a_days_work, full, held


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
