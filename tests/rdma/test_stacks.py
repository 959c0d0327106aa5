"""Stacks that connect again after their nodes have swapped, where the device has another name."""

import re
from contextlib import contextmanager, nullcontext
from types import SimpleNamespace

import pytest

from tests.rdma import stacks
from tests.rdma.jobs import SMALL_UCX_POOLS, SWAPPED, Job, on_both

pytestmark = [pytest.mark.full, pytest.mark.timeout(1800)]
PROGRAMS = {"nccl": "nccl_net", "nixl": "python3", "ucc": "ucc_sums"}


@contextmanager
def renamed(lab):
    on_both(lab, "rdma dev set rxe0 name roce7")
    try:
        yield
    finally:
        on_both(lab, "rdma dev set roce7 name rxe0")


@contextmanager
def occupied(lab, port):
    """By an rdma_cm listener outside the job, on both nodes."""
    listen = f"rping -s -a 0.0.0.0 -p {port} </dev/null >/dev/null 2>&1 & echo $! > /tmp/rping.pid"
    on_both(lab, f"{listen}; until rdma resource show cm_id | grep -q 'LISTEN.*:{port}'; do sleep 0.2; done")
    try:
        yield
    finally:
        on_both(lab, "kill $(cat /tmp/rping.pid)")


@pytest.fixture(scope="module")
def swapped(rdma_lab, programs):
    commands = stacks.install(rdma_lab)
    # UCX is kept from falling back to TCP, with which a broken device would pass.
    with Job(rdma_lab, programs, commands, " ".join([*SMALL_UCX_POOLS, "UCX_NET_DEVICES=rxe0:1"])) as job:
        job.wait_for_progress(2 * len(commands))
        job.stop()
        with renamed(rdma_lab):
            job.restore(*SWAPPED)
            job.wait_for_progress(2 * len(commands))
            before = job.connected()
            job.connect_again()
            job.wait_for("has connected anew", 2 * len(commands))
            job.wait_for_progress(2 * len(commands))
            return SimpleNamespace(before=before, after=job.connected(), log=job.finish())


@pytest.mark.parametrize("stack", PROGRAMS)
def test_old_connections_and_new_ones_carry_the_right_bytes_over_rdma(swapped, stack):
    for before, after in zip(swapped.before, swapped.after, strict=True):
        assert 0 < before.count(PROGRAMS[stack]) < after.count(PROGRAMS[stack])
    assert all(f"{stack} {end} checked" in swapped.log for end in ("server", "client"))


def test_rdma_cm_binds_resolves_and_connects_by_the_first_addresses_after_each_swap(rdma_lab, programs):
    with Job(rdma_lab, programs, {"cm_anew": ("cm_anew 7410", "cm_anew 7410 n1")}) as job:
        job.wait_for_progress(2)
        [port] = re.findall(r"listening on port (\d+)", job.log())
        for in_use in (False, True, False):
            job.stop()
            with occupied(rdma_lab, port) if in_use else nullcontext():
                job.restore(*SWAPPED)
                job.wait_for_progress(2)
                job.wait_for_progress(2)  # the first count may be of a round that began before the stop
        job.connect_again()  # not sooner: on its first nodes, a job's own path is taken as it is
        job.wait_for("listening on port", 2)
        job.wait_for_progress(2)
        job.wait_for_progress(2)
        job.finish()
