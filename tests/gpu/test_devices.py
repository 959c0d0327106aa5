import pytest

from ranksnap.model.errors import Refused
from ranksnap.model.gpu import Gpu, GpuUse, choose_capture, plan_devices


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
