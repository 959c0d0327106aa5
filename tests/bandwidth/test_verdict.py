import pytest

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
    assert getattr(result, figure).ratio == rate / 100
    if verdict == "degraded":
        assert (result.basis, result.before, result.after) == (figure, 100, rate)
    assert Bandwidth.model_validate_json(result.model_dump_json()) == result


def test_a_fall_within_the_spread_is_noise():
    before, after = samples(17 << 20, 26 << 20, 32 << 20), samples(12 << 20, 17 << 20, 20 << 20)
    result = compare(Reading(probe=before), Reading(probe=after), 0.9)
    assert result.verdict == "comparable"
    assert result.notes == (
        "the probe fell to 0.65x, which is within the noise: "
        "samples ran from 17.00 to 32.00 MiB/s before, and from 12.00 to 20.00 MiB/s after",
    )


@pytest.mark.parametrize(("rate", "verdict"), [(50, "comparable"), (30, "degraded")])
def test_an_overloaded_node_excuses_a_fall_only_as_deep_as_its_own(rate, verdict):
    after = combine([steady(rate).model_copy(update={"cpu_share": 0.5}), IDLE], [])
    result = compare(Reading(traffic=steady(100)), after, 0.9)
    assert result.verdict == verdict and "overloaded, with 50%" in result.notes[-1]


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
        (samples(0, 0, 0, 0, 100), IDLE, "comparable"),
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
