import pytest

from tests.cluster import BRIEF_READINGS, Cluster
from tests.stacks.journey import Journey


@pytest.fixture(scope="session")
def apart(tmp_path_factory, tools):
    """Four nodes that do not share /tmp, as real ones do not."""
    cluster = Cluster(tmp_path_factory.mktemp("stacks"), tools=tools, **BRIEF_READINGS)
    try:
        yield cluster.up("--nodes", 4, "--private-tmp")
    finally:
        cluster.down()


@pytest.fixture
def job(apart):
    journey = Journey(apart)
    yield journey
    journey.clean_up()
