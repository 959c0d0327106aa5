"""An operation as one HTML page, which loads nothing and runs no script."""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from datetime import UTC
from importlib import resources
from statistics import median
from typing import NamedTuple

import jinja2

from ranksnap.api.schemas import LinkedOperation
from ranksnap.cli import report
from ranksnap.cli.output import size
from ranksnap.cli.timeline import Bar, Timeline
from ranksnap.model.bandwidth import Figure
from ranksnap.model.job import NodeLog
from ranksnap.model.operation import DRY_RUN_NOTE
from ranksnap.model.retention import StoredCheckpoint

# Neighbouring steps must differ, and red is kept for failures.
_COLOURS = (
    *("#8c9bab", "#4e9fd1", "#e9b02e", "#2b9f78", "#b07cc6", "#1f5fa8"),
    *("#9bc53d", "#e98a3c", "#56c4c0", "#8a6a4f", "#6f6fd8", "#c7b98b"),
)
_LOG_LINES = 40
_MOST_LOGS = 8


class _Step(NamedTuple):
    """One step, over all the nodes that ran it."""

    style: str
    seconds: defaultdict[str, float]
    """By node."""
    failed: set[str]


def render(operation: LinkedOperation, saved: StoredCheckpoint | None, logs: Sequence[NodeLog]) -> str:
    timeline = Timeline(operation)
    names = dict.fromkeys(bar.step for bar in timeline.bars)
    colours = {step: number % len(_COLOURS) for number, step in enumerate(names)}

    def style(bar: Bar) -> str:
        return f"c{colours[bar.step]}" + (" undo" if bar.state == "undone" else "")

    environment = jinja2.Environment(
        autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    environment.filters |= {
        "size": size,
        "median": median,
        "words": report.words,
        "rates": report.rates,
        "share": lambda seconds: f"{100 * seconds / timeline.seconds:.2f}%",
        "utc": lambda time: time.astimezone(UTC).strftime("%Y-%m-%d %H:%M:%S UTC"),
        "tail": lambda text: "\n".join(text.splitlines()[-_LOG_LINES:]),
    }
    template = environment.from_string(resources.files(__package__).joinpath("page.html").read_text("utf-8"))
    link = operation.temporal_ui or ""
    figures = {"The job's traffic": operation.bandwidth.traffic, "The probe": operation.bandwidth.probe}
    return template.render(
        operation=operation,
        saved=saved,
        dry_run_note=DRY_RUN_NOTE,
        rehearsal=report.rehearsal(operation, saved),
        timeline=timeline,
        ticks=_ticks(timeline.seconds),
        # With many nodes, those that failed must not have to be looked for.
        lanes=sorted(timeline.lanes, key=lambda lane: len(timeline.lanes) > 16 and not lane.failed),
        steps=_steps(timeline, style),
        style=style,
        colours=_COLOURS,
        charts=[(name, figure, top) for name, figure in figures.items() if (top := _highest(figure))],
        logs=[log for log in logs if log.text][:_MOST_LOGS],
        link=link if link.startswith(("http://", "https://")) else None,
    )


def _steps(timeline: Timeline, style: Callable[[Bar], str]) -> dict[str, _Step]:
    steps: dict[str, _Step] = {}
    for bar in timeline.bars:
        steps.setdefault(bar.label, _Step(style(bar), defaultdict(float), set()))
    for lane in timeline.lanes:
        for bar in lane.bars:
            steps[bar.label].seconds[lane.node] += bar.seconds
            if bar.failed:
                steps[bar.label].failed.add(lane.node)
    return steps


def _ticks(seconds: float) -> list[float]:
    unit = 10.0 ** math.floor(math.log10(seconds / 8))
    step = next(unit * factor for factor in (1, 2, 5, 10) if seconds / (unit * factor) <= 8)
    return [step * number for number in range(math.ceil(seconds * 0.97 / step))]


def _highest(figure: Figure) -> float:
    return max((*figure.samples_before.carried, *figure.samples_after.carried), default=0.0)
