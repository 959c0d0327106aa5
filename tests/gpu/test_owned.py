"""Memory that ranksnap owns: the job cannot tell it from the driver's, and it comes back whole and shared."""

import pytest

from ranksnap.node.gpu import host_memory
from ranksnap.node.gpu.blocks import Index
from tests.gpu.ranks import copy_and_go_on, each_driver, round_trip, through_the_image

pytestmark = pytest.mark.root

MIB = 1 << 20
CONTEXT, BUFFER_ID, TAKES_LEGACY_IPC, GPUDIRECT = 1, 7, 10, 15


def start(node, count=1):
    node.ranks.gate.own_memory()
    processes = node.ranks.start("gpu_puppet.py", count)
    for rank in range(count):
        node.ranks.do("from gpu_owner import *; mine = listen()", rank)
    return processes


def each_way(gpus, processes, image):
    """Yields after a checkpoint, a restore, and one of each that makes the memory anew."""
    for renewing in ((), processes):
        for way in (copy_and_go_on, through_the_image):
            host_memory.free(image)
            way(gpus, processes, image, renewing)
            yield


@each_driver
def test_memory_of_every_size_comes_back_and_the_driver_saves_none_of_it(node, image):
    gpus, ranks, _ = node
    processes = start(node)
    before = gpus.survey(processes)
    ranks.do("made = fill([1, 513, 70000, MIB, MIB, MIB + 1, 9 * MIB] + [300] * 50)")
    ranks.do("own = place(block := new_block(6 * MIB, handle_types=0), 6 * MIB); put(own + 5 * MIB, b'own')")
    after = gpus.survey(processes)
    assert after.owned_bytes - before.owned_bytes == 20 * MIB and after.warnings == ()
    assert abs(after.bytes - before.bytes) <= 8 * MIB

    for _ in each_way(gpus, processes, image):
        ranks.do("check(made); assert get(own + 5 * MIB, 3) == b'own'")
        ranks.do("assert get(place(block, 6 * MIB) + 5 * MIB, 3) == b'own'")
        assert gpus.survey(processes).bytes >= after.bytes - 8 * MIB
    ranks.do("[cu('cuMemFree_v2', address) for address in made]")
    assert gpus.survey(processes).owned_bytes == before.owned_bytes + 6 * MIB
    ranks.finish()


@each_driver
def test_the_driver_and_ranksnap_say_the_same_of_an_allocation(node, image):
    """The same statements hold without ranksnap's ownership, with it, and after checkpoints."""
    facts = f"""
for address, size in made.items():
    assert address % 256 == 0 and extent(address + size - 1) == (address, size)
    assert attribute({CONTEXT}, address) == got('cuCtxGetCurrent') and attribute({TAKES_LEGACY_IPC}, address)
    assert status('cuMemRetainAllocationHandle', byref(c_uint64()), address) == 1
    cu('cuPointerSetAttribute', byref(c_uint64(1)), 6, address)
assert [attribute({BUFFER_ID}, address) for address in made] == ids and len(set(ids)) == len(ids)
"""
    gpus, ranks, _ = node
    begin = f"made = fill([512, 512, 3 * MIB]); ids = [attribute({BUFFER_ID}, a) for a in made]"
    for owned in (False, True):
        if owned:
            ranks.children[0].kill()
            ranks.children.pop().wait()
            ranks.gate.own_memory()
            (ranks.folder / "step.0").unlink()
        processes = ranks.start("gpu_puppet.py", 1)
        ranks.do(f"from gpu_owner import *; {begin}\n{facts}")
        assert bool(gpus.survey(processes).owned_bytes) == owned
    for _ in each_way(gpus, processes, image):
        ranks.do(facts)
    ranks.finish()


@each_driver
def test_empty_memory_takes_no_room_and_comes_back_empty(node, image):
    gpus, ranks, _ = node
    processes = start(node)
    ranks.do("pool = allocate(1024 * MIB); put(pool + 102 * MIB - 1, b'x'); put(pool + 900 * MIB, b'y')")
    saving = gpus.saving(image)
    saving.prepare(processes, ())
    assert (image / "0.pages").stat().st_blocks * 512 <= 64 * MIB
    saving.close()
    host_memory.free(image)

    through_the_image(gpus, processes, image)
    assert (image / "0.pages").stat().st_size == 3 * 2 * MIB  # with the puppet's own page
    ranks.do("assert get(pool + 100 * MIB, 4 * MIB) == bytes(2 * MIB - 1) + b'x' + bytes(2 * MIB)")
    ranks.do("assert get(pool + 900 * MIB, 2) == b'y\\0'")
    ranks.finish()


@each_driver
@pytest.mark.parametrize(
    ("give", "take"),
    [
        pytest.param(
            "send(1, fd := exported(block := new_block())); shared = place(block)",
            "shared = place(imported(fd := receive(mine))); os.close(fd)",
            id="cuMem",
        ),
        pytest.param("offer('t', shared := allocate(3 * MIB))", "shared = open_offer('t')", id="legacy IPC"),
        pytest.param(
            "offer('t', shared := allocate(100))", "shared = open_offer('t')", id="legacy IPC, small"
        ),
        pytest.param(
            "send(1, fd := exported(block := new_block(location=(3, 0)))); os.close(fd)\n"
            "shared = place(block, locations=[(1, 0), (3, 0)])",
            "shared = place(imported(fd := receive(mine)), locations=[(1, 0), (3, 0)]); os.close(fd)",
            id="host cuMem",
        ),
    ],
)
def test_shared_memory_is_stored_once_and_is_shared_again(node, image, give, take):
    gpus, ranks, _ = node
    processes = start(node, 2)
    ranks.do(f"{give}; put(shared, bytes([0, 0]))", 0)
    ranks.do(take, 1)

    for turn, _ in enumerate(each_way(gpus, processes, image)):
        assert sum(len({m.job_pid for m in block.members}) == 2 for block in Index.read(image).blocks) == 1
        ranks.do(f"assert get(shared, 2) == bytes([{turn}] * 2); put(shared, bytes([{turn + 1}]))", 0)
        ranks.do(f"assert get(shared, 1)[0] == {turn + 1}; put(shared + 1, bytes([{turn + 1}]))", 1)
    ranks.do("assert get(shared, 2) == bytes([4, 4])", 0)
    ranks.finish()


@each_driver
def test_memory_can_be_shared_for_the_first_time_after_a_checkpoint(node, image):
    """By a handle or a descriptor from before it, or by a new export, which the driver refuses an import."""
    gpus, ranks, _ = node
    processes = start(node, 2)
    ranks.do("offer('t', a := allocate(3 * MIB)); b, c = map(place, blocks := [new_block(), new_block()])")
    ranks.do("fd = exported(blocks[0]); put(a, b'a'); put(b, b'b'); put(c, b'c')")

    through_the_image(gpus, processes, image)

    ranks.do("send(1, fd); send(1, exported(blocks[1]))")
    ranks.do("seen = [open_offer('t'), *(place(imported(receive(mine))) for _ in 'bc')]", 1)
    ranks.do("assert [get(address, 1) for address in seen] == [b'a', b'b', b'c']; put(seen[1], b'B')", 1)
    ranks.do("assert get(b, 1) == b'B'")
    round_trip(gpus, processes)
    ranks.finish()


@each_driver
def test_memory_outlives_the_rank_that_made_it(node, image):
    gpus, ranks, _ = node
    first, _ = start(node, 2)
    ranks.do("put(place(block := new_block()), b'kept'); send(0, exported(block))", 1)
    ranks.do("shared = place(imported(receive(mine)))", 0)
    ranks.children[1].kill()
    ranks.children.pop().wait()

    for _ in each_way(gpus, [first], image):
        ranks.do("assert get(shared, 4) == b'kept'")
    ranks.finish()


@each_driver
def test_a_rank_that_uses_a_nic_gets_memory_that_it_can_register(node, image):
    gpus, ranks, _ = node
    processes = start(node)
    ranks.do(f"(buffer,) = fill([4 * MIB]); assert attribute({GPUDIRECT}, buffer)")
    for way in (copy_and_go_on, through_the_image):
        host_memory.free(image)
        way(gpus, processes, image, renewing=processes)
        ranks.do(f"assert attribute({GPUDIRECT}, buffer)")
    ranks.finish()


@each_driver
def test_a_thread_that_polls_host_memory_waits_while_that_is_away(node, image):
    gpus, ranks, _ = node
    processes = start(node)
    ranks.do("word = c_uint64.from_address(place(new_block(location=(3, 0)), locations=[(3, 0)]))")
    # Through a library call, which gives up the interpreter lock.
    ranks.do("""
word.value, polls = 7, []
def poll():
    while not (FOLDER / 'stop').exists():
        ctypes.memmove(byref(seen := c_uint64()), byref(word), 8)
        polls.append(seen.value)
        time.sleep(0.001)
beside(poll)""")
    through_the_image(gpus, processes, image)
    ranks.do("time.sleep(0.05); assert set(polls) == {7}")
    ranks.finish()


@each_driver
def test_what_cannot_be_owned_is_left_to_the_driver_with_a_warning(node, image):
    gpus, ranks, _ = node
    processes = start(node)
    ranks.do("put(pitched := got('cuMemAllocPitch_v2', byref(c_size_t()), 1000, 10, 4), b'pitched')")
    (warning,) = gpus.survey(processes).warnings
    assert "rank 0" in warning and "cuMemAllocPitch" in warning
    through_the_image(gpus, processes, image)
    ranks.do("assert get(pitched, 7) == b'pitched'")
    ranks.finish()


@each_driver
def test_memory_that_may_be_shared_outside_the_job_is_refused(node):
    gpus, ranks, _ = node
    processes = start(node)
    ranks.do("place(block := new_block()); os.close(exported(block))")
    (problem,) = gpus.survey(processes).problems
    assert problem.startswith("rank 0 ") and "no process of the job has imported" in problem
    ranks.finish()


@each_driver
def test_a_context_that_ends_takes_its_allocations_with_it(node):
    gpus, ranks, _ = node
    processes = start(node)
    before = gpus.survey(processes).owned_bytes
    ranks.do("other = got('cuCtxCreate_v2', 0, 0); made = fill([100, 8 * MIB])")
    assert gpus.survey(processes).owned_bytes == before + 10 * MIB
    round_trip(gpus, processes)
    ranks.do("check(made); cu('cuCtxDestroy_v2', other); device.join()")
    assert gpus.survey(processes).owned_bytes == before
    ranks.finish()
