"""UCX with its `ib` transports on, which is to say with no UCX_TLS."""

import time

import pytest

from tests.rdma.jobs import SMALL_UCX_POOLS, SWAPPED, ucx_perftest

pytestmark = pytest.mark.root


@pytest.mark.parametrize(
    ("tests", "seconds_away"),
    [
        ({"tag_bw": 65536}, 0),
        pytest.param({"tag_bw": 8, "ucp_put_bw": 65536, "ucp_get": 8}, 60, marks=pytest.mark.full),
        pytest.param({"tag_bw": 65536, "ucp_put_bw": 8, "ucp_get": 65536}, 60, marks=pytest.mark.full),
    ],
)
def test_ucx_perftest_goes_on_over_rdma_after_a_move(start, tests, seconds_away):
    commands = {test: ucx_perftest(7300 + n, test, size) for n, (test, size) in enumerate(tests.items())}
    job = start(commands, environment="" if seconds_away else " ".join(SMALL_UCX_POOLS))
    job.wait_for_progress(len(tests))
    job.stop()
    time.sleep(seconds_away)  # longer than UCX would wait for a peer
    result = job.restore(*SWAPPED)
    job.wait_for_progress(len(tests))
    before = job.packets_received()
    job.wait_for_progress(len(tests))
    assert all(now > then + 10 for now, then in zip(job.packets_received(), before, strict=True))
    assert result["bandwidth"]["after"] > 0
    assert "exited" not in job.log()


def test_a_job_on_one_node_that_only_opens_ucx_is_restored(start, programs):
    """It also holds GPU device files, as a forked data loader does; any that CRIU cannot dump will do."""
    files = "/dev/nvidiactl /dev/gdrdrv"
    alias = f"for file in {files}; do cp -a /dev/infiniband/uverbs0 $file; done"
    job = start(
        {"idle": (f"{alias}; python3 {programs}/open_ucx.py 7</dev/nvidiactl 8</dev/gdrdrv",)},
        environment=" ".join(SMALL_UCX_POOLS),
    )
    job.wait_for("UCX is open; UCX_TLS is None")
    assert job.connected()[0]
    job.stop()
    job.restore("--map", "n1=n2")
    assert job.connected()[1]
    job.finish()
    job.on_both(f"rm -f {files}")
