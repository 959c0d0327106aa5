"""Programs that check every message, and jobs that stand in a checkpoint's way."""

import re

import pytest

from tests.rdma.jobs import SWAPPED, own

pytestmark = pytest.mark.root


@pytest.mark.timeout(900)
@pytest.mark.parametrize(
    "moves",
    [
        pytest.param([(), SWAPPED], id="two"),
        pytest.param([(), SWAPPED, (), (), ()], id="five", marks=pytest.mark.full),
    ],
)
def test_nothing_is_lost_repeated_or_reordered_over_restores_in_a_row(start, programs, moves):
    """With it run a program that works as NCCL does, and one whose rdma_cm listener keeps accepting."""
    commands = {name: own(name, 7001 + n) for n, name in enumerate(("sequence", "like_nccl", "cm_echo"))}
    job = start(commands, environment=f"FAKE_CUDA={programs}/libcuda.so.1")
    job.wait_for_progress(6)
    # The "GPU memory" is registered again, under new keys, while the job keeps running.
    job.checkpoint()
    for options in moves:
        job.wait_for_progress(6)
        job.stop()
        job.restore(*options)
    job.wait_for_progress(6)
    assert len(re.findall(r"checked [1-9]", job.finish())) == 6


def test_a_rank_that_opened_the_device_itself_is_refused_by_name(start):
    job = start({"misfit": ("misfit bypass",)})
    job.wait_for("in the way")
    result = job.checkpoint(check=False)
    assert result["state"] == "refused"
    assert re.search(r"misfit \(pid \d+ on n1\) opened /dev/infiniband/uverbs0 behind", result["error"])
    job.finish()


@pytest.mark.full
def test_a_send_that_never_completes_names_its_queue_pair_and_costs_nothing(start):
    job = start({"misfit": ("misfit stuck",)})
    job.wait_for("in the way")
    number = re.search(r"in the way with (\w+)", job.log())[1]
    result = job.checkpoint(check=False)
    assert result["state"] == "rolled_back"
    assert f"queue pair {number} on rxe0 still has 1 sends in flight" in result["error"]
    job.finish()
