import pytest

from tests.rdma.jobs import Job, build_programs


@pytest.fixture(scope="session")
def programs(rdma_lab):
    return build_programs(rdma_lab.share / "programs")


@pytest.fixture
def start(rdma_lab, programs):
    """Starts a `Job` on the guests, and kills it afterwards if it still runs."""
    jobs = []

    def start(commands, **options):
        jobs.append(Job(rdma_lab, programs, commands, **options))
        jobs[-1].start()
        return jobs[-1]

    yield start
    for job in jobs:
        job.kill()
