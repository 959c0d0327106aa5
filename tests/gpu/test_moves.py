"""A process knows its GPUs by the same ids after it has been restored onto others."""

import subprocess
from pathlib import Path

import pytest

from ranksnap.model.gpu import Gpu
from ranksnap.node.gpu import local_gpus, moves
from tests.fakes import gpu as fakes
from tests.fakes.gpu import GPUS
from tests.gpu.ranks import round_trip
from tests.gpu.test_uncounted import real_driver

A, B, C, D = GPUS[:4]
START = "from gpu_ids import Ids; ids = Ids(device)"


@pytest.fixture(autouse=True)
def _own_nvml(request):
    """A library of its own, as the real one is."""
    if "fake" in request.fixturenames:
        library = request.getfixturevalue("fake").driver / "libnvidia-ml.so.1"
        library.unlink()
        sources = [Path(fakes.__file__).with_name("nvidia") / name for name in ("nvml.c", "folder.c")]
        (nothing := library.with_name("nothing.c")).write_text(
            "long ledger_used(void) { return 0; } long read_mailbox(void) { return 0; }"
        )
        flags = ["-shared", "-fPIC", f"-Wl,-soname,{library.name}"]
        subprocess.run(["cc", *flags, "-o", library, *sources, nothing], check=True)


def move(fake, ranks, gpus, processes, device_map, node):
    saved = local_gpus(fake.tools)
    gpus.lock(processes, 20)
    gpus.checkpoint(processes)
    fake.install(gpus=node)
    moves.record(ranks.control, saved, local_gpus(fake.tools), device_map)
    gpus.restore(processes, device_map)
    gpus.unlock(processes)


@pytest.mark.parametrize(
    ("journey", "index"),
    [
        ([({A: C, B: D}, (C, D))], 0),
        ([({A: B, B: A}, (A, B))], 1),
        ([({A: B, B: C}, (B, C)), ({B: A, C: D}, (D, A))], 1),
    ],
    ids=["elsewhere", "swapped", "twice"],
)
def test_the_old_ids_lead_to_the_gpu_that_the_rank_is_now_on(fake, ranks, gpus, journey, index):
    processes = ranks.start("gpu_puppet.py", 1)
    ranks.do(f"{START}; before = ids.of(0), ids.of(1); assert before[0] == ('{A}', '0000:11:00.0', 0)")
    for device_map, node in journey:
        move(fake, ranks, gpus, processes, device_map, node)
    now = fake.contexts()[0].gpu
    ranks.do("assert (ids.of(0), ids.of(1)) == before")
    ranks.do(
        f"assert ids.handle('UUID', b'{A}') == {index + 1} and ids.in_sysfs(0) == '0000:{now[4:6]}:00.0'"
    )
    ranks.finish()


def test_a_process_that_first_asks_after_a_move_is_told_the_new_ids(fake, ranks, gpus):
    processes = ranks.start("gpu_puppet.py", 1)
    move(fake, ranks, gpus, processes, {A: B, B: A}, (A, B))
    ranks.do(f"{START}; assert ids.of(0) == ('{B}', '0000:22:00.0', 1)")
    move(fake, ranks, gpus, processes, {A: C, B: D}, (C, D))
    ranks.do(f"assert ids.of(0) == ('{B}', '0000:22:00.0', 1)")
    ranks.finish()


@real_driver
def test_the_real_nccl_makes_a_communicator_under_the_ids_of_another_gpu(node, tools):
    """One card cannot be swapped, so the rank is told that it used to be on another."""
    gpus, ranks, _ = node
    processes, here = ranks.start("gpu_puppet.py", 1), local_gpus(tools)
    ranks.do(f"{START}; from nccl_alone import Alone; nccl = Alone(device); before = ids.of(0)")
    ranks.do("handle = ids.handle('Index_v2', before[2]); place = ids.in_sysfs(0)")
    round_trip(gpus, processes)
    ranks.do("assert ids.of(0) == before and ids.handle('Index_v2', before[2]) == handle")

    old = {GPUS[i]: gpu.uuid for i, gpu in enumerate(here.gpus)}
    buses = {uuid: 0x7FEE0000 + (i << 8) for i, uuid in enumerate(old)}
    moves.record(
        ranks.control, here.replace(gpus=[Gpu(uuid=u, name="") for u in old], buses=buses), here, old
    )
    ranks.do(f"assert ids.of(0)[0] in {list(old)} and ids.bus(0).startswith(b'7FEE:')")
    ranks.do("assert ids.in_sysfs(0) == place; nccl.join(); nccl.check(nccl.send_to_itself)")
    ranks.finish()
