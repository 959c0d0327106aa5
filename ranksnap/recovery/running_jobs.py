"""Brings the ledger into line with what the nodes say that they run."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress

from ranksnap.ledger import Ledger
from ranksnap.model.errors import NotFound, Refused
from ranksnap.model.events import JobRestored, NewEvent
from ranksnap.model.job import Job, Member
from ranksnap.model.recovery import FoundStay, Roll, RollCall

_NOWHERE = Member(node="unknown", keeper="", left="lost")
"""Stands for a part of a job that no node owned up to, so that the rest is never saved as if it were all."""


def calls(nodes: Iterable[str], jobs: Iterable[Job]) -> list[RollCall]:
    """For those nodes, and for each on which one of the jobs is thought to run."""
    expected = defaultdict[str, dict[str, tuple[str, Member]]](dict, {node: {} for node in nodes})
    for job in jobs:
        for member in job.live:
            expected[member.node][member.keeper] = job.name, member
    return [RollCall(node=node, expected=tuple(expected[node].values())) for node in sorted(expected)]


async def unknown(ledger: Ledger, rolls: Iterable[Roll]) -> dict[str, list[FoundStay]]:
    """All the running parts of each job that has one which the ledger does not know."""
    by_job = defaultdict[str, list[FoundStay]](list)
    for stay in {stay.member.keeper: stay for roll in rolls for stay in roll.running}.values():
        by_job[stay.job].append(stay)
    found = {}
    for name, stays in sorted(by_job.items()):
        job = await _job(ledger, name)
        known = {member.keeper for member in job.members + job.earlier} if job else set()
        if any(stay.member.keeper not in known for stay in stays):
            found[name] = sorted(stays, key=lambda stay: stay.member.node)
    return found


async def record_restored(ledger: Ledger, name: str, stays: Sequence[FoundStay], actor: str) -> None:
    """A node does not know which checkpoint it restored, so the newest is taken for it."""
    job, first = await _job(ledger, name), stays[0]
    keepers = {stay.member.keeper for stay in stays}
    if len(stays) > first.size or (job and any(member.keeper not in keepers for member in job.live)):
        raise Refused("another copy of it runs too")
    if job and job.checkpoint and job.members and job.members[0].user != first.member.user:
        raise Refused(f"its name belongs to {job.members[0].user}")
    periodic = job.timekeeper.periodic if job and job.timekeeper else None
    members = [stay.member.replace(periodic=periodic) for stay in stays]
    members += [_NOWHERE.replace(user=first.member.user)] * (first.size - len(stays))
    body = JobRestored(checkpoint=(job.checkpoint if job else None) or "", members=tuple(members))
    await ledger.append([NewEvent.now(name, body, actor)])


def silences(asked: Sequence[RollCall], rolls: Mapping[str, Roll], enrolled: Iterable[str]) -> list[str]:
    """A node that only an old checkpoint names may well be gone."""
    matter = {*enrolled, *(call.node for call in asked if call.expected)}
    return [
        f"{node} did not say which jobs it runs: {roll.error}. Run `ranksnap recover` again when it can."
        for node, roll in rolls.items()
        if roll.error and node in matter
    ]


async def _job(ledger: Ledger, name: str) -> Job | None:
    with suppress(NotFound):
        return await ledger.job(name)
    return None
