"""GPU memory that is shared between processes is refused for as long as it is."""

import pytest

from ranksnap.model.errors import StepError
from tests.gpu.ranks import each_driver, round_trip

# Each statement, and what the rank shares after it.
ON_ANY_DRIVER = [
    ("a, b = create(), create(); start = map_all(a, b)", set()),
    ("fd = export(b)", {"exported", "descriptor"}),
    ("call('cuMemRelease', a); call('cuMemRelease', b); os.close(fd)", {"exported"}),
    ("b = make('cuMemRetainAllocationHandle', ctypes.c_uint64(start.value + SIZE.value))", {"exported"}),
    ("unmap(start, 2)", {"exported"}),
    ("call('cuMemRelease', b)", set()),
    (
        "a = create(); fd = os.dup(first := export(a)); os.close(first); call('cuMemRelease', a)",
        {"descriptor"},
    ),
    ("start = map_all(a := take_in(fd)); call('cuMemRelease', a)", {"imported"}),
    ("unmap(start)", set()),
    ("a = create(ON_HOST)", set()),
    ("os.close(export(a))", {"host"}),
    ("call('cuMemRelease', a)", set()),
    ("pool = create_pool()", set()),
    ("os.close(export(pool, 'cuMemPoolExportToShareableHandle'))", {"pool", "descriptor"}),
    ("call('cuMemPoolDestroy', pool)", set()),
    ("p = make('cuMemAlloc_v2', SIZE); [call('cuIpcGetMemHandle', Shareable(), p) for _ in 'ab']", {"ipc"}),
    ("call('cuMemFree_v2', p)", set()),
    ("event = make('cuEventCreate', 6); call('cuIpcGetEventHandle', Shareable(), event)", {"ipc"}),
    ("call('cuEventDestroy_v2', event)", set()),
]
# These need a second process, a second GPU, or a fabric.
ON_THE_FAKE = [
    ("a = create(handle_type=FABRIC); export(a, handle_type=FABRIC)", {"exported"}),
    ("call('cuMemRelease', a); a = create()", set()),
    ("start = map_all(a := create_team()); call('cuMemRelease', a)", {"multicast"}),
    ("unmap(start)", set()),
    ("pool = make('cuMemPoolImportFromShareableHandle')", {"pool"}),
    ("p = make('cuMemPoolImportPointer'); call('cuMemPoolDestroy', pool)", {"pool"}),
    ("call('cuMemFreeAsync', p, None)", set()),
    ("p = open_anothers(); assert device.cuda.cuMemFree_v2(p)", {"ipc"}),
    ("call('cuIpcCloseMemHandle', p)", set()),
    ("event = make('cuIpcOpenEventHandle')", {"ipc"}),
    ("call('cuEventDestroy_v2', event)", set()),
    ("memory = make('cuImportExternalMemory')", {"external"}),
    ("call('cuDestroyExternalMemory', memory)", set()),
]


def follow(ranks, history):
    (rank,) = ranks.start("gpu_puppet.py", 1)
    for statements, shared in history:
        ranks.do(statements)
        assert set(ranks.gate.survey([rank])[rank].shares) == shared, statements
    ranks.finish()


@each_driver
def test_memory_counts_as_shared_until_the_last_thing_that_names_it_is_gone(node):
    follow(node.ranks, ON_ANY_DRIVER)


def test_imports_fabric_handles_and_multicast_are_followed_too(ranks):
    follow(ranks, ON_THE_FAKE)


@each_driver
def test_a_rank_is_refused_while_it_shares_memory_and_saved_once_it_does_not(node):
    gpus, ranks, _ = node
    processes = ranks.start("gpu_puppet.py", 2)
    ranks.do("map_all(create())", rank=0)
    ranks.do("a = create(); os.close(export(a))", rank=1)

    (problem,) = gpus.survey(processes).problems
    assert problem.startswith("rank 1 ") and "(exported cuMem handles)" in problem
    assert "NCCL_P2P_DISABLE=1 NCCL_NVLS_ENABLE=0 NCCL_CUMEM_ENABLE=0" in problem
    # A hook may release it, and so the lock looks again.
    assert gpus.survey(processes, with_hooks=[processes[1].job_pid]).problems == ()
    with pytest.raises(StepError, match=r"^rank 1 .* shares GPU memory"):
        gpus.lock(processes, 20)
    gpus.unlock(processes)

    ranks.do("call('cuMemRelease', a)", rank=1)
    assert gpus.survey(processes).problems == ()
    round_trip(gpus, processes)
    ranks.finish()
