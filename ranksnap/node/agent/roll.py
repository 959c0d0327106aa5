"""Which jobs this node has, for a ledger that may have forgotten."""

from contextlib import suppress

from ranksnap.model.events import NodeJoined
from ranksnap.model.job import Member
from ranksnap.model.recovery import FoundStay, Roll, RollCall
from ranksnap.node.state.job_folder import JobFolder, Stay, departure_event


def answer(call: RollCall) -> Roll:
    running = []
    for folder in JobFolder.running():
        with suppress(FileNotFoundError):  # its join was turned down a moment ago
            if not folder.refused.exists():
                running.append(_found(folder.stay()))
    departures = []
    for job, member in call.expected:
        folder = JobFolder.of(member.keeper)
        if departure := folder.departure():
            departures.append(departure)
        elif folder.reported.exists() or not folder.path.exists():  # else the agent is following it
            departures.append(departure_event(job, member.node, member.keeper, "agent", "lost"))
    return Roll(running=tuple(running), departures=tuple(departures))


def _found(stay: Stay) -> FoundStay:
    member = Member(node=stay.node, keeper=stay.keeper, user=stay.user)
    if stay.arrival and isinstance(stay.arrival.body, NodeJoined):
        member = stay.arrival.body.member
    return FoundStay(job=stay.job, member=member, size=stay.size, arrival=stay.arrival)
