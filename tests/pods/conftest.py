from contextlib import ExitStack

import pytest

from ranksnap.toolchain import apt
from tests.cluster import BRIEF_READINGS, Cluster
from tests.exchange import JOBS, LabJob
from tests.pods import runtime


@pytest.fixture(scope="package")
def _nodes(tmp_path_factory, tools, portable):
    """A lab of their own, since containerd changes its nodes' mounts and routes."""
    apt.install(["runc"], print)
    home = tmp_path_factory.mktemp("pods")
    cluster = Cluster(home, tools=tools, container_runtime=runtime.SOCKET, **BRIEF_READINGS)
    with ExitStack() as stack:
        stack.callback(cluster.down)
        cluster.up("--nodes", 2).put(JOBS / "pod_server.py")
        runtime.write_images(images := home / "images.tar")
        nodes = [runtime.Node(cluster, number, portable) for number in range(2)]
        for node in nodes:
            stack.callback(node.stop)
            node.start(images)
        yield nodes


@pytest.fixture
def nodes(_nodes):
    yield _nodes
    for node in _nodes:
        node.clear()


@pytest.fixture
def cluster(nodes):
    return nodes[0].cluster


@pytest.fixture
def job(cluster):
    """Of the namespace `team`. Its `label` is the name that its pods give."""
    job = LabJob(cluster)
    job.label, job.name = job.name, f"team.{job.name}"
    yield job
    job.clean_up()
