"""Bringing ranks to rest whose NCCL operations cannot be counted, as with a statically linked NCCL.

All that can be seen of such a rank is its *backlog*: how many of its NCCL kernels have not ended. So every
rank is held before its next launch. If none has a backlog, that is a cut. Otherwise a kernel is waiting for a
launch that is held, and nobody knows whose. So in the next round each rank without a backlog may take as many
*steps*, which are such launches, as the job's longest backlog. Ranks that run one program then stand level.
"""

import random
import re
import time
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from ranksnap.model.cut import CutReport
from ranksnap.model.errors import StepError
from ranksnap.model.process import Process
from ranksnap.node.ranks.control import Answer, Channel
from ranksnap.node.ranks.parallel import on_each

_POLL_SECONDS = 0.002
_STEP_PATIENCE_SECONDS = 0.1
_KERNEL_PATIENCE_SECONDS = 0.02
_QUIET_ROUNDS = 4
"""After so many rounds in which nothing stirred, ranks with a backlog step too. It grows each time."""
_PLAIN_ROUNDS = 6
_SITTING_OUT = 0.25


class _Standing(NamedTuple):
    backlog: int
    taken: int
    allowed: int


class Stepper:
    """For one search for a cut. Every node has one, and all see the same `peers` in the same round."""

    def __init__(self, channel: Channel) -> None:
        self._channel = channel
        self._last: dict[Process, _Standing] = {}
        self._round = self._quiet = self._times_stuck = 0

    def step(self, peers: CutReport, seconds: float) -> None:
        """Goes by the last report, as the other nodes do. No step is left over when it returns."""
        self._round += 1
        self._quiet = 0 if peers.stirred or not peers.backlog else self._quiet + 1
        if stuck := self._quiet >= _QUIET_ROUNDS * (self._times_stuck + 1):
            self._quiet, self._times_stuck = 0, self._times_stuck + 1
        orders = {
            rank: f"0 {stuck:d}" if standing.backlog else f"{peers.backlog} 0"
            for rank, standing in self._last.items()
            if (stuck if standing.backlog else peers.backlog and not self._sits_out(standing))
        }
        self._ask(orders)
        self._watch(list(orders), lambda standing: standing.allowed, _STEP_PATIENCE_SECONDS, seconds)
        self._ask(dict.fromkeys(orders, "0 0"))

    def _sits_out(self, standing: _Standing) -> bool:
        """The stages of a pipeline could overtake each other for ever. Ranks that stand level draw alike."""
        lot = random.Random(f"{self._round} {standing.taken}").random()
        return self._round > _PLAIN_ROUNDS and lot < _SITTING_OUT

    def report(self, ranks: Sequence[Process], seconds: float) -> CutReport:
        """Holds them, and waits for as long as their kernels go on ending."""
        before = self._last
        self._last = self._watch(ranks, lambda standing: standing.backlog, _KERNEL_PATIENCE_SECONDS, seconds)
        busy = {rank: standing.backlog for rank, standing in self._last.items() if standing.backlog}
        return CutReport(
            moving=tuple(f"an NCCL kernel of {rank} has not ended" for rank in busy),
            backlog=max(busy.values(), default=0),
            stirred=self._last != before,
        )

    def _watch(
        self, ranks: Sequence[Process], left: Callable[[_Standing], int], patience: float, seconds: float
    ) -> dict[Process, _Standing]:
        started = changed = time.monotonic()
        seen: dict[Process, _Standing] = {}
        while True:
            before, seen = seen, self._ask(dict.fromkeys(ranks, ""))
            now = time.monotonic()
            changed = changed if seen == before else now
            if not any(map(left, seen.values())) or now - changed >= patience or now - started >= seconds:
                return seen
            time.sleep(_POLL_SECONDS)

    def _ask(self, orders: Mapping[Process, str]) -> dict[Process, _Standing]:
        deadline = time.monotonic() + self._channel.answer_seconds
        answers = on_each(
            list(orders), lambda rank: self._channel.ask_one(rank, "step", orders[rank], deadline)
        )
        return {rank: _parse(answer) for rank, answer in answers.items() if answer}


def _parse(answer: Answer) -> _Standing:
    if not re.fullmatch(r"\d{1,9} \d{1,19} \d{1,19}", answer.body):
        raise StepError(f"{answer.process} answered {answer.body[:80]!r}, which is no count of steps")
    return _Standing(*map(int, answer.body.split()))
