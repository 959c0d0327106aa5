"""How far the level of a series of rates can be trusted, and the ratio of two such levels.

Neighbouring samples are alike, so they are not counted one by one. A series is cut into eight batches,
which grow with it, and its uncertainty is taken from how much those differ.
"""

import math
from collections.abc import Callable, Sequence
from itertools import pairwise
from statistics import fmean, median
from typing import NamedTuple

BATCHES = 8
_T = 3.5
"""Student's t for eight batches at 99%. That leaves 95% for a reading that stops once it looks narrow."""
_Z = 2.58
"""The same for samples that are known to be independent."""
_MOST_CORRELATION = 0.6
_FINEST = 0.02
"""No reading is trusted more closely than this, however steady."""
_MOST_STRETCHES = 64
_QUARTILE = 0.75
_FREAKS = 24
"""One sample in so many may be too high, when a shaper or a counter catches up after a stall."""

Series = Sequence[float]


class Estimate(NamedTuple):
    low: float
    value: float
    high: float

    def within(self, share: float) -> bool:
        return (1 - share) * self.value <= self.low and self.high <= (1 + share) * self.value


class Statistic(NamedTuple):
    level: Callable[[Series], float]
    bounds: Callable[[Series], tuple[float, float]]

    def of(self, series: Series) -> Estimate:
        value = self.level(series)
        low, high = self.bounds(series) if len(series) >= BATCHES else (min(series) / 2, max(series) * 2)
        return Estimate(max(min(low, value * (1 - _FINEST)), 0.0), value, max(high, value * (1 + _FINEST)))

    def stretches(self, series: Series, length: int) -> list[float]:
        """What shorter readings, taken at other moments, would have shown."""
        starts = range(max(len(series) - length, 0) + 1)
        return [self.level(series[n : n + length]) for n in starts[:: len(starts) // _MOST_STRETCHES + 1]]

    def ratio(self, before: Series, after: Series) -> Estimate:
        """After over before, whose level must not be zero. `high` is infinite if that might have been."""
        old, new = self.of(before), self.of(after)
        value = new.value / old.value
        low = value / _together(new.low, new.value, old.value, old.high)
        high = value * _together(new.value, new.high, old.low, old.value) if value else _over(0.0, old.low)
        # The shorter reading may have caught the job in one phase, and look steady. The longer one shows
        # what else it could have caught.
        if len(before) <= len(after):
            others = [level / old.value for level in self.stretches(after, len(before))]
        else:
            others = [_over(new.value, level) for level in self.stretches(before, len(after))]
        return Estimate(min(low, *others), value, max(high, *others))


def _over(top: float, bottom: float) -> float:
    return top / bottom if bottom else math.inf


def _together(low: float, high: float, other_low: float, other_high: float) -> float:
    """The factor by which two independent errors can move a ratio."""
    return math.exp(math.hypot(math.log(_over(high, low)), math.log(_over(other_high, other_low))))


def _margin(series: Series) -> float:
    """Of the mean."""
    cuts = [len(series) * n // BATCHES for n in range(BATCHES + 1)]
    means = [fmean(series[start:end]) for start, end in pairwise(cuts)]
    centre = fmean(means)
    if not (squares := sum((mean - centre) ** 2 for mean in means)):
        return 0.0
    # Batches that still resemble their neighbours count for less. So few always seem 1/BATCHES less alike.
    alike = sum((a - centre) * (b - centre) for a, b in pairwise(means)) / squares + 1 / BATCHES
    alike = min(max(alike, 0.0), _MOST_CORRELATION)
    return _T * math.sqrt(squares / (BATCHES - 1) / BATCHES * (1 + alike) / (1 - alike))


def _around_mean(series: Series) -> tuple[float, float]:
    mean, margin = fmean(series), _margin(series)
    return mean - margin, mean + margin


def _upper_quartile(series: Series) -> float:
    return sorted(series)[int(_QUARTILE * len(series))]


def _around_upper_quartile(series: Series) -> tuple[float, float]:
    """Woodruff's interval: the margin of the share of samples below the quartile, turned back into rates."""
    ordered, count = sorted(series), len(series)
    independent = _Z * math.sqrt(_QUARTILE * (1 - _QUARTILE) / count)
    quartile = _upper_quartile(series)
    margin = max(_margin([rate < quartile for rate in series]), independent)
    first, last = int((_QUARTILE - margin) * count), int((_QUARTILE + margin) * count)
    top = count - 1 - count // _FREAKS
    # Where the margin runs past the samples, their spread says how far they would have gone on.
    high = ordered[last] if last <= top else max(ordered[top], quartile + 2 * (quartile - median(ordered)))
    return ordered[max(first, 0)], high


MEAN = Statistic(fmean, _around_mean)
UPPER_QUARTILE = Statistic(_upper_quartile, _around_upper_quartile)
"""For samples that a disturbance can only lower."""
