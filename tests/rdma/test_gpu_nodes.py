"""Two nodes of eight ranks on the fake GPU. They share memory as NCCL does, and send by Soft-RoCE."""

import re
import shlex

import pytest

from ranksnap.lab.guest_image import TOOLS
from tests.fakes.gpu import GPUS, FakeGpu
from tests.gpu import default_nccl
from tests.gpu.ranks import Progress
from tests.rdma.jobs import SWAPPED, Job, install_programs

DRIVER, PROGRAM = f"{TOOLS}/driver", "/opt/default-nccl"
RANKS = range(16)
GPUS_OF = {"n1": GPUS[:8], "n2": GPUS[8:]}

# Soft-RoCE can pin a file's pages only if that is in memory.
INSTALL = f"""set -e; cp -a driver {DRIVER}; cp -a program {PROGRAM}; mount -t tmpfs gpus {DRIVER}/memory
ln -sf {DRIVER}/cuda-checkpoint {TOOLS}/bin"""
PLACES = f"""for p in $(pgrep -xf '{PROGRAM}/rank .*'); do
grep -zo '^RANK=.*' /proc/$p/environ; grep -om1 '/memory/c..' /proc/$p/maps; done"""


@pytest.fixture
def gpu_lab(new_cluster):
    """Guests of its own, with long deadlines: eight ranks and their holders share one emulated processor."""
    lab = new_cluster(lease_seconds=180, gpu_lock_seconds=180, drain_seconds=180).up("--nodes", 2, "--rdma")
    for node, gpus in GPUS_OF.items():
        fake = FakeGpu(lab.share / node)
        fake.install("610.1", gpus)
        (fake.tools / "program").mkdir()
        default_nccl.build(fake.tools / "program", fake.driver)
        lab.exec(node, "sh", "-c", INSTALL, cwd=fake.tools)
    return lab


def buses(job):
    """For each rank, the PCI bus of the GPU that has its context."""
    found = re.findall(r"RANK=(\d+)\0/memory/c(..)", "".join(job.on_both(PLACES)))
    return [bus for _, bus in sorted(found, key=lambda pair: int(pair[0]))]


@pytest.mark.full
@pytest.mark.alone
@pytest.mark.timeout(1500)
def test_sixteen_ranks_are_saved_and_moved_to_other_gpus_and_their_sums_stay_right(gpu_lab):
    """Each rank has a probe that waits in every pause, and fails if it is sent too soon. See its net.c."""
    (folder := gpu_lab.share / "sixteen").mkdir()
    progress, rank = Progress(folder), f"{PROGRAM}/rank {shlex.quote(str(folder))} 16"
    commands = {f"gpu{n}": (f"RANK={n} {rank}", f"RANK={n + 8} {rank}") for n in range(8)}

    def advance():
        goal = max(map(progress.step, RANKS)) + 2  # one sum by NVLS, and one by P2P
        job.wait(lambda: min(map(progress.step, RANKS)) >= goal, f"step {goal}")

    programs = install_programs(gpu_lab)
    with Job(gpu_lab, programs, commands, f"LD_LIBRARY_PATH={DRIVER} REST_MICROSECONDS=500000") as job:
        job.wait_for("sums by NVLS", 16)
        advance()
        before = buses(job)
        assert before == [gpu[4:6] for gpu in GPUS]
        job.checkpoint()
        advance()

        job.stop()
        # The fake driver's memory is in use for as long as it has such a lock.
        job.wait(lambda: "OFDLCK" not in "".join(job.on_both("cat /proc/locks")), "the GPUs to be freed")
        job.restore(*SWAPPED)
        advance()
        assert buses(job) == before[8:] + before[:8]

        (folder / "stop").touch()
        assert job.finish().count("has the right sums") == 16
