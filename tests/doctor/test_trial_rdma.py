"""`doctor --trial` on Soft-RoCE."""

import pytest

from ranksnap.lab.guest_image import TOOLS
from tests.doctor.trials import ALL_PASSED, ALWAYS, NOT_TRIED, ON_ONE_NODE, SMALL, trial
from tests.fakes.gpu import GPUS, FakeGpu

pytestmark = [pytest.mark.full, pytest.mark.alone, pytest.mark.timeout(1500)]

DRIVER = f"{TOOLS}/driver"
OVER_RDMA = ("RDMA rxe0", "RDMA rxe0, new connection")
# Soft-RoCE can pin a file's pages only if that is in memory.
INSTALL = f"""set -e; cp -a driver {DRIVER}; mount -t tmpfs gpus {DRIVER}/memory
ln -sf {DRIVER}/cuda-checkpoint {TOOLS}/bin"""
# A message lies in the second half of a buffer of 2 MiB, until the next one takes its place.
SPOIL = r"""
import os, re, subprocess, time
pid = subprocess.check_output(["pgrep", "-nf", "^[^ ]* -Pm ranksnap.node.trial"], text=True).strip()
spans = re.findall(r"^(\w+)-(\w+) rw.* \S+/memory/d", open(f"/proc/{pid}/maps").read(), re.M)
starts = [int(start, 16) for start, end in spans if int(end, 16) - int(start, 16) == 2 << 20]
memory = os.open(f"/proc/{pid}/mem", os.O_WRONLY)
for _ in range(200):
    for start in starts:
        os.pwrite(memory, b"!", start + (1 << 20) + 7)
    time.sleep(0.005)
"""


def test_it_passes_over_rdma(rdma_lab, tmp_path):
    with trial(rdma_lab, "n1,n2", tmp_path) as running:
        assert running.finish().code == 0
    lacking = dict.fromkeys(("GPU memory", "RDMA from GPU memory"), NOT_TRIED)
    assert running.results == dict.fromkeys((*ALWAYS, *OVER_RDMA), ALL_PASSED) | lacking
    measured = [s["stage"] for s in running.report["trial"]["speeds"] if s["check"] == "RDMA rxe0"]
    assert measured == ["without", "running", "swap"]
    assert running.is_cleaned_up()


def test_gpu_memory_that_the_nic_has_is_restored_and_a_spoilt_message_in_it_is_named(new_cluster, tmp_path):
    """The swap is refused: the fake's memory is files, which `migrate` looks for on the other guest."""
    lab = new_cluster(lease_seconds=180, gpu_lock_seconds=180, drain_seconds=180).up("--nodes", 2, "--rdma")
    for node, gpus in (("n1", GPUS[:2]), ("n2", GPUS[2:4])):
        (fake := FakeGpu(lab.share / node)).install(gpus=gpus)
        lab.exec(node, "sh", "-c", INSTALL, cwd=fake.tools)
    with trial(lab, "n1,n2", tmp_path, *SMALL) as running:
        running.await_line("checkpointing")
        lab.exec("n2", "python3", "-Sc", SPOIL)
        assert running.finish().code == 1
    job, spoilt = "the job runs", "RDMA rxe0, GPU 1 by peermem"
    assert [check for check, row in running.rows.items() if row["causes"]] == [job, spoilt]
    assert running.results[job] == ALL_PASSED | {"swap": "failed"}
    [refusal] = running.rows[job]["causes"]
    assert all(f"{DRIVER}/memory/" in line for line in refusal.splitlines())
    assert all(": byte 7 of message " in cause for cause in running.rows[spoilt]["causes"])
    sound = (*ALWAYS[1:], *OVER_RDMA, "GPU 0 memory", "GPU 1 memory", "RDMA rxe0, GPU 0 by peermem")
    assert {check: running.results[check] for check in sound} == dict.fromkeys(sound, ON_ONE_NODE)
    assert running.results["RDMA rxe0, GPU 0 by dma-buf"] == NOT_TRIED
