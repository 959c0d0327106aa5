"""What the collectives library counts, and under which names. `tests/gpu/test_cut.py` has the cut itself."""

import subprocess
from contextlib import contextmanager

import pytest

from ranksnap.model import cut
from ranksnap.model.process import Process
from ranksnap.node.keeper.launch import JOB_DEFAULTS
from ranksnap.node.ranks import nccl_timers
from ranksnap.node.ranks.collectives import Cut
from tests.cluster import wait_until
from tests.native.verbs_rig import HERE, compile_c


@pytest.fixture(scope="module")
def program(tmp_path_factory):
    folder, source = tmp_path_factory.mktemp("nccl"), HERE / "collectives_ranks.c"
    compile_c("-DAS_NCCL", "-shared", "-fPIC", "-o", folder / "libnccl.so", source)
    compile_c("-o", folder / "ranks", source, folder / "libnccl.so")
    return folder / "ranks"


@pytest.fixture
def running(tools, tmp_path):
    @contextmanager
    def running(*command, **variables):
        library = tools / "preload/libranksnap_collectives.so"
        environment = {"RANKSNAP_CONTROL": tmp_path, "LD_PRELOAD": library, **variables}
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "bufsize": 0}
        with subprocess.Popen(command, env=environment, **pipes) as child:
            assert child.stdout.readline() == b"ready\n"
            yield child, [Process(node="n1", pid=child.pid, job_pid=child.pid, name="ranks")]

    return running


@pytest.fixture
def after(program, running, tmp_path):
    def report(steps, seconds=30, **variables):
        with running(program, *steps.split(), **variables) as (_, processes):
            holder = Cut(tmp_path)
            try:
                return holder.hold(processes, [holder.hold(processes, [], seconds)], seconds)
            finally:
                holder.release(processes)

    return report


@pytest.mark.parametrize(
    ("steps", "sizes"),
    [
        ("3 split", [3, 4, 4]),
        ("3 2", [3, 3, 4]),
        ("3 3", [3, 3, 4]),
        ("03 12 23", [2, 2, 2, 4]),
        ("slip 3 split", [3, 4, 4]),
        ("later 3 split", [3, 4, 4, 4]),
        ("grouped grouped", [4, 4, 4]),
        ("reused", [4, 4, 4]),
        ("churn later split", [4, 4, 4]),
        ("ncclCommRevoke split", [4]),
    ],
)
def test_each_communicator_has_one_name_on_all_of_its_ranks(after, steps, sizes):
    tallies = after(steps).tallies
    assert sorted((tally.seen, tally.parties) for tally in tallies.values()) == [(n, n) for n in sizes]


def test_a_shrink_that_aborts_its_parent_takes_that_out_of_the_cut(after):
    tallies = after("abort").tallies
    assert sorted((tally.seen, tally.parties) for tally in tallies.values()) == [(1, 4), (3, 3)]


@pytest.mark.parametrize(
    "step", ["ncclCommWindowRegister", "ncclCommSuspend", "ncclCommResume", "ncclDevCommCreate", "grow"]
)
def test_a_call_in_which_all_ranks_meet_counts_as_a_collective(after, step):
    (tally,) = after(step).tallies.values()
    assert (tally.low, tally.high) == (1, 1)


@pytest.mark.parametrize("steps", ["signal", "put signal await-two", "signal put signal await-two"])
def test_signals_need_not_be_waited_for(after, steps):
    assert cut.agreed([after(steps)])


def test_a_rank_that_waits_for_signals_is_owed_them(after):
    obstacles = cut.obstacles([after("put await-two", seconds=0)])
    assert obstacles.startswith("a signal from rank 0 to 1 of communicator")


def test_a_rank_is_not_at_rest_while_it_finalizes(after):
    assert "is inside an NCCL call" in cut.obstacles([after("ncclCommFinalize", seconds=0, LINGER="1")])


def test_a_rank_shows_its_counts_while_it_waits_to_destroy_a_communicator(after):
    (tally,) = after("ncclCommResume ncclCommDestroy", LINGER="1").tallies.values()
    assert (tally.seen, tally.high) == (1, 1)


def test_pytorchs_collectives_time_out_only_apart_from_a_pause(running, tmp_path):
    source = HERE / "collectives_watchdog.c"
    compile_c("-DAS_TORCH", "-shared", "-fPIC", "-o", tmp_path / "libtorch.so", source)
    compile_c("-o", tmp_path / "watchdog", source, tmp_path / "libtorch.so")
    holder = Cut(tmp_path)
    with running(tmp_path / "watchdog") as (child, processes):

        def times_out():
            child.stdin.write(b"?")
            return child.stdout.readline() == b"1\n"

        wait_until(times_out)
        assert holder.hold(processes, [], 30).empty
        assert not times_out()
        holder.release(processes)
        wait_until(times_out)


@pytest.mark.parametrize(
    ("own", "named"),
    [
        ({}, []),
        ({"NCCL_RAS_ENABLE": "1"}, ["NCCL_RAS_ENABLE=1"]),
        ({"TORCH_NCCL_HEARTBEAT_TIMEOUT_SEC": "480"}, ["TORCH_NCCL_HEARTBEAT_TIMEOUT_SEC=480"]),
        ({"TORCH_NCCL_HEARTBEAT_TIMEOUT_SEC": "480", "TORCH_NCCL_ENABLE_MONITORING": "False"}, []),
        ({"TORCH_NCCL_HEARTBEAT_TIMEOUT_SEC": "soon"}, []),
    ],
)
def test_a_users_own_timer_that_a_pause_can_set_off_is_named_once(program, running, own, named):
    with running(program, **JOB_DEFAULTS | own) as (_, processes):
        assert [warning.split()[0] for warning in nccl_timers.warnings(processes * 2)] == named
