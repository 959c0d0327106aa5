"""The cut, for NCCL work that reaches the GPU from a CUDA graph or from a statically linked NCCL."""

import time
from types import SimpleNamespace

import pytest

from ranksnap.model import cut
from ranksnap.node.ranks.collectives import Cut
from tests.cluster import wait_until
from tests.gpu.ranks import agree as agree_through
from tests.gpu.ranks import round_trip

real_driver = pytest.mark.parametrize(
    "node", [pytest.param("real cuda-checkpoint", marks=pytest.mark.gpu)], indirect=True
)


def agree(nodes, seconds=30):
    """Each node has a `Cut` of its own, which remembers its last round."""
    each = SimpleNamespace(hold=lambda holder, *round: holder.hold(nodes[holder], *round))
    return agree_through(each, list(nodes), seconds)


@pytest.mark.parametrize(
    ("library", "pattern", "size", "counted"),
    [
        ("framework", "graph", 3, True),
        ("framework", "updated_clone", 2, True),
        ("framework", "after_a_spoilt_capture", 2, True),
        ("framework", "recapturing", 2, True),
        ("framework", "nested", 2, False),
        ("framework", "partly_nested", 2, False),
        ("static", "eager", 3, False),
        ("static", "far_ahead", 2, False),
        ("static", "pipeline", 4, False),
        ("static", "crossed", 2, False),
        ("static", "graph", 2, False),
        ("static", "recapturing", 2, False),
    ],
)
def test_gpus_lock_at_a_cut_every_time(gpus, ranks, library, pattern, size, counted):
    processes = ranks.start("nccl_patterns.py", size, size, library, pattern)
    nodes = {Cut(ranks.control): processes[i::2] for i in range(2)}
    for _ in range(5):
        reports = agree(nodes)
        assert cut.agreed(reports), cut.obstacles(reports)
        assert ("0" * 16 not in cut.merge(reports).tallies) == counted
        gpus.lock(processes, 5)
        gpus.unlock(processes)
        for holder, node in nodes.items():
            holder.release(node)
        ranks.make_progress()


@pytest.mark.parametrize(
    ("library", "pattern", "named"),
    [("framework", "graph", "rank 1"), ("static", "eager", "an NCCL kernel of rank 0")],
)
def test_there_is_no_cut_until_a_late_rank_has_caught_up(ranks, library, pattern, named):
    processes, holder = ranks.start("nccl_patterns.py", 2, 2, library, pattern), Cut(ranks.control)
    (ranks.folder / "late.1").touch()
    wait_until((ranks.folder / "stalled.1").exists)

    def disagreement():
        holder.release(processes)
        time.sleep(0.01)
        return cut.obstacles(agree({holder: processes}, seconds=0.1))

    wait_until(lambda: named in disagreement())
    (ranks.folder / "late.1").unlink()
    assert cut.agreed(agree({holder: processes}))


@pytest.mark.parametrize(
    ("name", "backlog"),
    [
        ("_Z37ncclKernel_SendRecv_RING_SIMPLE_Sum_int8_t", 1),
        ("_ZN4vllm26cross_device_reduce_1stage", 1),
        ("gemm", 0),
    ],
)
def test_only_a_kernel_that_waits_for_peers_is_followed(ranks, name, backlog):
    processes, holder = ranks.start("gpu_puppet.py", 1), Cut(ranks.control)
    ranks.do("stream, stall = make('cuStreamCreate', 1), HOST_FUNCTION(lambda _: wait_for('go'))")
    ranks.do(f"kernel = make('cuLibraryGetKernel', stall, b'{name}'); nothing = ctypes.pointer(ZERO)")
    ranks.do("call('cuLaunchKernel_ptsz', kernel, *[1] * 7, stream, ctypes.byref(nothing), None)")
    assert holder.hold(processes, (), 1).backlog == backlog
    (ranks.folder / "go").touch()
    assert cut.agreed(agree({holder: processes}))


def test_static_nccl_ranks_that_share_a_gpu_are_refused(gpus, ranks):
    processes = ranks.start("nccl_patterns.py", 3, 3, "static", "eager")
    (problem,) = gpus.survey(processes, Cut(ranks.control).nccl_ranks(processes)).problems
    assert problem.startswith(f"{processes[0]} and {processes[2]} are NCCL ranks that share")


@real_driver
def test_the_real_nccls_kernels_are_held_and_awaited_when_it_is_called_unseen(node):
    gpus, ranks, _ = node
    processes, holder = ranks.start("gpu_puppet.py", 1), Cut(ranks.control)
    ranks.do("from nccl_alone import Alone; nccl = Alone(device, unseen=True)")
    ranks.do("nccl.check(nccl.send_to_itself)")
    assert holder.nccl_ranks(processes) == (processes[0].job_pid,)
    ranks.do("replay = nccl.graph(); nccl.check(replay); stall = HOST_FUNCTION(lambda _: wait_for('go'))")

    ranks.do("call('cuLaunchHostFunc', nccl.stream, stall, None); nccl.send_to_itself(); replay()")
    assert holder.hold(processes, (), 1).backlog == 2
    (ranks.folder / "go").touch()
    assert cut.agreed(agree({holder: processes}))

    ranks.do("beside(lambda: note('near'), lambda: nccl.check(replay), lambda: note('past'))")
    wait_until((ranks.folder / "near").exists)
    round_trip(gpus, processes)
    ranks.make_progress()
    assert not (ranks.folder / "past").exists()
    holder.release(processes)
    wait_until((ranks.folder / "past").exists)
    assert cut.agreed(agree({holder: processes}))
    holder.release(processes)
    ranks.finish()


@real_driver
def test_pytorch_outlives_a_pause_that_is_longer_than_its_timeout(node, capfd):
    gpus, ranks, _ = node
    processes, holder = ranks.start("torch_impatient.py", 1), Cut(ranks.control)
    wait_until((ranks.control / f"collectives.{processes[0].pid}").exists, "PyTorch to check a timeout", 5)
    assert holder.hold(processes, (), 1).empty
    gpus.lock(processes, 10)
    time.sleep(3)
    gpus.unlock(processes)
    holder.release(processes)
    ranks.finish()
    assert "operation timeout" not in capfd.readouterr().err
