"""Memory that several GPUs reach: by peer access within a process, and by multicast between processes."""

import pytest

from ranksnap.model.errors import RankLost
from ranksnap.node.gpu import host_memory
from tests.fakes.gpu import GPUS
from tests.gpu.ranks import copy_and_go_on, save, through_the_image

pytestmark = pytest.mark.root

HAS_MULTICAST = "got('cuDeviceGetAttribute', 132, 0)"


def test_a_second_gpu_reaches_allocations_from_before_and_after_its_context(fake, ranks, owner, image):
    processes = ranks.start("gpu_puppet.py", 1)
    ranks.do("""
from gpu_owner import *
first, made = got('cuCtxGetCurrent'), fill([100, 3 * MIB])
second = got('cuDevicePrimaryCtxRetain', 1)
made |= fill([4 * MIB])
cu('cuCtxSetCurrent', second); cu('cuCtxEnablePeerAccess', first, 0)
made |= fill([5 * MIB]); device.join()""")
    both = "cu('cuCtxSetCurrent', second); check(made); device.join(); check(made)"
    ranks.do(both)
    moved = dict(zip(GPUS[:2], GPUS[3:1:-1], strict=True))
    through_the_image(owner, processes, image, device_map=moved, between=lambda: fake.install(gpus=GPUS[2:4]))
    ranks.do(both)
    assert fake.used_bytes(GPUS[3]) > fake.used_bytes(GPUS[2]) > fake.used_bytes(GPUS[0]) == 0
    ranks.finish()


@pytest.fixture
def team(fake, ranks, owner):
    """Three ranks with a GPU each. A store to `everywhere` reaches the `own` memory of all."""
    fake.install("610.1", GPUS[:3])
    processes = ranks.start("gpu_puppet.py", 3, environment=lambda rank: {"CUDA_VISIBLE_DEVICES": str(rank)})
    for rank in range(3):
        ranks.do(f"from gpu_owner import *; mine = listen(); assert {HAS_MULTICAST}", rank)
    ranks.do("team = got('cuMulticastCreate', struct.pack('IQQQ', 3, 2 * MIB, 1, 0)); fd = exported(team)")
    ranks.do("send(1, fd); send(2, fd); cu('cuMulticastAddDevice', team, 0)")
    for rank in (1, 2):
        ranks.do(
            "team = imported(fd := receive(mine)); os.close(fd); cu('cuMulticastAddDevice', team, 0)", rank
        )
    for rank in range(3):
        bind = "'cuMulticastBindAddr', team, 0, own" if rank else "'cuMulticastBindMem', team, 0, block, 0"
        ranks.do(f"own = place(block := new_block()); cu({bind}, 2 * MIB, 0); everywhere = place(team)", rank)
    return processes


def assert_one_store_reaches(ranks, members, word):
    ranks.do(f"put(everywhere, {word!r})", members[-1])
    for rank in members:
        ranks.do(f"assert get(own, {len(word)}) == {word!r}", rank)


def test_multicast_is_made_again(ranks, owner, team, image):
    assert_one_store_reaches(ranks, [0, 1, 2], b"before")
    for way in (copy_and_go_on, through_the_image):
        host_memory.free(image)
        way(owner, team, image)
        ranks.do("assert get(own, 6) == b'before'", 1)
        assert_one_store_reaches(ranks, [0, 1, 2], b"before" + way.__name__.encode())
    ranks.do("cu('cuMulticastUnbind', team, 0, 0, 2 * MIB)", 1)
    ranks.finish()


def test_no_rank_binds_while_another_cannot_join(fake, ranks, owner, team, image):
    copy = save(owner, team, image)
    for action, message in (("restore", "must wait for a rank"), ("join", "cannot add a device")):
        fake.clear()
        fake.inject(action, 2, "fail")
        with pytest.raises(RankLost, match=message):
            owner.restore(team, {}, None, copy)
        assert len(owner.memory.absent) == 3
    fake.clear()
    owner.restore(team, {}, None, copy)
    owner.unlock(team)
    assert_one_store_reaches(ranks, [0, 1, 2], b"again")


def test_the_survivors_go_on_without_the_rank_that_made_the_object(ranks, owner, team, image):
    copy = save(owner, team, image)
    ranks.children[0].kill()
    ranks.children[0].wait()
    owner.restore(team, {}, None, copy)
    owner.unlock(team)
    assert_one_store_reaches(ranks, [1, 2], b"two")


def test_a_driver_that_cannot_make_it_again_has_it_hidden_and_the_user_is_told_once(ranks, owner, capfd):
    processes = ranks.start("gpu_puppet.py", 2)
    for rank in (0, 1):
        ranks.do(f"from gpu_owner import *; assert not {HAS_MULTICAST}", rank)
    assert capfd.readouterr().err.count("multicast (NVLS) is hidden") == 1
    (warning,) = owner.survey(processes).warnings
    assert "multicast (NVLS) is hidden" in warning


def test_it_is_not_hidden_from_a_job_that_does_not_own_its_memory(ranks):
    ranks.start("gpu_puppet.py", 1)
    ranks.do(f"from gpu_owner import *; assert {HAS_MULTICAST}")
