from datetime import UTC, datetime, timedelta

import pytest

from ranksnap.model.audit import EventFilter
from ranksnap.model.errors import Refused
from ranksnap.model.retention import Expiry, Policy, RetentionOrder
from tests.ledger import facts as f

DAY = 86_400


@pytest.fixture(autouse=True)
async def _five_checkpoints(ledger):
    """Checkpoint 5 is half a day old, and each before it a day older."""
    await ledger.join(f.joined("n1", 1))
    for number in range(1, 6):
        await ledger.append(f.checkpointed(number, time=datetime.now(UTC) - timedelta(days=5.5 - number)))


async def due(ledger):
    plan, _ = await ledger.retention.plan("train")
    assert await ledger.retention.jobs_with_surplus() == (["train"] if plan.due else [])
    return [int(id[3:], 16) for id in plan.due]


async def pin(ledger, number, label="best"):
    await ledger.retention.pin(await ledger.checkpoint(f.op(number)), label, "research")


async def test_a_checkpoint_stays_if_either_rule_keeps_it_and_the_newest_always_does(ledger):
    assert await due(ledger) == []
    for policy, expected in [
        (Policy(keep_last=2), [1, 2, 3]),
        (Policy(keep_last=5), []),
        (Policy(keep_seconds=3 * DAY), [1, 2]),
        (Policy(keep_seconds=1), [1, 2, 3, 4]),
        (Policy(keep_last=4, keep_seconds=DAY), [1]),
        (Policy(keep_last=1, keep_seconds=5 * DAY), []),
        (Policy(), []),
    ]:
        await ledger.retention.set("train", policy, "research")
        assert await due(ledger) == expected, policy


async def test_a_jobs_own_policy_replaces_the_default_and_a_pin_beats_both(ledger):
    await ledger.retention.set(None, Policy(keep_last=3), "admin")
    assert await due(ledger) == [1, 2]
    await ledger.retention.set("train", Policy(), "research")
    assert await due(ledger) == []
    await ledger.retention.set("train", None, "research")
    await pin(ledger, 1)
    await pin(ledger, 2, "")
    assert await due(ledger) == []
    with pytest.raises(Refused, match=f"research has pinned checkpoint {f.op(2)}"):
        await ledger.remove_checkpoint(f.removed(2))
    await pin(ledger, 2, None)
    assert await due(ledger) == [2]


async def test_a_checkpoint_that_a_restore_reads_is_not_due(ledger):
    await ledger.retention.set("train", Policy(keep_last=3), "research")
    await ledger.admit(f.requested(9, "restore", checkpoint=f.op(1)))
    assert await due(ledger) == [2]


async def rehearse(ledger, number, checkpoint):
    asked = f.requested(number, "verify", checkpoint=f.op(checkpoint))
    await ledger.append([asked, f.verified(number, checkpoint), f.finished(number)])


async def test_the_last_rehearsed_stays_until_a_newer_one_has_been_rehearsed(ledger):
    await ledger.retention.set("train", Policy(keep_last=4), "research")
    await rehearse(ledger, 8, checkpoint=1)
    assert await due(ledger) == []
    await pin(ledger, 1)
    await rehearse(ledger, 9, checkpoint=3)
    await ledger.retention.set("train", Policy(keep_seconds=1), "research")
    assert await due(ledger) == [2, 4]
    await ledger.append(f.checkpointed(6, rehearsed=True))
    assert await due(ledger) == [2, 3, 4, 5]


async def test_no_policy_removes_the_last_rehearsed_but_a_person_may(ledger):
    await ledger.retention.set("train", policy := Policy(keep_last=1), "research")
    order = RetentionOrder(job="train", actor="retention")
    expiry = Expiry(order=order, policy=policy, survivor=f.op(5), checkpoints=(f.op(1), f.op(2)))
    await rehearse(ledger, 9, checkpoint=2)
    with pytest.raises(Refused, match="last of job train that was rehearsed"):
        await ledger.retention.expire(expiry)
    await ledger.remove_checkpoint(f.removed(2))
    with pytest.raises(Refused, match=f"{f.op(2)}, which was to stay"):
        await ledger.retention.expire(expiry.model_copy(update={"rehearsed_survivor": f.op(2)}))


async def test_a_verify_of_the_newest_protects_that_one_alone_while_newer_ones_come(ledger):
    await ledger.retention.set("train", Policy(keep_last=1), "research")
    await ledger.admit(f.requested(9, "verify"))
    await ledger.append(f.checkpointed(6))
    assert await due(ledger) == [1, 2, 3, 4]
    with pytest.raises(Refused, match=f"in use by verify {f.op(9)}"):
        await ledger.remove_checkpoint(f.removed(5))
    await ledger.append([f.finished(9, "refused")])
    await ledger.remove_checkpoint(f.removed(5))


@pytest.mark.parametrize("change", ["pinned", "in use", "was to stay", "has changed", None])
async def test_a_plan_that_has_been_overtaken_removes_nothing(ledger, change):
    policy = Policy(keep_last=1)
    await ledger.retention.set("train", policy, "research")
    order = RetentionOrder(job="train", actor="retention")
    expiry = Expiry(order=order, policy=policy, survivor=f.op(5), checkpoints=(f.op(1), f.op(2)))
    match change:
        case "pinned":
            await pin(ledger, 2)
        case "in use":
            await ledger.admit(f.requested(9, "restore", checkpoint=f.op(2)))
        case "was to stay":
            await ledger.remove_checkpoint(f.removed(5))
        case "has changed":
            await ledger.retention.set("train", Policy(keep_last=9), "research")
    if change:
        with pytest.raises(Refused, match=change):
            await ledger.retention.expire(expiry)
    else:
        await ledger.retention.expire(expiry)
        await ledger.retention.expire(expiry)
    removals = (await ledger.audit.events(EventFilter(actor="retention"))).items
    assert [e.body.checkpoint for e in removals] == ([] if change else [f.op(1), f.op(2)])
