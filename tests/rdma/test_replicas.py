"""Replicas of a job on Soft-RoCE, on the very cards that it goes on using."""

import copy
import re

import pytest

from tests.rdma.jobs import OWN_PROGRAMS, SWAPPED, Job

pytestmark = pytest.mark.full
PROGRAMS = {name: OWN_PROGRAMS[name] for name in ("sequence", "cm_echo")}
"""Each fails on a message that is not its own peer's next. The second connects anew in every round."""
ENDS = 2 * len(PROGRAMS)


@pytest.mark.timeout(1200)
def test_two_replicas_run_beside_the_original_and_none_hears_another(rdma_lab, programs):
    with Job(rdma_lab, programs, PROGRAMS) as job:
        job.wait_for_progress(ENDS)
        job.checkpoint()
        one, two = copy.copy(job), copy.copy(job)
        one.name, two.name = f"{job.name}-1", f"{job.name}-2"
        try:
            job.restore("--as", one.name)
            job.restore("--as", two.name, *SWAPPED)
            for each in (one, two, job):
                each.wait_for_progress(ENDS)
            assert [found.count("sequence") for found in job.connected()] == [3, 3]

            rdma_lab.ranksnap("kill", job.name)
            for each in (one, two):
                each.wait_for_progress(ENDS)
            for each in (one, two):
                assert len(re.findall(r"checked [1-9]", each.finish())) == ENDS
        finally:
            for each in (one, two):
                rdma_lab.ranksnap("kill", each.name, check=False)
