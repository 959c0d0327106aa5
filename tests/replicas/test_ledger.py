"""What the ledger keeps for replicas."""

import asyncio
import zlib

import pytest

from ranksnap.model import events as ev
from ranksnap.model import restart
from ranksnap.model.errors import NotFound, Refused
from ranksnap.model.job import Member
from ranksnap.model.operation import OperationRequest
from ranksnap.model.replica import Replica, Source
from ranksnap.model.retention import Policy
from ranksnap.model.triggers import Arrival
from ranksnap.model.warm import Warm
from tests.ledger import facts as f
from tests.ledger.conftest import ledger, sql

__all__ = ["ledger", "sql"]


def asked(number, checkpoint, job="copy"):
    replica = Replica(source=Source(job="train", checkpoint=f.op(checkpoint)), owner="ada")
    request = OperationRequest(
        id=f.op(number), kind="restore", job=job, checkpoint=f.op(checkpoint), replica=replica
    )
    return f.event(ev.OperationRequested(request=request), f.op(number), job)


def born(number, checkpoint, job="copy"):
    members = (Member(node="n3", keeper=f"k-{number}", user="ada"),)
    body = ev.JobRestored(checkpoint=f.op(checkpoint), members=members, replica_of="train")
    return [asked(number, checkpoint, job), f.event(body, f.op(number), job), f.finished(number, job=job)]


@pytest.fixture
async def saved(ledger):
    await ledger.append([f.joined("n1", 1, user="ada"), *f.checkpointed(1), *f.checkpointed(2)])
    await ledger.retention.set("train", Policy(keep_last=1), "ada")
    return ledger


async def fate_of_first(ledger):
    return (await ledger.retention.plan("train"))[0].fates[-1].kept


async def test_retention_keeps_what_a_replica_is_reading_or_could_only_start_again_from(saved):
    assert await fate_of_first(saved) is None
    request, *rest = born(3, 1)
    await saved.admit(request)
    assert await fate_of_first(saved) == "in use"
    with pytest.raises(Refused, match=f"in use by restore {f.op(3)}"):
        await saved.remove_checkpoint(f.removed(1))

    await saved.append(rest)
    assert await fate_of_first(saved) == "has replicas"
    with pytest.raises(Refused, match="job copy, its replica"):
        await saved.remove_checkpoint(
            f.event(ev.CheckpointRemoved(checkpoint=f.op(1), policy=Policy(keep_last=1)))
        )
    await saved.audit.rebuild()
    assert await fate_of_first(saved) == "has replicas"

    await saved.append(born(4, 1, "other"))
    await saved.append(f.checkpointed(5, job="copy"))
    assert await fate_of_first(saved) == "has replicas"
    await saved.append([f.left("n3", keeper="k-4", job="other")])
    assert await fate_of_first(saved) is None


async def test_a_replicas_request_waits_for_a_removal_that_is_under_way(saved, sql):
    async with sql.transaction():
        await sql.execute("SELECT pg_advisory_xact_lock(1, $1)", zlib.crc32(b"train") >> 1)
        admission = asyncio.create_task(saved.admit(asked(3, 1)))
        while not (admission.done() or await sql.fetchval("SELECT count(*) FROM pg_locks WHERE NOT granted")):
            await asyncio.sleep(0.01)
        with pytest.raises(NotFound):
            await saved.operation(f.op(3))
    await admission


async def test_a_replica_does_not_resume_what_an_earlier_job_of_its_name_has_left(saved):
    earlier = [f.joined("n1", 2, user="ada", job="copy"), *f.checkpointed(3, job="copy")]
    await saved.append([*earlier, f.left("n1", "killed", job="copy")])
    await saved.append([*born(4, 1), f.left("n3", "killed", keeper="k-4", job="copy")])
    job = await saved.job("copy")
    assert (job.source, job.earlier) == (Source(job="train", checkpoint=f.op(1)), ())
    arrival = Arrival(job="copy", size=2, member=job.members[0])
    past = await saved.audit.lineage("copy"), (await saved.checkpoints("copy")).items
    assert restart.by_past(arrival, job, *past).checkpoint is None


async def test_a_key_gets_one_checkpoint_however_many_ask_and_another_once_that_is_gone(ledger):
    keys = {job: Warm(workload="Job/a", revision="0" * 32, key="1" * 32, container=job) for job in "abc"}

    async def ask(number, job, warm=None):
        request = OperationRequest(id=f.op(number), kind="checkpoint", job=job, warm=warm or keys[job])
        position = await ledger.admit(f.event(ev.OperationRequested(request=request), f.op(number), job))
        try:
            await ledger.warm.demand_first(await ledger.job(job), request.warm, position)
        except Refused:
            return await ledger.append([f.finished(number, "refused", job=job)])
        return number, job

    for job, warm in keys.items():
        member = Member(node="n1", keeper=job, warm=warm)
        await ledger.append([f.event(ev.NodeJoined(member=member, size=1, program="python"), job=job)])
    assert not await ask(9, "a", keys["b"]), "that container has been restarted since"
    ((number, job),) = filter(None, await asyncio.gather(*map(ask, (1, 2, 3), keys)))
    await ledger.append([f.committed(number, job), f.finished(number, job=job)])
    await ledger.audit.rebuild()
    assert (await ledger.warm.checkpoint("1" * 32)).warm == keys[job]
    assert not await ask(4, "a") and not await ledger.warm.checkpoint("2" * 32)
    await ledger.remove_checkpoint(f.removed(number, job=job))
    assert await ask(5, "a")


async def test_a_pod_with_warm_starts_never_counts_as_unsaved(ledger):
    key = Warm(workload="Job/a", revision="0" * 32, key="1" * 32, container="c")
    for job, warm in (("serve", key), ("train", None)):
        member = Member(node="n1", keeper=job, warm=warm)
        await ledger.append([f.event(ev.NodeJoined(member=member, size=1, program="python"), job=job)])
    unsaved = {job.name: bool(job.unsaved_since) for job in (await ledger.audit.overview()).jobs}
    assert unsaved == {"serve": False, "train": True}
