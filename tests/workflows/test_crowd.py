"""Many jobs at once, as when a node is drained."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.exchange import Exchange

JOBS = 20


@pytest.mark.full
def test_twenty_jobs_migrate_at_once_and_none_rolls_back(lab):
    jobs = [Exchange(lab) for _ in range(JOBS)]
    try:
        for job in jobs:
            job.start()
        with ThreadPoolExecutor(JOBS) as pool:
            ids = list(pool.map(lambda job: job.begin("migrate", node_map={"n1": "n3", "n2": "n4"}), jobs))
        results = [job.outcome(id, timeout=400) for job, id in zip(jobs, ids, strict=True)]
        assert [result.error for result in results if result.state != "succeeded"] == []
        assert all(result.rehearsed for result in results)
        for job in jobs:
            job.advance()
            job.finish()
    finally:
        for job in jobs:
            job.clean_up()
