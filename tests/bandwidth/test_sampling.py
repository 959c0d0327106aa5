"""Whole readings, stopping rule and all, of generated jobs and links whose true rates are known."""

import math
from collections import Counter
from itertools import count, repeat
from random import Random
from statistics import median

import pytest

from ranksnap.model.bandwidth import LOOK, Reading, Samples
from ranksnap.model.interval import MEAN, UPPER_QUARTILE
from ranksnap.model.sampling import Baseline, Verification
from tests.node.test_lease import LIMITS

USUAL = LIMITS.replace(degraded_below=0.9)
SECONDS = USUAL.bandwidth_seconds
ROUNDS = 25
IDLE = Samples(transport="tcp", idle=True)


def noisy(random, level, scatter, correlation=0.0, stalls=0.0):
    """Each rate resembles the one before. A share of them is cut by a stall."""
    deviation = random.gauss(0, scatter)
    while True:
        deviation = correlation * deviation + random.gauss(0, scatter * math.sqrt(1 - correlation**2))
        yield level * math.exp(deviation) * (random.random() if random.random() < stalls else 1)


def take(rates, number):
    return tuple(next(rates) for _ in range(number))


def counted(rates):
    return Samples(rates=rates, transport="tcp") if any(rates) else IDLE


def source(traffic=None, probe=None):
    def look(wanted):
        rounds = take(probe, ROUNDS) if probe and wanted == "both" else ()
        return Reading(
            traffic=counted(take(traffic, LOOK)) if traffic else IDLE,
            probe=Samples(rates=rounds, others=(0,) * ROUNDS, transport="tcp") if rounds else Samples(),
        )

    return look


def bursty(random, link, size, gap):
    """A job that sends `size` at the link's rate, and rests. In a burst it leaves the probe a third."""
    period = size / link + gap
    now = random.uniform(0, period)

    def sending(number, seconds):
        nonlocal now
        for _ in range(number):
            now += seconds / number
            yield now % period < size / link, link * random.gauss(1, 0.02)

    def look(wanted):
        traffic = counted(tuple(rate * busy for busy, rate in sending(LOOK, SECONDS)))
        if wanted != "both":
            return Reading(traffic=traffic)
        rounds = [(rate / 3, rate * 2 / 3) if busy else (rate, 0) for busy, rate in sending(ROUNDS, SECONDS)]
        rates, others = zip(*rounds, strict=True)
        return Reading(traffic=traffic, probe=Samples(rates=rates, others=others, transport="tcp"))

    return look


def run(reading, look):
    """Returns what each look was for."""
    looks = ["both"]
    while wanted := reading.add(look(looks[-1]), SECONDS * (2 if looks[-1] == "both" else 1)):
        looks.append(wanted)
    return looks


def verify(before, after, hurried=False):
    run(baseline := Baseline(USUAL, hurried=hurried), before)
    looks = run(verification := Verification(USUAL, baseline.reading), after)
    return verification.result, looks


def covers(low, high, truth):
    return low <= truth <= (math.inf if high is None else high)


@pytest.mark.parametrize("statistic", [MEAN, UPPER_QUARTILE], ids=["mean", "upper quartile"])
@pytest.mark.parametrize(("length", "correlation"), [(17, 0), (17, 0.5), (100, 0.8), (300, 0.95)])
def test_the_interval_of_a_ratio_holds_the_truth(statistic, length, correlation):
    random = Random(1)
    ratios = [
        statistic.ratio(*(take(noisy(random, level, 0.2, correlation), length) for level in (100, 70)))
        for _ in range(200)
    ]
    assert sum(covers(ratio.low, ratio.high, 0.7) for ratio in ratios) >= 190
    assert median(ratio.low for ratio in ratios) > 0.4 and median(ratio.high for ratio in ratios) < 1.25


@pytest.mark.parametrize("figure", ["traffic", "probe"])
@pytest.mark.parametrize("truth", [0.5, 0.9])
@pytest.mark.parametrize(("correlation", "stalls"), [(0, 0), (0.8, 0), (0.5, 0.2)])
def test_it_still_does_when_the_readings_stop_as_they_see_fit(figure, truth, correlation, stalls):
    """At the two ratios where a verdict tips, and so where stopping early is most tempting."""
    random = Random(2)
    results = [
        verify(
            *(source(**{figure: noisy(random, level, 0.15, correlation, stalls)}) for level in (1, truth))
        )[0]
        for _ in range(100)
    ]
    assert sum(covers(result.low, result.high, truth) for result in results) >= 95
    assert truth == 0.9 or "comparable" not in {result.verdict for result in results}


@pytest.mark.parametrize("hurried", [False, True], ids=["usual", "preempted"])
@pytest.mark.parametrize(("size", "gap"), [(5, 0.2), (25, 0.7), (150, 2.0), (300, 0.5), (10, 5.0)])
def test_bursts_neither_hide_a_halved_link_nor_feign_one(size, gap, hurried):
    random = Random(3)

    def verdicts(link):
        jobs = ((bursty(random, 100, size, gap), bursty(random, link, size, gap)) for _ in range(20))
        return Counter(verify(*job, hurried)[0].verdict for job in jobs)

    steady, halved = verdicts(100), verdicts(50)
    assert steady["comparable"] >= 18 and not steady["degraded"], steady
    assert halved["degraded"] >= 18 and not halved["comparable"], halved


@pytest.mark.parametrize(("pace", "verdict"), [(88, "comparable"), (75, "comparable"), (50, "degraded")])
@pytest.mark.parametrize("gap", [LOOK, 3 * LOOK])
def test_a_baseline_within_one_burst_is_not_held_against_the_gaps(pace, verdict, gap):
    bursts = (pace * (n % (20 + gap) < 20) for n in count())
    result, _ = verify(source(repeat(100), repeat(100)), source(bursts, repeat(100)))
    assert result.verdict == verdict


def test_a_steady_job_takes_one_look_each_time():
    steady = source(repeat(5), repeat(100))
    assert run(Baseline(USUAL, hurried=False), steady) == ["both"]
    result, looks = verify(steady, steady)
    assert (result.verdict, looks) == ("comparable", ["both"])


def test_noise_is_sampled_until_the_limit_and_is_then_unmeasured():
    random = Random(4)
    wild = source(probe=noisy(random, 100, 2, 0.8))
    result, looks = verify(wild, wild)
    assert result.verdict == "unmeasured" and result.low < 0.5 and "too uneven" in result.notes[0]
    assert 12 - 2 * SECONDS <= len(looks) * 2 * SECONDS <= 12


@pytest.mark.parametrize(
    ("limit", "hurried", "looks"), [(None, False, 4), (1.9, False, 2), (0, False, 1), (60, True, 1)]
)
def test_the_baseline_keeps_to_its_limit_and_probes_no_more_than_it_must(limit, hurried, looks):
    uneven = source((100 * (n % 40 < 5) for n in count()), repeat(100))
    baseline = Baseline(USUAL.replace(baseline_limit_seconds=limit, bandwidth_seconds=0.61), hurried=hurried)
    assert run(baseline, uneven) == ["both", *["traffic"] * (looks - 1)]


def test_a_job_that_is_slow_to_regain_its_speed_is_waited_for():
    late = (100 * (n > 4 * LOOK) for n in count())
    result, _ = verify(source(repeat(100), repeat(900)), source(late, repeat(900)))
    assert result.verdict == "comparable"


@pytest.mark.parametrize("rate", [0, 50])
def test_one_that_never_does_is_degraded_over_a_sound_link(rate):
    result, looks = verify(source(repeat(100), repeat(900)), source(repeat(rate), repeat(900)))
    assert (result.verdict, result.basis, result.ratio) == ("degraded", "traffic", rate / 100)
    assert len(looks) > 15 and looks.count("both") == 1


def test_looks_end_with_the_job():
    looks = iter([source(probe=repeat(10))("both")])
    ended = Reading(traffic=Samples(note="the job has ended"))
    assert len(verify(source(probe=repeat(100)), lambda _: next(looks, ended))[1]) == 2
