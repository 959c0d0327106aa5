"""Bandwidth before and after an operation, and the verdict. Every rate is in bytes per second."""

import math
from collections.abc import Iterator, Sequence
from statistics import fmean, median, quantiles
from typing import Literal, NamedTuple

from ranksnap.model.interval import BATCHES, MEAN, UPPER_QUARTILE, Estimate, Series
from ranksnap.model.record import Record

Transport = Literal["rdma", "tcp"]
Verdict = Literal["comparable", "degraded", "unmeasured"]
Basis = Literal["traffic", "probe"]

LOOK = 17
"""About how many samples of a job's traffic one look gives."""
_HALF = 0.5
_NEARER_TO_HALF = math.sqrt(_HALF)
_LITTLE = 0.25
"""Other traffic up to this share of the probe's own, its headers included, leaves a round undisturbed."""
_MAX_NOTES = 4
_WORST_FIRST = ("degraded", "unmeasured", "comparable")
_level = UPPER_QUARTILE.level
"""Of a probe. A stall only ever slows a round, and so does a burst that holds up its requests."""


class Samples(Record):
    """One node's result."""

    rates: tuple[float, ...] = ()
    """Of consecutive short intervals. Empty if nothing could be measured, or nothing moved."""
    transport: Transport | None = None
    idle: bool = False
    """The job is alive and its counters were read, but they stood still."""
    cpu_share: float = 1.0
    """How much of a core a process could have meanwhile. Below 1 only on an overloaded node."""
    note: str | None = None
    others: tuple[float, ...] = ()
    """Of a probe: what else the link carried during each of `rates`. Empty if that is not known."""

    @property
    def carried(self) -> tuple[float, ...]:
        return tuple(map(sum, zip(self.rates, self.others, strict=True))) if self.others else self.rates


class ProbeAddress(Record):
    """Where a one-shot probe server waits."""

    host: str
    port: int
    token: str
    transport: Transport = "tcp"
    error: str | None = None
    """Why no server could be opened."""
    both_ways: bool = False
    """The server can measure the other direction too."""


class Reading(Record):
    """One measurement of a whole job."""

    traffic: Samples = Samples()
    """The job's own, summed over its nodes."""
    probe: Samples = Samples()
    """Of the slowest pair of nodes."""
    probe_back: Samples = Samples()
    """The same in the other direction."""


class Figure(Record):
    """One of the two figures: its levels, and the samples behind them."""

    before: float | None = None
    after: float | None = None
    ratio: float | None = None
    low: float | None = None
    high: float | None = None
    """With `low`, the 95% interval of `ratio`. None beside a `low` means that it has no upper end."""
    spread: float | None = None
    """How far `after` may fall short of the threshold before that counts as more than noise."""
    verdict: Verdict = "unmeasured"
    samples_before: Samples = Samples()
    samples_after: Samples = Samples()


class Bandwidth(Record):
    before: float | None = None
    after: float | None = None
    ratio: float | None = None
    low: float | None = None
    high: float | None = None
    verdict: Verdict = "unmeasured"
    basis: Basis | None = None
    """The figure that `before`, `after`, `ratio`, `low` and `high` repeat."""
    traffic: Figure = Figure()
    probe: Figure = Figure()
    notes: tuple[str, ...] = ()


def combine(traffic: Sequence[Samples], probes: Sequence[Samples], back: Sequence[Samples] = ()) -> Reading:
    """One look at a job, from its nodes' results. Its size does not grow with their number."""
    return Reading(traffic=_total(traffic), probe=_slowest(probes), probe_back=_slowest(back))


def compare(before: Reading, after: Reading, threshold: float) -> Bandwidth:
    """`degraded` if either figure is, and `comparable` only if a fall to half is ruled out."""
    # TCP and Soft-RoCE go only as fast as the CPU lets them, so a change in load counts as noise.
    cpu = after.traffic.cpu_share / before.traffic.cpu_share
    traffic = _traffic(before.traffic, after.traffic, threshold, cpu)
    ways = [(before.probe, after.probe)]
    if before.probe_back.rates and after.probe_back.rates:
        ways.append((before.probe_back, after.probe_back))
    probe = min(
        (_probe(old, new, before.traffic, threshold, cpu) for old, new in ways),
        key=lambda figure: (_WORST_FIRST.index(figure.verdict), figure.low),
    )
    verdict, basis, reason = _decide(traffic, probe)
    notes = [*_remarks("the job's traffic", traffic, threshold), *_remarks("the probe", probe, threshold)]
    notes += [reason] if reason else []
    if before.probe.rates and after.probe_back.rates and not before.probe_back.rates:
        notes.append("an earlier release took the baseline, in one short look at one direction of the link")
    if cpu < threshold and any(f.ratio and f.ratio < threshold for f in (traffic, probe)):
        notes.append(f"a node was overloaded, with {cpu:.0%} of the CPU time that it had before")
    shown = {"traffic": traffic, "probe": probe, None: Figure()}[basis]
    return Bandwidth(
        **shown.model_dump(include={"before", "after", "ratio", "low", "high"}),
        verdict=verdict,
        basis=basis,
        traffic=traffic,
        probe=probe,
        # Nothing was tried if the job was stopped, or the operation cancelled.
        notes=() if after == Reading() else tuple(notes),
    )


def stays_below(traffic: Figure, share: float) -> bool:
    """Not for the length of one look did the job send that share of what it had averaged before."""
    if traffic.before is None or traffic.after is None:
        return False
    return max(MEAN.stretches(traffic.samples_after.rates or (0.0,), LOOK)) < share * traffic.before


def left_rdma(before: Samples, after: Samples) -> bool:
    return before.transport == "rdma" and after.transport == "tcp" and any(after.rates)


def telling_rounds(probe: Samples) -> Series:
    """Those that had the link to themselves, if there are enough of them."""
    alone = _rounds(probe).alone
    return alone if len(alone) >= BATCHES else probe.carried


def _total(nodes: Sequence[Samples]) -> Samples:
    active = [node for node in nodes if node.rates]
    transports = {node.transport for node in active or nodes}
    return Samples(
        rates=tuple(map(sum, zip(*(node.rates for node in active), strict=False))),
        transport="rdma" if "rdma" in transports else "tcp" if "tcp" in transports else None,
        idle=bool(nodes) and all(node.idle for node in nodes),
        cpu_share=min((node.cpu_share for node in nodes), default=1.0),
        note=_joined(nodes),
    )


def _slowest(pairs: Sequence[Samples]) -> Samples:
    measured = (pair for pair in pairs if pair.rates)
    slowest = min(measured, key=lambda pair: _level(telling_rounds(pair)), default=Samples())
    return slowest.replace(note=_joined(pairs))


def _joined(results: Sequence[Samples]) -> str | None:
    notes = list(dict.fromkeys(result.note for result in results if result.note))
    more = [f"and {len(notes) - _MAX_NOTES} more"] if len(notes) > _MAX_NOTES else []
    return "; ".join(notes[:_MAX_NOTES] + more) or None


def _decide(traffic: Figure, probe: Figure) -> tuple[Verdict, Basis | None, str | None]:
    """The verdict, the figure that it rests on, and a reason that the figures do not give."""
    if "degraded" in (traffic.verdict, probe.verdict):
        return "degraded", "traffic" if traffic.verdict == "degraded" else "probe", None
    if stays_below(traffic, _HALF):
        return "unmeasured", "traffic", None
    if probe.verdict == "comparable":
        return "comparable", "traffic" if traffic.verdict == "comparable" else "probe", None
    # A job that mostly computes sends nearly as much over half a link. So its traffic cannot stand in for
    # a probe that was unsure or has stopped working, nor for any probe if it has gaps.
    if probe.ratio is not None:
        return "unmeasured", "probe", None
    if traffic.verdict != "comparable":
        return "unmeasured", None if traffic.ratio is None else "traffic", None
    has_link = probe.samples_before.note or probe.samples_after.note or probe.after
    if probe.before or (has_link and not all(traffic.samples_after.rates)):
        return "unmeasured", "traffic", "without the probe, a slower link could have been missed"
    return "comparable", "traffic", None


def _traffic(before: Samples, after: Samples, threshold: float, cpu: float) -> Figure:
    now = after.rates or ((0.0,) * len(before.rates) if after.idle and any(before.rates) else ())
    figure = Figure(
        before=fmean(before.rates) if any(before.rates) else None,
        after=fmean(now) if now else None,
        samples_before=before,
        samples_after=after,
    )
    if figure.before is None or figure.after is None:
        return figure
    ratio = MEAN.ratio(before.rates, now)
    if not figure.after and median(before.rates):  # After rare bursts, silence may be only the next gap.
        ratio = Estimate(0.0, 0.0, 0.0)
    if ratio.high < threshold and _caught_one_phase(before.rates, now):
        ratio = ratio._replace(high=math.inf)
    figure = _judged(figure, ratio._replace(high=ratio.high / min(cpu, 1.0)), threshold)
    # A sum that lacks a node says nothing about the job.
    return figure.replace(verdict="unmeasured") if before.note != after.note else figure


def _caught_one_phase(before: Series, after: Series) -> bool:
    """The job has phases, and its busy one is much like the baseline. A small fall there may be chance."""
    levels = MEAN.stretches(after, len(before))
    return min(levels) < _HALF * max(levels) and max(levels) > _NEARER_TO_HALF * fmean(before)


class _Rounds(NamedTuple):
    """What the link carried in a probe's rounds, by whether other traffic competed."""

    alone: list[float]
    shared: list[float]


def _rounds(probe: Samples) -> _Rounds:
    rounds = _Rounds([], [])
    for own, others in zip(probe.rates, probe.others, strict=False):
        (rounds.alone if others <= _LITTLE * own else rounds.shared).append(own + others)
    return rounds


def _alike(before: Samples, after: Samples, job: Samples) -> tuple[Series, Series, float, float]:
    """Rounds that can be held against each other, and the factors that the job's part in them leaves open.

    Alone, a probe would get at least what it got beside the job, and at most what the two got together.
    """
    if before.others and after.others:
        for old, new in zip(_rounds(before), _rounds(after), strict=True):
            if min(len(old), len(new)) >= BATCHES:
                return old, new, 1.0, 1.0
        old_rounds = telling_rounds(before)
        return old_rounds, telling_rounds(after), 1.0, max(_level(old_rounds) / _level(before.rates), 1.0)
    # An earlier release, or a card with slow counters, does not say what else the link carried.
    beside = 1 + (fmean(job.rates) / _level(before.rates) if job.rates else 0.0)
    if len(alone := _rounds(after).alone) >= BATCHES:
        return before.rates, alone, 1 / beside, 1.0
    if job.rates and MEAN.of(job.rates).within(
        _LITTLE
    ):  # A job that never lets up takes its part both times.
        beside = 1.0
    return before.rates, after.rates, 1 / beside, beside


def _probe(before: Samples, after: Samples, job: Samples, threshold: float, cpu: float) -> Figure:
    figure = Figure(samples_before=before, samples_after=after)
    if not (any(before.rates) and after.rates):
        levels = (_level(telling_rounds(side)) if any(side.rates) else None for side in (before, after))
        return figure.replace(**dict(zip(("before", "after"), levels, strict=True)))
    old, new, down, up = _alike(before, after, job)
    low, value, high = UPPER_QUARTILE.ratio(old, new)
    # Load may have slowed either reading. But it only ever lowers a round, so the best ones bound its part.
    # Soft-RoCE is the exception: its work is the kernel's, which the probe's priority does not speed up.
    best = math.inf if after.transport == "rdma" else _best(new)
    high = max(high, min(high / cpu, best / _level(old)))
    low = min(low, low * max(1 / cpu, _level(old) / _best(old)))
    figure = figure.replace(before=_level(old), after=_level(new))
    figure = _judged(figure, Estimate(low * down, value, high * up), threshold)
    # The pair whose probe failed may be the slow one.
    return figure.replace(verdict="unmeasured") if after.note and figure.verdict == "comparable" else figure


def _best(rounds: Series) -> float:
    return quantiles(rounds, n=10, method="inclusive")[-1] if rounds[1:] else math.inf


def _judged(figure: Figure, ratio: Estimate, threshold: float) -> Figure:
    verdict: Verdict = "unmeasured"
    if ratio.high < threshold or left_rdma(figure.samples_before, figure.samples_after):
        verdict = "degraded"
    elif math.isinf(ratio.high):  # The baseline caught too little of the job to stand for it.
        verdict = "unmeasured"
    # A halved link shows as a little over half, since a round also takes time that its rate does not set.
    elif ratio.low >= threshold or (ratio.low > _HALF and ratio.value > _NEARER_TO_HALF):
        verdict = "comparable"
    figure = figure.replace(ratio=ratio.value, low=ratio.low, verdict=verdict)
    if math.isinf(ratio.high):
        return figure
    return figure.replace(high=ratio.high, spread=(ratio.high - ratio.value) * (figure.before or 0.0))


def _remarks(name: str, figure: Figure, threshold: float) -> Iterator[str]:
    before, after = figure.samples_before, figure.samples_after
    yield from (f"{name} {when}: {s.note}" for when, s in (("before", before), ("after", after)) if s.note)
    if figure.before and not figure.after:
        yield f"{name} was seen before, but not after"
    elif figure.before and left_rdma(before, after):
        yield f"{name} went over RDMA before, and over TCP after"
    elif figure.verdict == "unmeasured" and figure.ratio and not (before.note or after.note):
        yield f"{name} was too uneven to tell whether it fell to half"
    elif figure.verdict == "comparable" and figure.ratio and figure.ratio < threshold:
        yield f"{name} fell to {figure.ratio:.2f}x, which is within the noise"
