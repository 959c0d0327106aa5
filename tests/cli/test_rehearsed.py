"""Wherever a checkpoint is shown, so is whether it was rehearsed."""

import re
from datetime import UTC, datetime, timedelta

from ranksnap.api.schemas import LinkedOperation
from ranksnap.cli import page, waiting
from ranksnap.cli.timeline import Timeline
from ranksnap.model.operation import StepRecord
from tests.ledger import facts as f

NOON = datetime(2026, 3, 1, 12, tzinfo=UTC)


def running(*steps):
    """Each step is its name, its state, and when it began and ended."""
    records = [
        StepRecord(
            step=name,
            node="n1",
            state=state,
            started=NOON + timedelta(seconds=start),
            seconds=end - start,
            note="too little memory" if state == "skipped" else "",
        )
        for name, state, start, end in steps
    ]
    return LinkedOperation(
        id=f.op(1), kind="checkpoint", job="train", actor="a", state="running", requested=NOON, steps=records
    )


def test_the_result_the_listing_and_the_audit_say_it(service):
    job = service.job()
    service.record(*f.checkpointed(1, rehearsed=True, job=job), *f.checkpointed(2, job=job))

    def printed(*arguments):
        return service.ranksnap(*arguments).stdout

    with service.client() as api:
        assert [operation.rehearsed for operation in api.operations(job)] == [False, True]
    header, *rows = printed("ls", job).splitlines()[-3:]
    assert [row[header.index("REHEARSED") :].split()[0] for row in rows] == ["no", "yes"]
    assert re.search(r"^rehearsed: +no, ", printed("show", f.op(2)), re.M)
    assert '<dt>Rehearsed</dt><dd class="bad">no, ' in printed("show", f.op(2), "--html", "-")
    commits = printed("audit", "--job", job, "--type", "checkpoint_committed").splitlines()[1:]
    assert [line.rpartition(", ")[2] for line in commits] == ["rehearsed", "not rehearsed"]


def test_a_rehearsal_beside_the_upload_is_not_hidden_by_it_nor_counted_twice():
    operation = running(
        ("dump", "completed", 0, 1), ("rehearse", "completed", 1, 3), ("upload", "completed", 1, 5)
    )
    assert Timeline(operation).lanes[0].busy == 5
    assert re.findall(r'beside" [^>]*title="(\w+)', page.render(operation, None, [])) == ["rehearse"]


def test_a_waiting_command_says_at_once_why_a_rehearsal_was_skipped(capsys):
    waiting._Progress().show(running(("rehearse", "skipped", 0, 0)))
    assert "rehearse skipped on n1: too little memory" in capsys.readouterr().err
