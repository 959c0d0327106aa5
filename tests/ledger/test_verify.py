"""What the ledger makes of a `verify`."""

import asyncpg
import pytest

from ranksnap.model.audit import EventFilter
from ranksnap.model.errors import Refused
from tests.ledger import facts as f


@pytest.fixture(autouse=True)
async def _one_checkpoint(ledger):
    await ledger.append([f.joined("n1", 1), *f.checkpointed(1)])


async def test_a_verify_and_another_operation_run_side_by_side_but_no_two_of_either(ledger, sql):
    await ledger.admit(f.requested(2, "verify"))
    assert (await ledger.job("train")).operation is None
    await ledger.admit(f.requested(3))
    for number, kind, busy in [(4, "verify", f"verify {f.op(2)}"), (5, "kill", f"checkpoint {f.op(3)}")]:
        with pytest.raises(Refused, match=f"busy with {busy}"):
            await ledger.admit(f.requested(number, kind))
        with pytest.raises(asyncpg.UniqueViolationError):
            await sql.execute(
                "UPDATE operations SET admitted = true, state = 'running' WHERE id = $1", f.op(number)
            )
    await ledger.append([f.finished(2)])
    await ledger.admit(f.requested(6, "verify"))
    assert (await ledger.job("train")).operation == f.op(3)


async def test_only_a_rehearsal_marks_a_checkpoint_and_the_mark_stays(ledger):
    marks = []
    for number, rehearsed in [(2, False), (3, True), (4, False)]:
        await ledger.append(
            [f.requested(number, "verify"), f.verified(number, 1, rehearsed), f.finished(number)]
        )
        assert (await ledger.operation(f.op(number))).rehearsed is rehearsed
        marks.append((await ledger.checkpoint(f.op(1))).rehearsed)
    assert marks == [False, True, True]
    assert (await ledger.operation(f.op(1))).rehearsed is False
    found = (await ledger.audit.events(EventFilter(checkpoint=f.op(1), node="n3"))).items
    assert [event.operation for event in found] == [f.op(2), f.op(3), f.op(4)]


async def test_only_what_an_earlier_release_cannot_read_has_the_new_version(ledger):
    await ledger.append([f.requested(2, "verify"), f.step(2, "rehearse", "n1"), f.verified(2, 1)])
    events = (await ledger.audit.events(EventFilter())).items
    assert [event.schema_version for event in events] == [1, 1, 1, 1, 3, 1, 3]
