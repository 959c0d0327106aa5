"""Interprocess events, which ranksnap imitates because the driver cannot save a process that has used one."""

from pathlib import Path

import pytest

from ranksnap.model.errors import NotQuiet
from ranksnap.node.gpu import host_memory, traces
from tests.cluster import wait_until
from tests.gpu.ranks import copy_and_go_on, each_driver, through_the_image

IMPORTS = "from gpu_owner import *; from gpu_streams import *"


def start(ranks):
    """Two ranks, each with a stream and the same event, which rank 0 has made."""
    ranks.gate.own_memory()
    processes = ranks.start("gpu_puppet.py", 2)
    ranks.do(f"{IMPORTS}; stream = new_stream(); offer_event('e', event := new_event())", 0)
    ranks.do(f"{IMPORTS}; stream = new_stream(); event = open_event('e'); assert is_done(event)", 1)
    return processes


def begin_waiting(ranks, rank, wait):
    """Returns once a thread of that rank sleeps in the call. It leaves the file `woke` behind."""
    (ranks.folder / "woke").unlink(missing_ok=True)
    ranks.do(f"beside(lambda: {wait}, lambda: note('woke'))", rank)
    tasks = Path(f"/proc/{ranks.children[rank].pid}/task")
    maps = (tasks.parent / "maps").read_text().splitlines()
    (table,) = (range(*(int(end, 16) for end in m.split()[0].split("-"))) for m in maps if "ipc-events" in m)

    def sleeps_on_the_table():
        calls = (call.read_text().split() for call in tasks.glob("*/syscall"))
        return any(len(words) > 1 and int(words[1], 16) in table for words in calls)

    wait_until(sleeps_on_the_table, "the wait to begin", 30)
    assert not (ranks.folder / "woke").exists()


@each_driver
@pytest.mark.parametrize(("recorder", "waiter"), [(0, 1), (1, 0)])
def test_a_wait_ends_when_the_other_process_has_done_its_work(node, recorder, waiter):
    start(ranks := node.ranks)
    # The driver may load a kernel for the first memset, and wait for all streams to do so.
    ranks.do("offer('m', shared := allocate(100)); paint(shared, 1, 0, stream)", recorder)
    ranks.do("shared = open_offer('m')", waiter)
    for turn, wait in enumerate(["'cuEventSynchronize', event", "'cuStreamWaitEvent', stream, event, 0"], 1):
        work = f"go = hold(stream); paint(shared, 1, {turn}, stream); cu('cuEventRecord', event, stream)"
        ranks.do(f"{work}; assert not is_done(event)", recorder)
        ranks.do("assert not is_done(event)", waiter)
        begin_waiting(ranks, waiter, f"cu({wait})")
        ranks.do("go()", recorder)
        ranks.do(f"wait_for('woke'); assert is_done(event) and get(shared, 1)[0] == {turn}", waiter)
        ranks.do("assert is_done(event)", recorder)
    ranks.finish()


@each_driver
@pytest.mark.root
def test_processes_that_share_events_are_saved_and_the_events_work_on(node, image):
    gpus, ranks, _ = node
    processes = start(ranks)
    ranks.do("many = [new_event() for _ in range(1000)]; [cu('cuEventRecord', e, stream) for e in many]")
    ranks.do("offer_event('later', event := many[-1])")
    assert [traces.unsavable_memory(process) for process in processes] == [None, None]

    copy_and_go_on(gpus, processes, image)
    host_memory.free(image)
    through_the_image(gpus, processes, image)
    ranks.do("go = hold(stream); cu('cuEventRecord', event, stream)", 0)
    ranks.do("assert is_done(event) and not is_done(event := open_event('later'))", 1)
    ranks.do("go()", 0)
    ranks.do("cu('cuEventSynchronize', event)", 1)
    ranks.finish()


def test_a_wait_is_for_the_record_that_was_the_latest_when_it_began(ranks):
    start(ranks)
    ranks.do("go = hold(stream); cu('cuEventRecord', event, stream)", 0)
    begin_waiting(ranks, 1, "cu('cuEventSynchronize', event)")
    ranks.do("cu('cuEventRecord', event, new_stream()); cu('cuEventSynchronize', event)", 0)
    ranks.do("assert is_done(event)", 1)
    ranks.make_progress()
    assert not (ranks.folder / "woke").exists()
    ranks.do("go(); wait_for('woke')", 0)


def test_a_record_in_a_threads_own_stream_follows_that_stream(ranks):
    start(ranks)
    ranks.do("go = hold(2); cu('cuEventRecord_ptsz', event, 0); cu('cuStreamSynchronize', 0)", 0)
    ranks.do("assert not is_done(event)", 1)


def test_a_stream_waits_for_its_own_processs_record_without_holding_up_the_host(ranks):
    start(ranks)
    ranks.do(
        "go = hold(stream); cu('cuEventRecord', event, stream); other = new_stream()\n"
        "cu('cuStreamWaitEvent', other, event, 0); assert status('cuStreamQuery', other) == NOT_READY; go()"
    )


def test_nobody_waits_for_a_process_that_has_died_even_before_it_is_reaped(ranks):
    start(ranks)
    ranks.do("hold(stream); cu('cuEventRecord', event, stream)", 0)
    begin_waiting(ranks, 1, "cu('cuEventSynchronize', event)")
    ranks.children[0].kill()
    ranks.do("wait_for('woke'); assert is_done(event)", 1)


def test_a_record_is_awaited_though_its_event_was_destroyed_before_it_was_opened(ranks):
    """PyTorch does not look at the result of the opening."""
    start(ranks)
    ranks.do("go = hold(stream); cu('cuEventRecord', event, stream); cu('cuEventDestroy_v2', event)", 0)
    ranks.do("assert not is_done(event := open_event('e'))", 1)
    ranks.do("go()", 0)
    ranks.do("cu('cuEventSynchronize', event)", 1)


def test_a_drain_outlasts_a_wait_for_another_process(ranks):
    processes = start(ranks)
    ranks.do("go = hold(stream); cu('cuEventRecord', event, stream); beside(lambda: wait_for('go'), go)", 0)
    begin_waiting(ranks, 1, "cu('cuEventSynchronize', event)")
    with pytest.raises(NotQuiet, match="cuEventSynchronize"):
        ranks.gate.close(processes[1:], 0.2)
    (ranks.folder / "go").touch()
    assert all(report.idle for report in ranks.gate.close(processes, 20).values())
    wait_until((ranks.folder / "woke").exists, "the end of the wait", 30)


@pytest.mark.full
def test_cells_are_used_again_and_those_of_a_dead_process_are_taken_over(ranks):
    start(ranks)
    ranks.do("while not status('cuEventCreate', byref(last := c_uint64()), 6): kept = last.value", 0)
    ranks.do(
        "cu('cuEventDestroy_v2', kept)\nfor _ in 'ab': cu('cuEventRecord', event, 0); cu('cuCtxSynchronize')"
    )
    ranks.do("new_event(); assert status('cuEventCreate', byref(c_uint64()), 6) == OUT_OF_MEMORY", 1)
    ranks.children[0].kill()
    ranks.children[0].wait()
    ranks.do("new_event()", 1)


def test_a_handle_from_another_job_or_node_is_refused(ranks):
    start(ranks)
    (ranks.folder / "e").write_bytes(
        (handle := (ranks.folder / "e").read_bytes())[:48] + b"another!" + handle[56:]
    )
    ranks.do("assert status('cuIpcOpenEventHandle', byref(c_uint64()), ticket('e')) == 400", 1)


def test_an_event_may_join_the_streams_of_a_capture_but_not_become_a_node(ranks, capfd):
    start(ranks)
    ranks.do(
        "go = hold(stream); cu('cuStreamBeginCapture_v2', stream, 0); cu('cuEventRecord', event, stream)"
    )
    ranks.do("assert is_done(event)", 1)
    ranks.do("assert status('cuEventRecordWithFlags', event, stream, 1) == 801")
    assert "cannot be a node of a graph" in capfd.readouterr().err
