"""A reading is made of looks, which go on until it is sure enough or its time is up."""

from collections.abc import Sequence
from statistics import fmean, median
from typing import Literal

from ranksnap.model.attempt import Limits
from ranksnap.model.bandwidth import (
    LOOK,
    Bandwidth,
    Figure,
    Reading,
    Samples,
    compare,
    left_rdma,
    stays_below,
    telling_rounds,
)
from ranksnap.model.interval import MEAN, UPPER_QUARTILE, Estimate

Look = Literal["traffic", "both"]
"""The probe takes bandwidth from the job, so it is left out once it has told enough."""

LOOKS_AT_A_FALL = 3
"""A job needs a moment to get back to speed, and a real slowdown is still there after it."""
_MOST_LOOKS = 32
"""Each adds to the workflow's history, and to the size of the event."""
_NARROW = 0.1
_STEADY = 0.04
"""One look can seem narrow by chance, when the rate wanders. So it must be narrower to stand alone."""


class Baseline:
    """The reading before the pause."""

    def __init__(self, limits: Limits, *, hurried: bool) -> None:
        """A checkpoint is `hurried` if someone is about to kill the job. It then waits for one look only."""
        self._limit = 0.0 if hurried else _or(limits.baseline_limit_seconds, 5 * limits.bandwidth_seconds)
        self._clock = _Clock(limits)
        self._looks: list[Reading] = []

    @property
    def reading(self) -> Reading:
        return _pool(self._looks, warming=False)

    def add(self, look: Reading, seconds: float) -> Look | None:
        """Takes a look that lasted so long, and says what the next one is for, if there is to be one."""
        self._looks.append(look)
        self._clock.add(look, seconds)
        reading, narrow = self.reading, _NARROW if self._looks[1:] else _STEADY
        ways = (way for way in (reading.probe, reading.probe_back) if way.rates)
        if not all(UPPER_QUARTILE.of(telling_rounds(way)).within(narrow) for way in ways):
            return self._clock.allow("both", self._limit)
        if reading.traffic.rates and not MEAN.of(reading.traffic.rates).within(narrow):
            return self._clock.allow("traffic", self._limit)
        return None


class Verification:
    """The reading once the job runs again."""

    def __init__(self, limits: Limits, before: Reading) -> None:
        self._limit = _or(limits.bandwidth_limit_seconds, 20 * limits.bandwidth_seconds)
        self._clock = _Clock(limits)
        self._threshold, self._before = limits.degraded_below, before
        self._looks: list[Reading] = []
        self._wanted: Look | None = "both"
        self._can_probe = True
        self.result: Bandwidth = compare(before, Reading(), self._threshold)

    def add(self, look: Reading, seconds: float) -> Look | None:
        """As `Baseline.add`."""
        self._looks.append(look)
        self._clock.add(look, seconds)
        self.result = result = compare(self._before, _pool(self._looks, warming=True), self._threshold)
        if self._wanted == "both":
            # A probe that fails is slow to, and would fail again.
            self._can_probe = bool(look.probe.rates and not look.probe.note)
        moved = left_rdma(self._before.traffic, look.traffic) or left_rdma(self._before.probe, look.probe)
        self._wanted = None if moved else self._next(result)
        return self._wanted

    def _next(self, result: Bandwidth) -> Look | None:
        if result.probe.verdict == "degraded":
            return "both" if self._can_probe and sum(map(_probed, self._looks)) < LOOKS_AT_A_FALL else None
        wanted: Look = "both" if self._probe_is_open(result.probe) else "traffic"
        if result.verdict == "degraded" and len(self._looks) < LOOKS_AT_A_FALL:
            return wanted
        if wanted == "both" or self._traffic_is_open(result.traffic):
            return self._clock.allow(wanted, self._limit)
        return None

    def _probe_is_open(self, probe: Figure) -> bool:
        if probe.low is None or not self._can_probe:
            return False
        if probe.verdict == "unmeasured" or self._hasty(
            UPPER_QUARTILE.of(telling_rounds(probe.samples_after))
        ):
            return True
        return probe.low < self._threshold and _shorter(probe)

    def _traffic_is_open(self, traffic: Figure) -> bool:
        if traffic.low is None or traffic.samples_after.note:
            return False
        # A fall may be a phase of the job's, so it gets all the time that there is to pass.
        if traffic.verdict == "degraded" or stays_below(traffic, self._threshold):
            return True
        if not MEAN.of(traffic.samples_before.rates).within(0.5):  # No look can make up for that.
            return False
        after = MEAN.of(traffic.samples_after.rates)
        sure = traffic.low >= self._threshold or after.within(_NARROW)
        return self._hasty(after) or (not sure and _shorter(traffic))

    def _hasty(self, after: Estimate) -> bool:
        return len(self._looks) == 1 and not after.within(_STEADY)


def _shorter(figure: Figure) -> bool:
    """Past this length, the baseline is what keeps the interval wide."""
    return len(figure.samples_after.rates) < 2 * len(figure.samples_before.rates)


class _Clock:
    def __init__(self, limits: Limits) -> None:
        self._spent, self._looks = 0.0, 0
        self._lasts: dict[Look, float] = {"traffic": limits.bandwidth_seconds, "both": 0.0}

    def add(self, look: Reading, seconds: float) -> None:
        self._spent, self._looks = self._spent + seconds, self._looks + 1
        self._lasts["both" if _probed(look) else "traffic"] = seconds

    def allow(self, look: Look, limit: float) -> Look | None:
        """None if it would end past the limit, to judge by the last of its kind."""
        return look if self._looks < _MOST_LOOKS and self._spent + self._lasts[look] <= limit else None


def _or(setting: float | None, default: float) -> float:
    return default if setting is None else setting


def _probed(look: Reading) -> bool:
    return look.probe != Samples()


def _pool(looks: Sequence[Reading], *, warming: bool) -> Reading:
    """A job that is `warming` is regaining its speed, so the first third of the looks is left out."""

    def kept(some: Sequence[Reading]) -> Sequence[Reading]:
        return some[len(some) // 3 :] if warming else some

    probed = kept([look for look in looks if _probed(look)])
    return Reading(
        traffic=_joined([look.traffic for look in kept(looks)]),
        probe=_joined([look.probe for look in probed]),
        probe_back=_joined([look.probe_back for look in probed]),
    )


def _joined(parts: Sequence[Samples]) -> Samples:
    if not parts:
        return Samples()
    rates = tuple(rate for part in parts for rate in part.rates or (0.0,) * LOOK * part.idle)
    others = tuple(rate for part in parts for rate in part.others)
    return Samples(
        rates=rates if any(rates) else (),
        others=others if len(others) == len(rates) else (),
        transport=next((part.transport for part in reversed(parts) if part.transport), None),
        idle=all(part.idle for part in parts),
        cpu_share=fmean(part.cpu_share for part in parts),
        note=next((part.note for part in reversed(parts) if part.note), None),
    )


def looked_again(before: Reading, after: Reading, threshold: float) -> bool:
    """The rule of the releases that gave no interval. Their workflows need it to replay."""
    cpu = min(after.traffic.cpu_share / before.traffic.cpu_share, 1.0)

    def fell(old: Samples, new: Samples) -> bool:
        now = new.rates or ((0.0,) if new.idle else ())
        if not (any(old.rates) and now):
            return False
        floor = min(cpu * sorted(old.rates)[len(old.rates) // 8], median(old.rates) or fmean(old.rates))
        return max(now) < threshold * floor or (not any(now) and median(old.rates) > 0) or left_rdma(old, new)

    return fell(before.traffic, after.traffic) or fell(before.probe, after.probe)
