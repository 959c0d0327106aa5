"""An operation's steps on one axis of time, node by node, and their drawing for a terminal."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime

from ranksnap.cli.output import plain
from ranksnap.model.errors import NotFound
from ranksnap.model.operation import Operation
from ranksnap.model.steps import QUIESCE, RELEASE, RESUME, STOP

SERVER = "(server)"
_MOST_LANES = 4
_MARKS = {"completed": "=", "skipped": ".", "failed": "X", "undone": "<", "undo_failed": "X"}
_TROUBLE = ("failed", "undo_failed")


@dataclass(frozen=True)
class Bar:
    """Times are in seconds since the request."""

    step: str
    state: str
    start: float
    seconds: float
    note: str = ""

    @property
    def end(self) -> float:
        return self.start + self.seconds

    @property
    def label(self) -> str:
        return f"undo {self.step}" if self.state.startswith("undo") else self.step

    @property
    def failed(self) -> bool:
        return self.state in _TROUBLE


@dataclass(frozen=True)
class Lane:
    node: str
    bars: Sequence[Bar]

    @property
    def failed(self) -> bool:
        return any(bar.failed for bar in self.bars)

    @property
    def busy(self) -> float:
        """Time in which two steps ran side by side counts once."""
        total = reached = 0.0
        for bar in self.bars:
            total += max(bar.end - max(bar.start, reached), 0.0)
            reached = max(reached, bar.end)
        return total

    def hides(self, bar: Bar) -> bool:
        """Whether a longer step ran beside it, and would cover it if both were drawn on one line."""
        middle = bar.start + bar.seconds / 2
        return any(
            o.start < middle < o.end and (o.seconds, o.step) > (bar.seconds, bar.step) for o in self.bars
        )


class Timeline:
    def __init__(self, operation: Operation) -> None:
        by_node: dict[str, list[Bar]] = {}
        for step in sorted(operation.steps, key=lambda step: step.started):
            start = max((step.started - operation.requested).total_seconds(), 0.0)
            bar = Bar(step.step, step.state, start, max(step.seconds, 0.0), step.note)
            by_node.setdefault(step.node or SERVER, []).append(bar)
        self.lanes = [Lane(node, by_node[node]) for node in sorted(by_node, key=_natural)]
        self.bars = sorted((bar for lane in self.lanes for bar in lane.bars), key=lambda bar: bar.start)
        elapsed = ((operation.finished or datetime.now(UTC)) - operation.requested).total_seconds()
        self.seconds = max(elapsed, 0.001, *(bar.end for bar in self.bars))
        self._caption = "(dry run)" if operation.dry_run else ""
        self.pauses = list(self._pauses(operation))

    def _pauses(self, operation: Operation) -> Iterator[tuple[float, float]]:
        """Each runs from the first node's quiesce until the last node has let go."""
        last = {RELEASE.name} if operation.kind == "migrate" else {RESUME.name, STOP.name}
        began = ended = None
        for bar in self.bars:
            if bar.label == QUIESCE.name:
                if began is not None and ended is not None:
                    yield began, ended
                    began = ended = None
                began = bar.start if began is None else began
            elif began is not None and (bar.label in last or bar.label == f"undo {QUIESCE}"):
                ended = max(ended or 0.0, bar.end)
        if began is not None:
            yield began, ended or self.seconds

    def chosen(self, nodes: Sequence[str] = ()) -> list[tuple[Lane, str]]:
        """The lanes asked for, or as many as can be read, each with the reason for its choice."""
        known = {lane.node: lane for lane in self.lanes}
        if unknown := [node for node in nodes if node not in known]:
            raise NotFound(f"no step of this operation ran on {plain(unknown[0][:128])}.")
        by_time = sorted((lane for lane in self.lanes if lane.node != SERVER), key=lambda lane: lane.busy)
        if nodes or len(by_time) <= _MOST_LANES:
            return [(known[node], "") for node in dict.fromkeys(nodes or known)]
        reasons = {lane.node: "failed" for lane in self.lanes if lane.failed and lane.node != SERVER}
        reasons = dict(list(reasons.items())[: _MOST_LANES - 2])
        reasons.setdefault(by_time[-1].node, "the slowest")
        reasons.setdefault(by_time[len(by_time) // 2].node, "the median")
        server = [(known[SERVER], "")] if SERVER in known else []
        return [*((known[node], reason) for node, reason in reasons.items()), *server]

    def draw(self, columns: int, nodes: Sequence[str] = ()) -> Iterator[str]:
        """In ASCII, so that it survives any terminal, pager and ticket."""
        chosen = self.chosen(nodes)
        indent = max(10, *(len(plain(bar.label)) for bar in self.bars)) + 4
        width = min(max(columns - indent - 20, 20), 100)

        def row(label: str, spans: Sequence[tuple[float, float]], mark: str) -> str:
            cells = [" "] * width
            for start, end in spans:
                first = min(int(start / self.seconds * width), width - 1)
                for cell in range(first, max(round(end / self.seconds * width), first + 1)):
                    cells[cell] = mark
            return f"{plain(label):{indent}}|{''.join(cells)}|"

        yield f"{self._caption:{indent}}0 s{f'{self.seconds:.2f} s':>{width - 1}}"
        if self.pauses:
            yield row("pause window", self.pauses, "#")
        for lane, reason in chosen:
            yield plain(lane.node) + (f" ({reason})" if reason else "")
            repeats: dict[tuple[str, str], list[Bar]] = {}
            for bar in lane.bars:
                repeats.setdefault((bar.label, bar.state), []).append(bar)
            for (label, state), bars in repeats.items():
                drawn = row(f"  {label}", [(bar.start, bar.end) for bar in bars], _MARKS[state])
                remark = " FAILED" if state in _TROUBLE else f" in {len(bars)}" if len(bars) > 1 else ""
                yield f"{drawn} {sum(bar.seconds for bar in bars):6.2f} s{remark}"
        shown = {lane.node for lane, _ in chosen}
        if not nodes and (rest := [lane for lane in self.lanes if lane.node not in shown]):
            failures = sum(lane.failed for lane in rest)
            of_which = f", {failures:,} of which failed" if failures else ""
            yield f"and {len(rest):,} more nodes{of_which}: see them with --node NAME or --html FILE"


def _natural(node: str) -> tuple[bool, list[str]]:
    """n2 before n10, and the server last."""
    return node == SERVER, [part.zfill(20) if part.isdigit() else part for part in re.split(r"(\d+)", node)]
