"""Holding a node's ranks at the same NCCL operation and the same `safepoint()` as all the others.

Locking GPUs at an arbitrary moment times out when a kernel waits for a rank that is already locked.
The counters, and what makes them a cut, are described in `ranksnap.model.cut`.
"""

import re
import time
from collections.abc import Mapping, Sequence
from pathlib import Path

from ranksnap.model import cut
from ranksnap.model.cut import CutReport, Tally
from ranksnap.model.errors import StepError
from ranksnap.model.process import Process
from ranksnap.node.ranks.control import Answer, Channel
from ranksnap.node.ranks.stepping import Stepper

_POLL_SECONDS = 0.002
# A rank may be waiting for one on another node, which hears of it only in the next round.
_ROUND_SECONDS = 1.0
_NEWS_SECONDS = 0.05

_UNCOUNTED = "0000000000000000"
"""A rank reports this counter if it has launched NCCL kernels that it could not count."""
_COUNTER = re.compile(r"(safepoint|[0-9a-f]{16}(?:/\d{1,9}/\d{1,9})?) (\d{1,19}) (\d{1,9})")


class Cut:
    def __init__(self, control: Path) -> None:
        self._nccl = Channel(control, "collectives")
        self._hooks = Channel(control, "hooks")
        self._stepper = Stepper(self._nccl)
        self._uncounted: list[Process] = []

    def nccl_ranks(self, processes: Sequence[Process]) -> tuple[int, ...]:
        """The `job_pid` of each process that shares a communicator with another rank. Holds nothing."""
        answers = self._nccl.ask(processes, "count")
        return tuple(answer.process.job_pid for answer in answers if answer.body)

    def hold(self, processes: Sequence[Process], peers: Sequence[CutReport], timeout: float) -> CutReport:
        """One round, of about a second at most: lets ranks catch up with each other and with `peers`.

        The ranks stay held until `release`, whether or not the report is part of a cut.
        """
        self._hooks.close_gate()
        self._nccl.close_gate()
        self._stepper.step(cut.merge(peers), min(timeout, _ROUND_SECONDS / 2))
        counted = self._catch_up(processes, peers, timeout)
        return cut.merge([counted, self._stepper.report(self._uncounted, min(timeout, _ROUND_SECONDS / 2))])

    def _catch_up(
        self, processes: Sequence[Process], peers: Sequence[CutReport], timeout: float
    ) -> CutReport:
        started = time.monotonic()
        targets = _highest(cut.merge(peers))
        first: CutReport | None = None
        while True:
            report = self._advance(processes, targets)
            first = first or report
            known, targets = targets, _raised(targets, cut.lagging([report]))
            behind = any(tally.low < targets.get(name, 0) for name, tally in report.tallies.items())
            if targets == known and not behind and not report.moving:
                return report
            has_news = not peers or _raised(known, first) != _raised(known, report)
            if time.monotonic() - started >= min(timeout, _NEWS_SECONDS if has_news else _ROUND_SECONDS):
                return report
            time.sleep(_POLL_SECONDS)

    def release(self, processes: Sequence[Process]) -> None:
        self._stepper = Stepper(self._nccl)
        self._nccl.open_gate()
        self._hooks.open_gate()
        # NCCL first: a thread that waits there may hold the interpreter lock, which the hooks need.
        try:
            self._nccl.ask(processes, "release")
        finally:
            self._hooks.ask(processes, "release")

    def _advance(self, processes: Sequence[Process], targets: Mapping[str, int]) -> CutReport:
        answers = self._hooks.ask(processes, "hold", str(targets.get("safepoint", 0)))
        safepoints = {a.process: _parse(a, "has not reached a safepoint()") for a in answers}
        # On its way to a safepoint a rank must be free to communicate.
        on_the_way = [process for process, report in safepoints.items() if report.moving]
        others = [process for process in processes if process not in on_the_way]
        counters = "".join(f"{name} {count}\n" for name, count in targets.items() if name != "safepoint")
        answers = self._nccl.ask(on_the_way, "release")
        answers += self._nccl.ask(others, "hold", counters)
        self._uncounted = [a.process for a in answers if a.process in others and _UNCOUNTED in a.body]
        return cut.merge([*safepoints.values(), *(_parse(a, "is inside an NCCL call") for a in answers)])


def _highest(report: CutReport) -> dict[str, int]:
    return {name: tally.high for name, tally in report.tallies.items()}


def _raised(targets: Mapping[str, int], report: CutReport) -> dict[str, int]:
    return {**targets, **{name: max(n, targets.get(name, 0)) for name, n in _highest(report).items()}}


def _parse(answer: Answer, doing: str) -> CutReport:
    """An answer has a line `NAME COUNT PARTIES` for each counter, and `moving` unless the rank is at rest."""
    process, parts = answer.process, []
    for line in answer.body.splitlines():
        if line == "moving":
            parts.append(CutReport(moving=(f"{process} {doing}",)))
        elif counter := _COUNTER.fullmatch(line):
            name, count, parties = counter[1], int(counter[2]), int(counter[3])
            tally = Tally(low=count, high=count, parties=parties, last=str(process))
            parts.append(CutReport(tallies={name: tally}))
        else:
            raise StepError(f"{process} answered {line[:80]!r}, which is not a counter")
    return cut.merge(parts)
