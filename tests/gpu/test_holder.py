"""The holders: whatever becomes of them, the ranks get their memory back, and they are in nobody's way."""

import os
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest

from ranksnap.model.errors import RankLost, Refused, StepError
from ranksnap.node.gpu import host_memory, room, saving
from ranksnap.node.gpu.blocks import Block, Member
from ranksnap.node.gpu.courier import Courier
from ranksnap.node.gpu.holders import Holders
from ranksnap.node.holder.cuda import stay_near
from ranksnap.node.linux.processes import children
from tests.cluster import wait_until
from tests.fakes.gpu import GPUS, HOLDER, PAGE
from tests.gpu.ranks import copy_and_go_on, round_trip, save, through_the_image

pytestmark = pytest.mark.root

MIB = 1 << 20


@pytest.fixture
def job(ranks, owner):
    """Two ranks, with memory of their own and some that they share."""
    processes = ranks.start("gpu_puppet.py", 2)
    for rank in (0, 1):
        ranks.do("from gpu_owner import *; made = fill([100, 5 * MIB])", rank)
    ranks.do("offer('t', shared := allocate(2 * MIB))", 0)
    ranks.do("shared = open_offer('t')", 1)
    return processes


def assert_unharmed(fake, ranks):
    ranks.do("check(made); put(shared, mark := os.urandom(8)); (FOLDER / 'mark').write_bytes(mark)", 0)
    ranks.do("check(made); assert get(shared, 8) == (FOLDER / 'mark').read_bytes()", 1)
    wait_until(lambda: not fake.holders(), "the holders to go")
    ranks.finish()
    assert fake.used_bytes(GPUS[0]) == 0 and fake.xids() == []


@pytest.mark.parametrize("fault", ["fail", "kill"])
@pytest.mark.parametrize("call", ["import", "copy"])
def test_a_holder_that_fails_in_the_pause_costs_only_the_checkpoint(
    fake, ranks, owner, job, image, call, fault
):
    (copy := owner.saving(image)).prepare(job, ())
    fake.inject(call, HOLDER, fault)
    owner.lock(job, 20)
    owner.checkpoint(job, None, copy, job)
    owner.restore(job, {}, None, copy)
    owner.unlock(job)

    with pytest.raises(
        StepError, match=f"the holder of {GPUS[0]} {'failed' if fault == 'fail' else 'has died'}"
    ):
        copy.demand_whole()
    with pytest.raises(StepError, match="was not finished"):
        saving.await_whole(image)
    assert_unharmed(fake, ranks)


def test_the_driver_works_beside_the_copy_and_the_gate_waits_for_it(fake, ranks, owner, job, image):
    (copy := owner.saving(image)).prepare(job, ())
    fake.inject("copy", HOLDER, "hang")
    owner.lock(job, 20)
    owner.checkpoint(job, None, copy)
    assert fake.states() == ["checkpointed"] * 2

    with ThreadPoolExecutor(2) as threads:
        back = threads.submit(owner.restore, job, {}, None, copy)
        upload = threads.submit(saving.await_whole, image)
        wait_until(lambda: not owner.memory.absent and fake.reached("copy", HOLDER), "the memory's return")
        assert not back.done() and not upload.done()
        fake.clear()
    back.result(), upload.result()
    owner.unlock(job)
    assert_unharmed(fake, ranks)


def test_a_copy_that_is_no_longer_wanted_does_not_hold_the_ranks_and_does_not_count(
    fake, ranks, owner, job, image
):
    (copy := owner.saving(image, wanted=lambda: False)).prepare(job, ())
    fake.inject("copy", HOLDER, "hang")
    owner.lock(job, 20)
    owner.checkpoint(job, None, copy)
    owner.restore(job, {}, None, copy)
    owner.unlock(job)
    fake.clear()

    assert_unharmed(fake, ranks)
    with pytest.raises(StepError, match="was not finished"):
        saving.await_whole(image)


@pytest.mark.parametrize("call", ["import", "map"])
def test_a_rank_that_cannot_take_its_memory_back_stays_held_until_it_can(
    fake, ranks, owner, job, image, call
):
    copy = save(owner, job, image)
    fake.inject(call, 1, "fail")
    with pytest.raises(RankLost, match="could not be given back: rank 1"):
        owner.restore(job, {}, None, copy)
    with pytest.raises(RankLost, match=r"rank 1 .* still without its GPU memory"):
        owner.unlock(job)
    with pytest.raises(StepError, match="its gate stays closed"):
        ranks.gate.open(job)
    ranks.make_progress(0)

    fake.clear()
    owner.restore(job, {}, None, copy)
    owner.unlock(job)
    assert_unharmed(fake, ranks)


def test_a_renewal_that_fails_leaves_the_rank_the_memory_that_it_had(fake, ranks, owner, job, image):
    fake.inject("create", 1, "fail")
    copy_and_go_on(owner, job, image, renewing=job)
    assert fake.reached("create", 1)
    assert_unharmed(fake, ranks)


def test_a_failed_call_of_the_driver_is_undone(fake, ranks, owner, job, image):
    fake.inject("checkpoint", 1, "fail")
    (copy := owner.saving(image)).prepare(job, ())
    owner.lock(job, 20)
    with pytest.raises(StepError, match=r"^the GPU checkpoint of rank 1 "):
        owner.checkpoint(job, None, copy)
    assert fake.states() == ["checkpointed", "locked"]
    owner.restore(job, {}, None, copy)
    owner.unlock(job)
    assert_unharmed(fake, ranks)


def test_a_survivor_gets_the_memory_of_a_rank_that_died_in_the_pause(fake, ranks, owner, job, image):
    ranks.do("put(shared, b'last words')", 0)
    copy = save(owner, job, image, job)
    ranks.children[0].kill()
    ranks.children[0].wait()
    owner.restore(job, {}, None, copy)
    owner.unlock(job)
    ranks.do("check(made); assert get(shared, 10) == b'last words'", 1)


def test_no_memory_is_unmapped_unless_the_gate_is_closed(fake, ranks, owner, job):
    with pytest.raises(StepError, match="its gate is not closed on an idle GPU"):
        Courier(ranks.control, 5).tell(job[0], "release")
    assert_unharmed(fake, ranks)


def test_descriptors_go_only_to_the_rank_that_they_are_for(ranks, owner, job):
    (name := ranks.control / f"memory.{job[0].job_pid}").unlink()
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as impostor:
        impostor.bind(str(name))
        impostor.listen()
        with pytest.raises(StepError, match=f"pid {os.getpid()} answers for the GPU memory of rank 0"):
            owner.survey(job)


def test_a_rank_gives_its_memory_to_no_other_user(ranks, job):
    def descriptors_for(user):
        with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as asker:
            os.seteuid(user)
            try:
                asker.connect(str(name))
            finally:
                os.seteuid(0)
            with suppress(ConnectionError):
                asker.send(b"list\n")
                return [os.close(fd) for fd in socket.recv_fds(asker, 4096, 16)[1]]

    ranks.control.chmod(0o755)
    (name := ranks.control / f"memory.{job[0].job_pid}").chmod(0o777)
    assert descriptors_for(0) and not descriptors_for(65534)


def test_a_restore_shows_the_job_nothing_of_the_gpus_last_user(fake, ranks, owner, job, image):
    ranks.do("empty = allocate(4 * MIB)")
    through_the_image(owner, job, image, between=lambda: fake.configure(dirty=True))
    ranks.do("assert get(empty, 4 * MIB) == bytes(4 * MIB)")
    assert_unharmed(fake, ranks)


def test_a_stopped_job_leaves_nothing_on_the_gpu(fake, owner, job, image):
    copy = save(owner, job, image)
    assert fake.used_bytes(GPUS[0]) > 0
    copy.outlive_job()
    owner.forget()
    assert fake.used_bytes(GPUS[0]) == 0
    saving.await_whole(image)


def test_the_driver_is_started_twice_in_the_pause_and_never_for_a_forked_worker(fake, ranks, owner):
    (rank,) = ranks.start("gpu_rank.py", 1, "--fork")
    (child,) = children(rank.pid)
    processes = [rank, rank.replace(pid=child, job_pid=child, rank=None)]
    assert owner.survey(processes).ranks == (rank.job_pid,)
    before = fake.starts(rank.pid)
    owner.lock(processes, 20)
    owner.checkpoint(processes)
    owner.restore(processes, {})
    owner.unlock(processes)
    assert (fake.starts(rank.pid) - before, fake.starts(child)) == (2, 0)
    ranks.finish()


def test_each_gpu_has_a_holder_and_all_copy_at_once(fake, ranks, owner, image):
    fake.install(gpus=GPUS[:4])
    processes = ranks.start("gpu_rank.py", 4, environment=lambda rank: {"CUDA_VISIBLE_DEVICES": str(rank)})
    (copy := owner.saving(image)).prepare(processes, ())
    fake.inject("copy", HOLDER, "hang")
    owner.lock(processes, 20)
    owner.checkpoint(processes, None, copy)
    wait_until(lambda: (fake.driver / "reached").read_text().count(f"copy.{HOLDER}") >= 4, "four copies")
    assert len(fake.holders()) == 4
    fake.clear()
    owner.restore(processes, {}, None, copy)
    owner.unlock(processes)
    ranks.finish()


def test_a_holder_keeps_to_the_processors_of_its_gpu(tmp_path):
    def placed():
        stay_near(tmp_path)
        return os.sched_getaffinity(0)

    last = max(os.sched_getaffinity(0))
    (tmp_path / "local_cpus").write_text(f"00000000,{1 << last:08x}\n")
    with ThreadPoolExecutor(1) as thread:
        assert thread.submit(placed).result() == {last}


def test_where_a_holder_has_no_room_it_takes_turns_with_the_ranks(fake, ranks, owner, job, image):
    fake.configure(capacity=fake.used_bytes(GPUS[0]) + PAGE - 1)
    (note,) = copy_and_go_on(owner, job, image).notes
    assert "nearly full" in note
    host_memory.free(image)
    through_the_image(owner, job, image)
    assert_unharmed(fake, ranks)


def test_so_it_does_on_a_gpu_in_exclusive_mode(fake, ranks, owner, image):
    fake.configure(exclusive=True)
    processes = ranks.start("gpu_rank.py", 1)
    (note,) = copy_and_go_on(owner, processes, image).notes
    assert "exclusive mode" in note
    host_memory.free(image)
    through_the_image(owner, processes, image)
    ranks.finish()


def test_a_waiting_holder_gives_way_to_a_rank_that_needs_its_room(fake, ranks, owner, job, image):
    (copy := owner.saving(image)).prepare(job, ())
    fake.configure(capacity=fake.used_bytes(GPUS[0]))
    ranks.do("made |= fill([2 * MIB])")
    assert "had to leave" in copy.notes[0]

    owner.lock(job, 20)
    owner.checkpoint(job, None, copy)
    owner.restore(job, {}, None, copy)
    owner.unlock(job)
    copy.demand_whole()
    assert_unharmed(fake, ranks)


def test_memory_is_renewed_by_way_of_the_host_on_a_gpu_that_is_full(fake, ranks, owner, job, image):
    fake.configure(capacity=fake.used_bytes(GPUS[0]) + PAGE)
    copy_and_go_on(owner, job, image, renewing=job)
    ranks.do("assert all(attribute(15, address) for address in made)")
    assert_unharmed(fake, ranks)


def test_memory_that_could_not_be_renewed_is_refused_before_the_pause(fake, owner, job, image, monkeypatch):
    fake.configure(capacity=fake.used_bytes(GPUS[0]) + PAGE)
    monkeypatch.setattr(host_memory, "spare", lambda _: 4 * MIB)
    with pytest.raises(Refused, match="an allocation of 6 MiB"):
        owner.saving(image).prepare(job, job)


def test_with_too_little_host_memory_the_copy_goes_to_the_disk(fake, ranks, owner, job, image, monkeypatch):
    monkeypatch.setattr(host_memory, "spare", lambda _: 4 * MIB)
    (note,) = copy_and_go_on(owner, job, image).notes
    assert "go to the disk" in note and not image.is_mount()
    host_memory.free(image)
    through_the_image(owner, job, image)
    assert_unharmed(fake, ranks)


def test_memory_that_is_filled_after_the_look_at_it_is_saved_too(fake, ranks, owner, job, image):
    (copy := owner.saving(image)).prepare(job, ())
    ranks.do("made |= fill([70 * MIB])")
    owner.lock(job, 20)
    owner.checkpoint(job, None, copy)
    copy.close()
    owner.forget()
    owner.restore(job, {}, None, owner.loading(image, {}))
    owner.unlock(job)
    assert_unharmed(fake, ranks)


@pytest.fixture
def stashing(ranks, job, monkeypatch):
    """All but the first pages are worth a stash, and it need leave only two more free."""
    monkeypatch.setattr(saving, "DIRECT_BYTES", PAGE)
    for module in (saving, room):
        monkeypatch.setattr(module, "CONTEXT_BYTES", 2 * PAGE)
    ranks.do("free = got('cuMemGetInfo_v2', byref(c_size_t()))")


@pytest.fixture
def go_on(monkeypatch):
    """A stash stays on the GPU until this is set."""

    def tell_late(holders, verb):
        assert verb != "complete" or event.wait(20)
        tell(holders, verb)

    event, tell = threading.Event(), Holders.tell
    monkeypatch.setattr(Holders, "tell", tell_late)
    return event


def test_ranks_run_on_while_a_stash_goes_to_the_host(fake, ranks, owner, job, image, stashing, go_on):
    ranks.do("put(shared, b'at the pause')", 1)
    used = fake.used_bytes(GPUS[0])
    copy = save(owner, job, image, job)
    owner.restore(job, {}, None, copy)
    owner.unlock(job)
    ranks.do("put(shared, b'afterwards')", 1)
    ranks.do("beside(lambda: note(str(got('cuMemGetInfo_v2', byref(c_size_t())) == free)))")
    ranks.make_progress()
    assert not (image / "whole").exists()
    assert fake.used_bytes(GPUS[0]) < 2 * used, "the holder has kept the blocks that were renewed"

    go_on.set()
    saving.await_whole(image)
    pages = (image / "0.pages").read_bytes()
    assert pages.find(b"at the pause") >= PAGE and b"afterwards" not in pages
    assert wait_until(lambda: [file.name for file in ranks.folder.glob("[TF]*")]) == ["True"]
    assert_unharmed(fake, ranks)


@pytest.mark.parametrize("free_pages", [8, 100])
def test_a_stash_of_any_part_restores(fake, ranks, owner, job, image, stashing, free_pages):
    fake.configure(capacity=fake.used_bytes(GPUS[0]) + free_pages * PAGE)
    through_the_image(owner, job, image)
    assert_unharmed(fake, ranks)


def test_a_stash_leaves_room_for_all_that_the_ranks_have_at_the_pause(
    fake, ranks, owner, job, image, stashing, go_on
):
    (copy := owner.saving(image)).prepare(job, ())
    ranks.do("got('cuMemAllocPitch_v2', byref(c_size_t()), MIB, 16, 4)")  # which the driver saves
    fake.configure(capacity=(capacity := fake.used_bytes(GPUS[0]) + 5 * PAGE))
    fake.inject("import", HOLDER, "hang")
    owner.lock(job, 20)
    owner.checkpoint(job, None, copy)
    fake.clear()
    copy.finish()
    owner.restore(job, {}, None, copy)
    owner.unlock(job)
    assert (ranks.control / "gate.stashed").exists()
    assert capacity - fake.used_bytes(GPUS[0]) >= 2 * PAGE
    go_on.set()
    assert_unharmed(fake, ranks)


def test_a_stash_leaves_room_for_each_ranks_largest_renewal():
    def block(pages, pid, renews=True):
        return Block("device", pages * PAGE, GPUS[0], None, (Member(pid, 0, False, 0),), renews, 0)

    blocks = [block(3, 10), block(5, 10), block(2, 11), block(9, 11, renews=False)]
    assert room.margin(blocks) == room.margin([]) + 7 * PAGE


def test_no_stash_is_made_on_a_gpu_that_others_use(ranks, owner, job, image, stashing):
    ranks.do("cu('cuIpcCloseMemHandle', shared)", 1)
    copy = save(owner, job[:1], image)
    owner.restore(job[:1], {}, None, copy)
    assert (image / "0.map").exists() and not (ranks.control / "gate.stashed").exists()


def test_kept_descriptors_leave_the_job_its_own_and_reach_no_child(fake, ranks, owner, job):
    ranks.do("import resource; resource.setrlimit(7, (64, resource.getrlimit(7)[1]))")
    ranks.do("blocks = [new_block() for _ in range(300)]; before = len(os.listdir('/proc/self/fd'))")
    round_trip(owner, job)
    ranks.do("""
assert len(os.listdir('/proc/self/fd')) >= before + 300 and os.open('/', 0) < 64
if not (child := os.fork()):
    os._exit(len(os.listdir('/proc/self/fd')) > before + 1)
assert os.waitpid(child, 0)[1] == 0""")
    used = fake.used_bytes(GPUS[0])
    ranks.do("[cu('cuMemRelease', block) for block in blocks]")
    assert fake.used_bytes(GPUS[0]) == used - 300 * PAGE
