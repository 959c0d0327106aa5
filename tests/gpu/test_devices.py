import pytest

from ranksnap.model.errors import Refused
from ranksnap.model.gpu import Gpu, GpuUse, Grant, cautions, choose_capture, plan_devices, visible


def node(*uuids, driver="580.1", name="H100"):
    gpus = tuple(Gpu(uuid=uuid, name=name) for uuid in uuids)
    return GpuUse(ranks=(3,), gpus=gpus, driver=driver, capture="cuda-checkpoint")


@pytest.mark.parametrize(
    ("machine", "driver", "has_binary", "expected"),
    [
        ("x86_64", "550.54.14", True, "cuda-checkpoint"),
        ("x86_64", "570.86", False, "driver-binding"),
        ("aarch64", "595.1", True, "cuda-checkpoint"),
        ("aarch64", "595.1", False, "driver-binding"),
    ],
)
def test_a_driver_at_its_floor_can_capture(machine, driver, has_binary, expected):
    assert choose_capture(driver, machine, has_binary) == expected


@pytest.mark.parametrize(
    ("machine", "driver", "has_binary", "remedy"),
    [
        ("x86_64", None, True, "no NVIDIA driver"),
        ("x86_64", "545.29", True, "550 or later"),
        ("x86_64", "unknown", True, "550 or later"),
        ("x86_64", "565.57", False, "ranksnap setup.*570 or later"),
        ("aarch64", "590.48", True, "595 or later"),
        ("ppc64le", "595.1", True, "cannot checkpoint on ppc64le"),
    ],
)
def test_a_driver_below_its_floor_is_refused_with_a_remedy(machine, driver, has_binary, remedy):
    with pytest.raises(Refused, match=remedy):
        choose_capture(driver, machine, has_binary)


@pytest.mark.parametrize(
    ("saved", "here", "asked", "expected"),
    [
        (GpuUse(), GpuUse(), {}, {}),
        (node("a", "b", driver="570.1"), node("b", "a", driver="570.1"), {}, {}),
        (node("a", "b"), node("c", "d", "e"), {}, {"a": "c", "b": "d"}),
        (node("a", "b"), node("b", "c"), {}, {"a": "c", "b": "b"}),
        (node("a", "b"), node("a", "b"), {"a": "b", "b": "a", "x": "y"}, {"a": "b", "b": "a"}),
    ],
)
def test_the_device_map_is_complete_or_empty(saved, here, asked, expected):
    assert plan_devices(saved, here, asked) == expected


@pytest.mark.parametrize(
    ("here", "asked", "reason"),
    [
        (node("c", "d"), {"a": "c"}, "leaves out b"),
        (node("c", "d"), {"a": "c", "b": "c"}, "names c twice"),
        (node("c", "d"), {"a": "c", "b": "z"}, "names z, but the target has only c, d"),
        (node("c", "d", name="A100"), {"a": "c", "b": "d"}, "same model"),
        (node("c", "d", name="A100"), {}, "no H100 left"),
        (node("c"), {}, "no H100 left for b"),
        (node("a", "b", driver="580.2"), {}, "same driver"),
        (GpuUse(), {}, "it has none"),
    ],
)
def test_a_restore_that_cannot_work_is_refused(here, asked, reason):
    with pytest.raises(Refused, match=reason):
        plan_devices(node("a", "b"), here, asked)


def test_remapping_needs_driver_580():
    with pytest.raises(Refused, match="580 or later"):
        plan_devices(node("a", driver="575.1"), node("b", driver="575.1"), {})


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        (None, "abc"),
        ("", ""),
        ("2, 0", "ca"),
        ("GPU-C,1", "cb"),
        ("1,3,0", "b"),
        ("1,-1,0", "b"),
        ("GPU-", ""),
        ("0,0", ""),
        ("NoDevFiles", ""),
        ("MIG-a", ""),
        ("9" * 5000, ""),
    ],
    ids=lambda value: str(value)[:12],
)
def test_the_variable_is_read_as_cuda_reads_it(value, expected):
    assert visible(value, [f"GPU-{name}1" for name in "abc"]) == tuple(f"GPU-{name}1" for name in expected)


def job(reachable, granted, used=""):
    """Each letter is a GPU."""
    return target(reachable, reachable, granted, used)


def target(gpus, reachable, granted, busy=""):
    grant = Grant(reachable=tuple(reachable), granted=tuple(granted), used=tuple(busy))
    return node(*gpus).replace(grant=grant)


def letters(saved, here, asked=""):
    pairs = plan_devices(saved, here, dict(asked.split()))
    return " ".join(map("".join, pairs.items()))


@pytest.mark.parametrize(
    ("saved", "here", "expected"),
    [
        pytest.param(job("abcd", "b"), target("abcd", "abcd", "d"), "aa bd cc db", id="by the variable"),
        pytest.param(job("b", "b"), target("abcd", "d", "d"), "bd", id="by the cgroup"),
        pytest.param(job("b", "b"), target("abcd", "abcd", "d"), "bd", id="first one and then the other"),
        pytest.param(job("abcd", "cb"), target("wxyz", "wxyz", "wz"), "ax bz cw dy", id="in their order"),
        pytest.param(job("bc", "bc"), target("abcd", "cd", "cd"), "bd cc", id="one stays"),
        pytest.param(job("abcd", "b"), target("abcd", "abcd", "b"), "", id="the same"),
        pytest.param(job("ab", "ab", "b"), target("xy", "xy", "x"), "ay bx", id="only those in use"),
        pytest.param(job("abc", "a", "c"), target("xyz", "xyz", "zy"), "az bx cy", id="and one it took"),
        pytest.param(job("abc", "b"), target("xyz", "xyz", "xyz"), "ax by cz", id="detached: its place"),
        pytest.param(job("abc", "b"), target("xyz", "xyz", "xyz", "xy"), "ax bz cy", id="or an idle one"),
        pytest.param(job("abc", "b"), target("abc", "abc", "abc", "b"), "", id="or its own"),
    ],
)
def test_the_granted_gpus_are_paired_first(saved, here, expected):
    assert letters(saved, here) == expected


def test_a_map_need_name_only_the_jobs_own_gpus():
    assert letters(job("abc", "b"), target("xyz", "xyz", "xyz"), "bz") == "ax bz cy"
    with pytest.raises(Refused, match="leaves out b"):
        letters(job("abc", "b"), target("xyz", "xyz", "xyz"), "az")


@pytest.mark.parametrize(
    ("saved", "here", "reason"),
    [
        (job("ab", "a", "a"), target("ab", "ab", ""), "needs 1 .* granted no GPU"),
        (job("ab", "ab", "ab"), target("ab", "ab", "b"), "needs 2 .* granted b, with no H100 left for a"),
        (job("ab", "ab"), target("ab", "ab", "b"), "needs 2"),
        (job("ab", "a", "a"), target("ab", "b", "b"), "could open 2 GPUs.* it can open 1"),
    ],
)
def test_a_grant_that_is_too_small_is_refused(saved, here, reason):
    with pytest.raises(Refused, match=reason):
        plan_devices(saved, here, {})


@pytest.mark.parametrize(
    ("saved", "granted", "scheduled", "expected"),
    [
        (job("ab", "a"), "b", True, None),
        (job("ab", "ab"), "ab", False, None),
        (job("ab", "a"), "ab", False, "takes a, for which no scheduler"),
        (job("ab", "ab", "a"), "b", True, "1 fewer"),
        (node("a", "b"), "b", True, "earlier release"),
    ],
)
def test_the_user_hears_where_the_grant_is_in_doubt(saved, granted, scheduled, expected):
    here = target("ab", "ab", granted)
    said = list(cautions(saved, here, plan_devices(saved, here, {}), scheduled=scheduled))
    assert [expected in caution for caution in said] == [True] if expected else not said
