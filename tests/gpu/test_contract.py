"""What the keeper relies on, shown of the fake driver and the real one, by both ways of calling them."""

import os

import psutil
import pytest

from ranksnap.model.errors import NotQuiet, RankLost
from ranksnap.model.process import Process
from ranksnap.node.gpu import Staging, host_memory
from tests.cluster import wait_until


def test_memory_leaves_the_gpu_and_comes_back(node):
    gpus, ranks, capture = node
    processes = ranks.start("gpu_rank.py", 2, "--megabytes", 64)
    pids = tuple(p.job_pid for p in processes)
    use = gpus.survey(processes)
    assert (use.ranks, use.capture, use.problems) == (pids, capture, ())
    assert all(use.rank_bytes[pid] >= 64 << 20 for pid in pids)

    for _ in range(2):  # A repeat changes nothing.
        assert gpus.lock(processes, 10) == pids
    steps = ranks.step(0), ranks.step(1)
    for _ in range(2):
        assert gpus.checkpoint(processes) == pids
    emptied = gpus.survey(processes)
    assert emptied.bytes == 0
    assert "is checkpointed, not running" in emptied.problems[0]
    with pytest.raises(RankLost, match=r"rank 0 .* is still checkpointed"):
        gpus.unlock(processes)

    for _ in range(2):
        gpus.restore(processes, {})
    assert ranks.step(0) <= steps[0] + 1 and ranks.step(1) <= steps[1] + 1
    for _ in range(2):
        gpus.unlock(processes)
    ranks.finish()


def test_a_lock_that_times_out_names_the_rank_and_leaves_it_running(node):
    gpus, ranks, _ = node
    processes = ranks.start("gpu_rank.py", 2)
    (ranks.folder / "busy.1").touch()
    wait_until((ranks.folder / "occupied.1").exists)

    with pytest.raises(NotQuiet, match=r"^the GPU work of rank 1 .* within (1|0\.\d) s"):
        gpus.lock(processes, 1)

    (ranks.folder / "busy.1").unlink()
    ranks.make_progress(1)
    gpus.restore(processes, {})
    gpus.unlock(processes)
    ranks.finish()


def test_a_forked_child_and_a_process_without_cuda_are_passed_over(node):
    gpus, ranks, _ = node
    (rank,) = ranks.start("gpu_rank.py", 1, "--fork")
    others = (psutil.Process(rank.pid).children()[0].pid, os.getpid())
    processes = [rank, *(Process(node="n1", pid=pid, job_pid=pid, name="other") for pid in others)]

    assert gpus.survey(processes).ranks == (rank.job_pid,)
    assert gpus.lock(processes, 10) == gpus.checkpoint(processes) == (rank.job_pid,)
    gpus.demand_released(processes)
    gpus.restore(processes, {gpu.uuid: gpu.uuid for gpu in gpus.survey(processes).gpus})
    gpus.unlock(processes)
    ranks.finish()


@pytest.mark.root
def test_staged_memory_is_in_a_file_and_not_in_the_process(node, tmp_path):
    gpus, ranks, _ = node
    (rank,) = processes = ranks.start("gpu_rank.py", 1, "--megabytes", 64)
    staging = Staging(ranks.control, tmp_path / "staged")
    try:
        for _ in range(2):
            staging.prepare(processes, gpus.survey(processes))
            gpus.lock(processes, 10)
            before = _anonymous_bytes(rank)
            gpus.checkpoint(processes, staging)

            assert staging.notes == []
            assert (staging.folder / str(rank.job_pid)).stat().st_size >= 64 << 20
            assert _anonymous_bytes(rank) - before < 48 << 20
            assert not [m for m in psutil.Process(rank.pid).memory_maps() if str(staging.folder) in m.path]

            gpus.restore(processes, {}, staging)
            gpus.unlock(processes)
            staging.discard(processes)
            assert not staging.folder.exists()
            ranks.make_progress()
    finally:
        host_memory.free(staging.folder)
    ranks.finish()


def _anonymous_bytes(process):
    return sum(mapping.anonymous for mapping in psutil.Process(process.pid).memory_maps())
