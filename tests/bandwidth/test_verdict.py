import pytest

from ranksnap.cli import report
from ranksnap.model.bandwidth import Bandwidth, Reading, Samples, combine, compare

IDLE = Samples(transport="tcp", idle=True)


def samples(*rates, transport="tcp"):
    return Samples(rates=rates, transport=transport)


def steady(rate, transport="tcp"):
    return samples(*[rate * (1 + n / 1000) for n in range(-8, 9)], transport=transport)


@pytest.mark.parametrize("figure", ["traffic", "probe"])
@pytest.mark.parametrize(
    ("rate", "threshold", "verdict"),
    [(120, 0.9, "comparable"), (91, 0.9, "comparable"), (87, 0.9, "degraded"), (87, 0.8, "comparable")],
)
def test_either_figure_is_held_to_the_threshold(figure, rate, threshold, verdict):
    before = Reading(traffic=steady(100), probe=steady(100))
    result = compare(before, before.model_copy(update={figure: steady(rate)}), threshold)
    assert result.verdict == verdict
    assert getattr(result, figure).ratio == pytest.approx(rate / 100)
    if verdict == "degraded":
        assert (result.basis, round(result.before), round(result.after)) == (figure, 100, rate)
    assert Bandwidth.model_validate_json(result.model_dump_json()) == result


def scattered(rate, by):
    return samples(*[rate * by ** ((n * 7 % 17 - 8) / 8) for n in range(17)])


def beside(own, others):
    """A probe that had the link to itself in none of its rounds."""
    return steady(own).replace(others=(others,) * 17)


@pytest.mark.parametrize(
    ("rate", "by", "verdict", "note"),
    [
        (85, 1.2, "comparable", "fell to 0.85x, which is within the noise"),
        (100, 3, "unmeasured", "too uneven to tell whether it fell to half"),
        (69, 1.3, "unmeasured", "too uneven to tell whether it fell to half"),
    ],
    ids=["a small fall", "no fall that shows", "nearer to half"],
)
def test_noise_is_comparable_only_where_it_cannot_hide_a_fall_to_half(rate, by, verdict, note):
    result = compare(Reading(probe=scattered(100, by)), Reading(probe=scattered(rate, by)), 0.9)
    assert (result.verdict, result.basis) == (verdict, "probe") and note in result.notes[0]
    assert result.low < result.ratio < result.high


def test_the_interval_is_printed_and_an_event_from_an_earlier_release_has_none():
    result = compare(Reading(probe=steady(100)), Reading(probe=steady(100)), 0.9)
    assert report.rates(result).endswith(" after (1.00x, 95% interval 0.97 to 1.03)")
    assert report.rates(result.replace(low=None, high=None)).endswith(" after (1.00x)")

    endless = compare(Reading(traffic=samples(*[0] * 16, 17)), Reading(traffic=steady(99)), 0.9)
    assert endless.verdict == "unmeasured" and endless.low > 1
    assert endless.high is None and report.rates(endless).endswith(" or more)")
    assert Bandwidth.model_validate_json(endless.model_dump_json()) == endless


@pytest.mark.parametrize(("rate", "verdict"), [(52, "unmeasured"), (30, "degraded")])
def test_an_overloaded_node_excuses_a_fall_only_as_deep_as_its_own(rate, verdict):
    after = combine([steady(rate).replace(cpu_share=0.5), IDLE], [])
    result = compare(Reading(traffic=steady(100)), after, 0.9)
    assert result.verdict == verdict and "overloaded, with 50%" in result.notes[-1]


@pytest.mark.parametrize(("best", "verdict"), [(50, "degraded"), (100, "unmeasured")])
def test_load_excuses_a_probe_only_if_its_best_rounds_were_fast(best, verdict):
    after = Reading(traffic=IDLE.replace(cpu_share=0.3), probe=samples(*([50] * 7 + [best]) * 8))
    assert compare(Reading(probe=steady(100)), after, 0.9).verdict == verdict


def test_a_baseline_that_load_held_to_half_does_not_hide_a_halved_link():
    before = Reading(traffic=IDLE.replace(cpu_share=0.3), probe=samples(*([50] * 7 + [100]) * 8))
    assert compare(before, Reading(probe=steady(50)), 0.9).verdict == "unmeasured"


@pytest.mark.parametrize(
    ("before", "after", "verdict"),
    [
        (beside(100, 0), beside(30, 70), "comparable"),
        (beside(50, 50), beside(50, 0), "unmeasured"),
        (beside(30, 70), beside(30, 20), "degraded"),
    ],
    ids=["a burst after", "a burst before, and half the link after", "bursts both times"],
)
def test_what_the_job_takes_from_the_probe_is_counted(before, after, verdict):
    assert compare(Reading(probe=before), Reading(probe=after), 0.9).verdict == verdict


def test_a_job_that_mostly_computes_does_not_vouch_for_its_link():
    def verdict(traffic, before, after):
        return compare(
            Reading(traffic=traffic, probe=before), Reading(traffic=traffic, probe=after), 0.9
        ).verdict

    bursts, blocked = samples(*[0, 9] * 32), Samples(note="refused")
    assert verdict(steady(1), scattered(100, 3), scattered(100, 3)) == "unmeasured"
    assert verdict(steady(1), steady(100), blocked) == "unmeasured"
    assert verdict(bursts, blocked, blocked) == "unmeasured"
    assert verdict(steady(1), blocked, blocked) == "comparable"
    assert verdict(bursts, Samples(), Samples()) == "comparable"  # on one node


def test_a_node_or_a_pair_that_gave_no_figure_leaves_it_unmeasured():
    before = Reading(traffic=steady(100), probe=steady(900))
    lost = Samples(note="n4: no answer")
    result = compare(before, combine([steady(50), lost], [steady(900), lost]), 0.9)
    assert result.verdict == result.traffic.verdict == result.probe.verdict == "unmeasured"


@pytest.mark.parametrize("way", ["probe", "probe_back"])
def test_a_fall_in_either_direction_counts(way):
    before = Reading(probe=steady(100), probe_back=steady(1000))
    after = before.replace(**{way: steady(getattr(before, way).rates[8] / 2)})
    assert compare(before, after, 0.9).verdict == "degraded"


@pytest.mark.parametrize(
    ("traffic", "was", "now", "verdict"),
    [
        (IDLE, 100, 100, "comparable"),
        (IDLE, 100, 50, "degraded"),
        (samples(*[100, 100, 100, 0] * 4), 50, 50, "unmeasured"),
    ],
    ids=["steady", "halved", "halved, after a probe that the job held to half"],
)
def test_a_baseline_of_an_earlier_release_gets_the_verdict_that_it_can_bear(traffic, was, now, verdict):
    stored = Reading(traffic=traffic, probe=steady(was)).model_dump(
        exclude={"probe_back": True, "probe": {"others"}, "traffic": {"others"}}
    )
    after = Reading(traffic=traffic, probe=beside(now, 0), probe_back=beside(now, 0))
    result = compare(Reading.model_validate(stored), after, 0.9)
    assert result.verdict == verdict and "earlier release" in result.notes[-1]


def test_a_baseline_that_fell_within_one_burst_does_not_make_the_gaps_a_fall():
    """The job's period is that of the batches, which therefore all agree."""
    after = Reading(traffic=samples(*([100] * 17 + [0] * 17) * 8), probe=steady(900))
    assert compare(Reading(traffic=steady(100), probe=steady(900)), after, 0.9).verdict == "comparable"


def test_one_stall_before_does_not_hide_a_slowdown():
    before = Reading(traffic=samples(0, *[100] * 15))
    assert compare(before, Reading(traffic=steady(10)), 0.9).verdict == "degraded"


def test_with_neither_figure_it_is_unmeasured():
    assert compare(Reading(), Reading(), 0.9) == Bandwidth()
    assert compare(Reading(traffic=steady(1)), Reading(), 0.9).notes == ()
    failed = Reading(traffic=steady(1), probe=Samples(note="timed out"))
    result = compare(Reading(traffic=IDLE, probe=steady(1)), failed, 0.9)
    assert result.verdict == "unmeasured" and "the probe after: timed out" in result.notes


@pytest.mark.parametrize(
    ("before", "after", "verdict"),
    [
        (steady(100), IDLE, "degraded"),
        (samples(0, 0, 5, 5, 5), IDLE, "degraded"),
        (samples(0, 0, 0, 0, 100), IDLE, "unmeasured"),
        (steady(100), Samples(note="the job has ended"), "comparable"),
    ],
    ids=["steady", "with stalls", "rare bursts", "ended"],
)
def test_traffic_that_does_not_come_back_is_always_reported(before, after, verdict):
    result = compare(Reading(traffic=before, probe=steady(9)), Reading(traffic=after, probe=steady(9)), 0.9)
    assert result.verdict == verdict
    assert "the job's traffic was seen before, but not after" in result.notes


def test_falling_back_to_tcp_is_degraded_at_any_speed():
    result = compare(Reading(traffic=steady(1, "rdma")), Reading(traffic=steady(2)), 0.9)
    assert result.verdict == "degraded" and "over TCP after" in result.notes[0]


def test_a_reading_has_the_sum_of_the_traffic_and_the_slowest_link():
    reading = combine([samples(1, 2), IDLE, samples(10, 20)], [steady(50), steady(5), Samples(note="no")])
    assert reading.traffic == samples(11, 22)
    assert (reading.probe.rates, reading.probe.note) == (steady(5).rates, "no")
    assert combine([IDLE, IDLE], []).traffic.idle


def test_a_reading_of_many_nodes_stays_small():
    nodes = [steady(1e9).model_copy(update={"note": f"from n{n}"}) for n in range(1024)]
    assert len(combine(nodes, nodes).model_dump_json()) < 2000
