"""Checkpoints that enter the ledger from outside."""

from datetime import UTC, datetime, timedelta

import pytest

from ranksnap.model.errors import Refused
from tests.ledger import facts as f


def saved(number, **fields):
    return f.committed(number, **fields).body.checkpoint


async def test_a_job_that_never_ran_here_is_made_for_its_owner_once(ledger):
    for _ in range(2):
        assert (await ledger.adopt(saved(1), "ada", "import", "admin")).origin == "import"
    job = await ledger.job("train")
    assert (job.state, job.checkpoint, {m.user for m in job.members}) == ("stopped", f.op(1), {"ada"})
    assert [link.operation for link in await ledger.audit.lineage("train")] == [f.op(1)]
    await ledger.audit.rebuild()
    assert await ledger.job("train") == job
    with pytest.raises(Refused, match="belongs to ada"):
        await ledger.adopt(saved(2), "bob", "import", "admin")
    with pytest.raises(Refused, match="belong to ada"):
        await ledger.join(f.joined("n1", user="bob"))


async def test_an_id_is_never_used_again(ledger):
    await ledger.append([f.joined("n1", 1), *f.checkpointed(1), *f.checkpointed(2), f.removed(1)])
    for checkpoint in (saved(1), saved(2).replace(digest="0" * 64)):
        with pytest.raises(Refused, match="belongs to another checkpoint"):
            await ledger.adopt(checkpoint, "", "import", "admin")


async def test_one_that_is_found_late_takes_its_place_by_its_age(ledger):
    start = datetime.now(UTC) - timedelta(hours=3)
    await ledger.append([f.joined("n1", 1, time=start), *f.checkpointed(2)])
    await ledger.adopt(saved(1, time=start + timedelta(hours=1)), "", "recovery", "admin")
    assert (await ledger.job("train")).checkpoint == f.op(2)
    assert [link.operation for link in await ledger.audit.lineage("train")] == [None, f.op(1), f.op(2)]
    assert [fate.checkpoint for fate in (await ledger.retention.plan("train"))[0].fates] == [f.op(2), f.op(1)]
