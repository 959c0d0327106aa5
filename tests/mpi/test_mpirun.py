"""An Open MPI job over UCX, two ranks on each of two Soft-RoCE guests."""

import random
import time
from collections import Counter

import pytest

from tests.cluster import wait_until
from tests.exchange import JOBS, LabJob
from tests.rdma.jobs import SMALL_UCX_POOLS

OVER_UCX = "--mca pml ucx --mca osc ucx --mca pml_ucx_tls any --mca pml_ucx_devices any"
SMALLER_STILL = (
    "UCX_ALLOC_PRIO=md:sysv,md:posix,mmap,heap",
    "UCX_IB_RX_BUFS_GROW=64",
    "UCX_RC_VERBS_SEG_SIZE=2k",
)
PACKETS = "/sys/class/infiniband/rxe0/ports/1/hw_counters/rcvd_pkts"


class Mpi(LabJob):
    def start(self, *before):
        options = f"--allow-run-as-root --host n1:2,n2:2 -np 4 --bind-to none {OVER_UCX}".split()
        options += [word for setting in (*SMALL_UCX_POOLS, *SMALLER_STILL) for word in ("-x", setting)]
        program = [*before, "python3", self.cluster.put(JOBS / "mpi_mix.py"), self.folder]
        self.cluster.exec(
            "n1", "ranksnap", "mpirun", "--job", self.name, "--detach", "--", *options, *program
        )
        return self

    def steps(self):
        return (log := self.folder / "steps").exists() and log.stat().st_size

    def advance(self):
        before = self.steps()
        wait_until(
            lambda: self.steps() > before + 3 or not self.api.job(self.name).live, "steps", timeout=300
        )
        assert self.steps() > before, self.output()

    def finish(self):
        (self.folder / "stop").touch()
        assert self.exit_codes()[0] == 0, self.output()
        assert "steps on 4 ranks" in self.output()


@pytest.fixture
def new_mpi(rdma_lab):
    made = []
    yield lambda *before: made.append(Mpi(rdma_lab)) or made[-1].start(*before)
    for job in made:
        job.clean_up()


@pytest.mark.timeout(900)
@pytest.mark.parametrize("restores", [1, pytest.param(3, marks=pytest.mark.full)])
def test_every_result_is_right_through_stops_and_restores(rdma_lab, new_mpi, restores):
    job = new_mpi()
    job.advance()
    for turn in range(restores):
        saved = job.do("checkpoint", stop=True)
        assert [step.state for step in saved.steps if step.step == "drain"][-2:] == ["completed"] * 2
        job.do("restore", node_map={"n1": "n2", "n2": "n1"} if turn % 2 == 0 else {})
        packets = int(rdma_lab.exec("n1", "cat", PACKETS).stdout)
        job.advance()
        assert int(rdma_lab.exec("n1", "cat", PACKETS).stdout) > packets
    job.finish()


@pytest.fixture
def _guests_heed_nice(rdma_lab):
    """Or the ranks, which spin, would take most of the one processor from each upload."""

    def group_by_session(on):
        for node in rdma_lab.nodes:
            rdma_lab.exec(node, "sysctl", f"kernel.sched_autogroup_enabled={on}")

    group_by_session(0)
    yield
    group_by_session(1)


@pytest.mark.full
@pytest.mark.timeout(7200)
@pytest.mark.usefixtures("_guests_heed_nice")
def test_a_hundred_checkpoints_at_random_moments_start_up_included(new_mpi):
    """Five jobs take twenty each. The first comes at a random moment once the daemons have joined."""
    chance, outcomes = random.Random(3), Counter()
    for _ in range(5):
        job = new_mpi("nice", "-n10")
        wait_until(lambda job=job: job.api.job(job.name).state == "running", "the daemons", timeout=300)
        for turn in range(20):
            time.sleep(chance.uniform(0, 1 if turn else 8))
            result = job.attempt("checkpoint")
            assert result.state in ("succeeded", "refused", "rolled_back"), result.error
            outcomes[result.state, "running" if job.steps() else "starting", result.error] += 1
            for old in list(job.api.checkpoints(job.name))[1:]:
                job.api.remove_checkpoint(old.id)
        job.advance()
        job.finish()
        print(outcomes, flush=True)
    assert sum(count for (state, *_), count in outcomes.items() if state == "succeeded") >= 95, outcomes
