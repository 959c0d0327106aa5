"""Agreeing on a cut: a point at which no rank waits for something that a held rank has yet to do.

Ranks count what they do together. A counter is named `safepoint`, `<communicator>` for its collectives,
or `<communicator>/<from>/<to>` for the sends and receives between two of its ranks. A held rank goes on
only while it is behind on some counter, and the cut is found when nobody is behind or inside a call.
A pair's one-sided signals are named like its sends, with `_SIGNALS` added to both ranks.
"""

from collections.abc import Iterable, Mapping, Sequence

from ranksnap.model.record import Record

_MOST_NAMED = 3
_SIGNALS = 100_000_000


class Tally(Record):
    """One counter, over the ranks that have reported it."""

    low: int
    high: int
    seen: int = 1
    parties: int = 0
    """How many ranks share the counter, where that is known."""
    last: str = ""
    """The rank that is at `low`."""


class CutReport(Record):
    tallies: Mapping[str, Tally] = {}
    moving: tuple[str, ...] = ()
    """What each rank that has not come to rest is doing."""
    backlog: int = 0
    """The most NCCL kernels that any rank has launched uncounted, and that have not ended."""
    stirred: bool = False
    """Whether such a kernel has been launched or has ended since the last round."""

    @property
    def empty(self) -> bool:
        return not self.tallies and not self.moving


def merge(reports: Iterable[CutReport]) -> CutReport:
    """One report that stands for all of them."""
    tallies: dict[str, Tally] = {}
    moving: list[str] = []
    backlog, stirred = 0, False
    for report in reports:
        moving += report.moving
        backlog, stirred = max(backlog, report.backlog), stirred or report.stirred
        for name, tally in report.tallies.items():
            tallies[name] = _add(tallies[name], tally) if name in tallies else tally
    return CutReport(tallies=tallies, moving=tuple(moving), backlog=backlog, stirred=stirred)


def _add(a: Tally, b: Tally) -> Tally:
    lower = a if a.low <= b.low else b
    return Tally(
        low=lower.low, high=max(a.high, b.high), seen=a.seen + b.seen, parties=a.parties, last=lower.last
    )


def lagging(reports: Sequence[CutReport]) -> CutReport:
    """Only the counters on which a rank is behind: all that the next round's `peers` needs to hold."""
    whole = merge(reports)
    tallies = whole.tallies

    def behind(name: str, tally: Tally) -> bool:
        communicator, is_pair, _ = name.partition("/")
        if is_pair and tally.seen < tally.parties:
            # The other end has not begun, unless ranks have already left the communicator.
            members = tallies.get(communicator)
            return members is None or members.seen >= members.parties
        return tally.low < tally.high

    late = {name: tally for name, tally in tallies.items() if behind(name, tally)}
    return whole.replace(tallies=late, moving=())


def agreed(reports: Sequence[CutReport]) -> bool:
    """Whether the latest reports of all nodes, one each, describe a cut."""
    return not any(report.moving for report in reports) and lagging(reports).empty


def obstacles(reports: Sequence[CutReport]) -> str:
    """Who keeps the ranks from agreeing, for an error's message."""
    found = [what for report in reports for what in report.moving]
    for name, tally in lagging(reports).tallies.items():
        communicator, *pair = name.split("/")
        if name == "safepoint":
            found.append(f"{tally.last} is at safepoint {tally.low} of {tally.high}")
        elif pair:
            what = "signal" if int(pair[0]) >= _SIGNALS else "message"
            sender, receiver = (int(rank) % _SIGNALS for rank in pair)
            found.append(f"a {what} from rank {sender} to {receiver} of communicator {communicator} is open")
        else:
            found.append(f"{tally.last} is at collective {tally.low} of {tally.high} on communicator {name}")
    more = f"; and {len(found) - _MOST_NAMED} more" if len(found) > _MOST_NAMED else ""
    return "; ".join(found[:_MOST_NAMED]) + more
