from contextlib import ExitStack
from pathlib import Path
from tempfile import TemporaryDirectory

import pytest

from ranksnap.toolchain import apt
from tests.cluster import BRIEF_READINGS, Cluster
from tests.exchange import JOBS, LabJob
from tests.fakes.gpu import FakeGpu
from tests.pods import runtime


@pytest.fixture(scope="package")
def fake(tmp_path_factory, tools):
    """Each node has two GPUs, which a pod sees only if it is granted their files."""
    fake = FakeGpu(tmp_path_factory.mktemp("gpus") / "tools", like=tools)
    fake.install(device_files=True)
    return fake


@pytest.fixture(scope="package")
def _nodes(fake, portable):
    """A lab of their own, since containerd changes its nodes' mounts and routes."""
    apt.install(["runc"], print)
    with ExitStack() as stack:
        # /tmp may be in memory, and a node's pods are on its disk.
        home = Path(stack.enter_context(TemporaryDirectory(prefix="ranksnap-pods-", dir="/var/tmp")))
        cluster = Cluster(home, tools=fake.tools, container_runtime=runtime.SOCKET, **BRIEF_READINGS)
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
