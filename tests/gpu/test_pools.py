"""Stream-ordered pools, on memory that ranksnap owns. On the fake, a use of unmapped memory ends the rank."""

import pytest

from ranksnap.node.gpu import host_memory
from tests.cluster import wait_until
from tests.gpu.ranks import copy_and_go_on, each_driver, through_the_image

MIB = 1 << 20
CHUNK = 32 * MIB
KEEP_ALL = "set_figure(THRESHOLD, 2**64 - 1)"


def start(ranks):
    ranks.gate.own_memory()
    processes = ranks.start("gpu_puppet.py", 1)
    ranks.do("from gpu_owner import *; from gpu_streams import *; one, two = new_stream(), new_stream()")
    return processes


@pytest.fixture
def small(fake, ranks):
    """A rank on a GPU that has room for four chunks."""
    fake.configure(capacity=4 * CHUNK + 8 * MIB)
    start(ranks)
    ranks.do(KEEP_ALL)
    return ranks


@each_driver
@pytest.mark.root
def test_a_pools_memory_is_owned_and_comes_back(node, image):
    gpus, ranks, _ = node
    processes = start(ranks)
    before = gpus.survey(processes)
    ranks.do(f"""{KEEP_ALL}; pool = new_pool()
made = {{take(size, one): size for size in (1, 70000, 33 * MIB)}}
made[got('cuMemAllocFromPoolAsync', 3 * MIB, pool, one)] = 3 * MIB
cu('cuStreamSynchronize', one); [put(address, noise(address, size)) for address, size in made.items()]
give(spare := take(MIB, two), two)""")
    after = gpus.survey(processes)
    assert after.owned_bytes - before.owned_bytes == 3 * CHUNK and after.warnings == ()

    for way in (copy_and_go_on, through_the_image):
        host_memory.free(image)
        way(gpus, processes, image)
        ranks.do("check(made); assert take(MIB, two) == spare; paint(spare, MIB, 1, two); give(spare, two)")
        ranks.do("assert figure(USED, pool) == 3 * MIB and figure(THRESHOLD) == 2**64 - 1")
    ranks.do("[give(address, one) for address in made]; set_figure(THRESHOLD, 0); cu('cuCtxSynchronize')")
    assert gpus.survey(processes).owned_bytes == before.owned_bytes
    ranks.finish()


@each_driver
def test_the_figures_and_the_addresses_of_a_pool(node):
    start(node.ranks)
    node.ranks.do(f"""{KEEP_ALL}
a, b = take(1000, one), take(40 * MIB, one)
assert a % 512 == b % 512 == 0 and take(0, one) == 0
assert [extent(a + 999), extent(b + 39 * MIB)] == [(a, 1000), (b, 40 * MIB)]
assert [attribute(number, b + 39 * MIB) for number in (1, 10, 11, 17)] == [0, 0, b, default_pool()]
assert attribute(7, a) != attribute(7, b) == attribute(7, b + 39 * MIB)
assert status('cuMemRetainAllocationHandle', byref(c_uint64()), a) == INVALID_VALUE
assert status('cuMemFreeAsync', b + 512, one) == INVALID_VALUE
give(b, one); cu('cuStreamSynchronize', one)
assert status('cuMemFreeAsync', b, one) == INVALID_VALUE
assert [figure(n) for n in (USED, MOST_USED, RESERVED)] == [1000, 40 * MIB + 1000, 2 * CHUNK]
cu('cuMemPoolTrimTo', default_pool(), CHUNK + 1); assert figure(RESERVED) == 2 * CHUNK
cu('cuMemPoolTrimTo', default_pool(), 0)
assert [figure(RESERVED), figure(MOST_RESERVED)] == [CHUNK, 2 * CHUNK]
set_figure(MOST_USED, 0); set_figure(MOST_RESERVED, 0)
assert [figure(MOST_USED), figure(MOST_RESERVED)] == [1000, CHUNK]
cu('cuMemFree_v2', a); assert figure(USED) == 0
assert runs_out(1 << 50, one) and runs_out(2**64 - 1, one)""")
    node.ranks.finish()


@each_driver
def test_freed_memory_goes_to_its_stream_at_once_and_to_others_when_the_work_has_ended(node):
    start(node.ranks)
    node.ranks.do(f"""{KEEP_ALL}
give(take(2 * CHUNK, one), one); cu('cuStreamSynchronize', one)
a, b = take(CHUNK // 2, one), take(CHUNK // 2, one)
go = hold(one); give(b, one); give(a, one)
assert take(CHUNK, one) == a; give(a, one)
assert take(CHUNK, two) == a + CHUNK
go(); cu('cuStreamSynchronize', one)
assert take(CHUNK, two) == a and figure(RESERVED) == 2 * CHUNK""")
    node.ranks.finish()


@each_driver
def test_allocations_in_many_streams_never_meet(node):
    start(node.ranks)
    node.ranks.do(
        "churn(1, 1500, [one, two, 0, 2], allocate(MIB)); assert figure(USED) == figure(RESERVED) == 0"
    )
    node.ranks.finish()


def test_allocations_never_meet_where_memory_is_so_short_that_streams_borrow(small):
    small.do("churn(2, 1500, [one, two, 0, 2], allocate(MIB), least=22)")


@pytest.mark.parametrize(
    "wait", ["'cuStreamSynchronize', one", "'cuEventSynchronize', event", "'cuCtxSynchronize'"]
)
def test_a_wait_shrinks_a_pool_to_its_threshold(ranks, wait):
    start(ranks)
    ranks.do(f"""set_figure(THRESHOLD, CHUNK); give(take(3 * CHUNK, one), one)
cu('cuEventRecord', event := got('cuEventCreate', 2), one); assert figure(RESERVED) == 3 * CHUNK
cu({wait}); assert figure(RESERVED) == CHUNK""")


@pytest.mark.parametrize(
    "free",
    [
        "give(a, one)",
        "give(a, one); cu('cuMemFree_v2', take(CHUNK, one))",
        "give(a, one); cu('cuMemFree_v2', take(2 * CHUNK, one))",
        "give(a, one); cu('cuStreamDestroy_v2', one); assert take(CHUNK, new_stream()) != a",
    ],
)
def test_memory_stays_mapped_while_a_stream_may_use_it(ranks, free):
    start(ranks)
    ranks.do(f"""a = take(CHUNK, one); go = hold(one); paint(a, 1, 1, one); {free}
cu('cuStreamSynchronize', two); cu('cuMemPoolTrimTo', default_pool(), 0)
go(); cu('cuCtxSynchronize'); assert figure(RESERVED) == figure(USED)""")


@pytest.mark.parametrize("order", ["a, b", "b, a"])
def test_neighbours_that_are_joined_wait_for_the_later_free(ranks, order):
    start(ranks)
    ranks.do(f"""{order} = take(CHUNK // 2, one), take(CHUNK // 2, one); give(a, one)
cu('cuEventRecord', event := got('cuEventCreate', 2), one); go = hold(one); paint(b, 1, 1, one); give(b, one)
cu('cuEventSynchronize', event); assert figure(RESERVED) == CHUNK; go(); cu('cuCtxSynchronize')""")


def test_each_threads_own_stream_is_another_stream(ranks):
    start(ranks)
    ranks.do(f"""{KEEP_ALL}
def take_own(): return got('cuMemAllocAsync_ptsz', CHUNK, 0)
a = take_own(); go = hold(2); cu('cuMemFreeAsync_ptsz', a, 0); others = [take(CHUNK, 0)]
beside(lambda: others.append(take_own()), lambda: note('taken')); wait_for('taken')
assert a not in others and take(CHUNK, 2) == a; go()""")


def test_without_new_memory_a_stream_is_made_to_wait_for_anothers_and_the_host_is_not(small):
    small.do("""a = take(4 * CHUNK, one); go = hold(one); paint(a, 1, 1, one); give(a, one)
assert take(CHUNK, two) == a; paint(a, 1, 2, two); assert status('cuStreamQuery', two) == NOT_READY
go(); cu('cuCtxSynchronize'); assert get(a, 1)[0] == 2""")


def test_borrowed_memory_stays_mapped_until_all_that_lent_it_have_done(small):
    small.do("""a, b, three = take(2 * CHUNK, one), take(2 * CHUNK, two), new_stream()
go = hold(one); paint(a, 1, 1, one); give(a, one); go_too = hold(two); give(b, two)
cu('cuMemFree_v2', take(4 * CHUNK, three)); go_too(); cu('cuStreamSynchronize', two)
cu('cuMemPoolTrimTo', default_pool(), 0); assert figure(RESERVED) == 4 * CHUNK; go()""")


def test_a_free_into_a_full_stream_holds_up_no_other_thread(fake, ranks):
    start(ranks)
    fake.inject("record", 0, "hang")
    ranks.do("beside(lambda: give(take(1, one), one), lambda: note('freed'))")
    wait_until(lambda: fake.reached("record", 0), "the free to block", 30)
    ranks.do("take(1, two); cu('cuStreamSynchronize', two)")
    fake.clear()
    ranks.do("wait_for('freed')")


def test_scattered_free_chunks_serve_one_allocation(small):
    small.do("""all_four = [take(CHUNK, one) for _ in range(4)]; assert runs_out(1, one)
give(all_four[0], one); give(all_four[2], one); paint(take(2 * CHUNK, one), 2 * CHUNK, 0, one)""")


@pytest.mark.parametrize(
    "other",
    [
        "allocate(3 * CHUNK)",
        "new_block(3 * CHUNK)",
        "got('cuMemAllocFromPoolAsync', 3 * CHUNK, new_pool(), two)",
        "got('cuMemAllocFromPoolAsync', 3 * CHUNK, new_pool(handle_types=1), two)",
    ],
)
def test_a_pool_gives_way_to_an_allocation_that_runs_out_once_its_stream_has_done(small, other):
    small.do(f"""a = take(4 * CHUNK, one); [dawdle(one) for _ in range(50)]; paint(a, 1, 1, one)
give(a, one); {other}; assert figure(RESERVED) == 0""")


def test_a_failed_allocation_keeps_nothing_and_a_large_one_takes_nothing(fake, ranks):
    fake.configure(capacity=20 * CHUNK)
    start(ranks)
    ranks.do(
        f"{KEEP_ALL}; allocate(15 * CHUNK); assert runs_out(15 * CHUNK, one) and not figure(MOST_RESERVED)"
    )
    ranks.do("assert runs_out(6 * CHUNK, one) and not figure(RESERVED)")


def test_a_created_pool_keeps_its_limit_and_its_memory_outlives_it(fake, ranks):
    start(ranks)
    before = fake.contexts()[0].device_bytes
    ranks.do("""cu('cuDeviceSetMemPool', 0, pool := new_pool(limit=CHUNK)); set_figure(THRESHOLD, CHUNK, pool)
assert attribute(17, a := take(CHUNK, one)) == pool and runs_out(1, one)
cu('cuMemPoolDestroy', pool); paint(a, 1, 1, one); assert attribute(17, b := take(1, one)) == default_pool()
give(a, one); give(b, one); cu('cuStreamSynchronize', one)""")
    assert fake.contexts()[0].device_bytes == before


def test_access_for_another_gpu_holds_for_old_and_new_memory_until_it_is_taken_away(ranks):
    start(ranks)
    ranks.do("""peer = struct.pack('ii', 1, 1)
def allow(flags): cu('cuMemPoolSetAccess', default_pool(), peer + struct.pack('i', flags), 1)
def access(): return {got('cuMemGetAccess', peer, address + at) for address in made for at in (0, CHUNK)}
made = [take(CHUNK + 1, one)]; assert access() == {0}
allow(3); made.append(take(2 * CHUNK, one)); assert access() == {3}
allow(0); made.append(take(2 * CHUNK, one)); assert access() == {0}""")


def test_memory_from_cumemalloc_is_freed_in_its_turn(fake, ranks):
    start(ranks)
    before = fake.contexts()[0].device_bytes
    ranks.do(
        "a = allocate(CHUNK); go = hold(one); paint(a, 1, 1, one); give(a, one)\n"
        "cu('cuStreamSynchronize', two)"
    )
    assert fake.contexts()[0].device_bytes == before + CHUNK
    ranks.do("go(); cu('cuStreamSynchronize', one)")
    assert fake.contexts()[0].device_bytes == before


def test_a_pools_memory_outlives_the_context_that_used_it(ranks):
    start(ranks)
    ranks.do("""context = got('cuCtxCreate_v2', 0, 0); a = take(1, 0); paint(a, 1, 7, 0)
give(take(CHUNK, 0), 0); give(allocate(CHUNK), 0); cu('cuCtxDestroy_v2', context)
cu('cuCtxSynchronize'); assert get(a, 1)[0] == 7 and figure(RESERVED) == CHUNK""")


def test_a_pool_works_on_after_a_reset_of_its_gpu(ranks):
    start(ranks)
    ranks.do("""for _ in 'ab':
    cu('cuCtxSetCurrent', got('cuDevicePrimaryCtxRetain', 1)); cu('cuCtxSynchronize')
    a, b, c = take(1, 0), take(1, 0), take(1, 0)
    give(a, 0); give(c, 0); give(b, 0); give(take(CHUNK, 0), 0); cu('cuDevicePrimaryCtxReset_v2', 1)
device.join()""")


def test_a_capture_is_not_spoilt_and_what_is_left_to_the_driver_is_reported(ranks):
    (rank,) = start(ranks)
    ranks.do("""a = take(1, two); give(take(CHUNK, two), two); cu('cuStreamBeginCapture_v2', one, 0)
take(3 * CHUNK, two); used = figure(USED); give(take(1, one), one); assert figure(USED) == used
assert status('cuMemFreeAsync', a, one) == INVALID_VALUE; cu('cuStreamEndCapture', one, byref(c_uint64()))
got('cuMemAllocFromPoolAsync', 1, new_pool(handle_types=1), one)""")
    in_graph, exportable = ranks.gate.survey([rank])[rank].missed
    assert "CUDA graph" in in_graph and "exportable" in exportable
