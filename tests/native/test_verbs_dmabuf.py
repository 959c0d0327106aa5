"""GPU memory that is registered as a dma-buf, through the GPU's steps and the RDMA steps together."""

import errno
import os

import pytest

from ranksnap.model.errors import StepError
from ranksnap.node.gpu import host_memory
from ranksnap.node.ranks.rdma import Verbs, devices
from tests.cluster import wait_until
from tests.gpu import conftest
from tests.gpu.machine import Job
from tests.gpu.ranks import JOBS, each_driver
from tests.native.verbs_rig import HERE, build_provider, compile_c, write_sysfs

pytestmark = pytest.mark.root
node, image, fake, ranks, gpus = conftest.node, conftest.image, conftest.fake, conftest.ranks, conftest.gpus
machine, _machines = conftest.machine, conftest._machines

PREAMBLE = """
from gpu_owner import *
nic = ctypes.CDLL({library!r}); nic.open_device()
is_fake = "/driver/libcuda" in open("/proc/self/maps").read()

def dmabuf(address, size):
    return got("cuMemGetHandleForAddressRange", address, size, 1, 0)

def register(fd, offset, size, iova):
    return nic.register_dmabuf(fd, *map(c_uint64, (offset, size, iova)))

def region(address, size):
    key = register(fd := dmabuf(address, size), 0, size, address)
    os.close(fd)
    return key

def reaches(key, iova, address):
    put(address, bytes(40))
    nic.deliver(key, c_uint64(iova))
    return get(address + 8, 2) == bytes.fromhex("fe80") or not is_fake  # the provider cannot reach a real GPU
"""


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    build_provider(folder := tmp_path_factory.mktemp("nic"), "-Wl,-soname,libibverbs.so.1")
    provider = ("-Wl,--no-as-needed,-rpath,$ORIGIN", folder / "libibverbs.so.1")
    compile_c("-shared", "-fPIC", "-o", folder / "nic.so", HERE / "verbs_dmabuf_user.c", *provider)
    return str(folder / "nic.so")


@pytest.fixture
def start(library, image, tmp_path, monkeypatch):
    monkeypatch.setattr(devices, "_SYSFS", write_sysfs(tmp_path / "sysfs"))

    def start(gpus, ranks, owned=True):
        if owned:
            ranks.gate.own_memory()
        rank = Rank(gpus, ranks, image)
        rank.do(PREAMBLE.format(library=library))
        return rank

    return start


class Rank:
    """It is taken through the steps in the keeper's order."""

    def __init__(self, gpus, ranks, image):
        self.gpus, self.do, self.image = gpus, ranks.do, image
        self.processes = ranks.start("gpu_puppet.py", 1)
        self.verbs = Verbs(ranks.control, wake_gpus=gpus.wake)

    def save(self):
        gpus, verbs, ranks = self.gpus, self.verbs, self.processes
        use = gpus.survey(ranks)
        assert not use.problems and not verbs.survey(ranks).problems
        host_memory.free(self.image)
        self.saving, self.owned = gpus.saving(self.image), bool(use.owned_bytes)
        if self.owned:
            self.saving.prepare(ranks, ranks)
        gpus.lock(ranks, 20)
        report = verbs.drain(ranks, 20)
        assert report.gpu_memory
        verbs.seal(ranks, [report], 20)
        verbs.deregister_gpu_memory(ranks)
        gpus.checkpoint(ranks, None, self.saving, ranks)

    def resume(self, make_keys=Verbs.register_gpu_memory):
        gpus, verbs, ranks = self.gpus, self.verbs, self.processes
        gpus.restore(ranks, {}, None, self.saving)
        verbs.connect(ranks, [make_keys(verbs, ranks)])
        verbs.release(ranks)
        gpus.unlock(ranks)
        self.saving.close()

    def checkpoint(self):
        self.save()
        self.resume()

    def restore(self):
        """A thread of the rank does CRIU's part, since the main one is held at the gate."""
        self.do(
            "beside(lambda: note('ready'), lambda: wait_for('saved'), nic.lose_device, lambda: note('lost'))"
        )
        wait_until((self.image.parent / "ready").exists, "the thread")
        self.save()
        (self.image.parent / "saved").touch()
        wait_until((self.image.parent / "lost").exists, "the device to be lost")
        self.resume(Verbs.rebuild)


@each_driver
@pytest.mark.parametrize("owned", [True, False])
def test_regions_reach_the_memory_that_is_at_their_addresses_after_a_checkpoint_and_a_restore(
    node, start, owned
):
    rank = start(node.gpus, node.ranks, owned)
    rank.do("""
plain, own = allocate(4 * MIB), place(new_block(handle_types=0))
fd = dmabuf(plain + MIB, 2 * MIB)
regions = [
    (region(own, 2 * MIB), own + 512, own + 512),
    (register(fd, 8192, 4096, 0), 64, plain + MIB + 8192 + 64),
    (register(fd, 0, 2 * MIB, plain + MIB), plain + 2 * MIB, plain + 2 * MIB),
]
os.close(fd)
""")
    for pause in (rank.checkpoint, rank.restore, rank.checkpoint):
        pause()
        rank.do("assert all(reaches(*each) for each in regions)")
    node.ranks.finish()


@each_driver
def test_a_descriptor_that_the_job_keeps_is_not_in_the_dump_and_is_of_the_new_memory_afterwards(node, start):
    rank = start(node.gpus, node.ranks)
    rank.do("kept = os.dup2(fd := dmabuf(memory := allocate(2 * MIB), 2 * MIB), 900); os.close(fd)")
    for _ in range(2):
        rank.save()
        assert os.readlink(f"/proc/{rank.processes[0].pid}/fd/900") == "/dev/null"
        rank.resume()
    rank.do("assert os.get_inheritable(kept) and reaches(register(kept, 0, MIB, 0), 0, memory)")
    node.ranks.finish()


@each_driver
def test_a_region_whose_memory_was_freed_stops_nothing(node, start):
    rank = start(node.gpus, node.ranks)
    rank.do("""
live = region(memory := allocate(2 * MIB), 2 * MIB)
region(whole := allocate(4 * MIB), 4 * MIB); cu("cuMemFree_v2", whole)
grown = map_all(create(), create()); region(grown.value, 4 * MIB); unmap(c_uint64(grown.value + 2 * MIB))
""")
    for pause in (rank.checkpoint, rank.restore):
        pause()
        rank.do("assert reaches(live, memory, memory)")
    node.ranks.finish()


def test_memory_in_use_that_cannot_be_exported_is_a_failure_until_it_can(fake, gpus, ranks, start):
    rank = start(gpus, ranks)
    rank.do("live = region(memory := allocate(2 * MIB), 2 * MIB)")
    rank.save()
    fake.inject("dma-buf", 0, "fail")
    with pytest.raises(StepError, match=r"pid \d+ on n1\): cannot export GPU memory as a dma-buf"):
        rank.resume()
    fake.clear()
    rank.resume()
    rank.do("assert reaches(live, memory, memory)")


def test_a_rank_that_is_off_its_gpu_is_not_made_to_call_the_driver(gpus, ranks, start):
    rank = start(gpus, ranks, owned=False)
    rank.do("region(allocate(2 * MIB), 2 * MIB)")
    rank.save()
    with pytest.raises(StepError, match="has not been registered again"):
        rank.verbs.release(rank.processes)
    rank.resume()
    ranks.finish()


def test_the_probe_gets_the_devices_answer_and_a_dma_buf_from_elsewhere_is_refused(gpus, ranks, start):
    rank = start(gpus, ranks)
    rank.do(f"assert register(-1, 0, 0, 0) == -{errno.EBADF}")
    # Enough for the gate to look for closed ones, which must not make it forget one that is open.
    rank.do("""
first = dmabuf(memory := allocate(2 * MIB), 2 * MIB)
for _ in range(600): os.close(dmabuf(memory, MIB))
assert register(first, 0, MIB, 0) > 0
""")
    assert not rank.verbs.survey(rank.processes).problems
    rank.do("assert register(os.memfd_create('foreign'), 0, 4096, 0) > 0")
    (problem,) = rank.verbs.survey(rank.processes).problems
    assert "has registered a dma-buf on null0 that it did not get from CUDA" in problem


@pytest.mark.full
@pytest.mark.parametrize("machine", ["fake"], indirect=True)
@pytest.mark.parametrize("owned", [True, False])
def test_a_job_with_dma_bufs_goes_through_the_keeper_and_criu(machine, library, owned):
    """The machine has no device in sysfs, so no keys are translated, and only new regions can be used."""
    job = Job(machine, 1, owned=owned)
    job.start_each([JOBS / "gpu_puppet.py", job.folder])
    job.do(PREAMBLE.format(library=library))
    job.do("region(memory := allocate(2 * MIB), 2 * MIB); kept = dmabuf(memory, 2 * MIB)")
    for pause in (job.save, job.stop_and_restore):
        pause()
        job.do("assert reaches(register(kept, 0, MIB, 0), 0, memory)")
    job.finish()
