"""Markers, and the fixtures that run real services."""

import asyncio
import os
import secrets
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import asyncpg
import pytest

from ranksnap import paths
from ranksnap.lab.services import SERVICES, Services
from ranksnap.toolchain import cuda_checkpoint
from ranksnap.toolchain.install import ensure_tools
from tests import lanes
from tests.cluster import BRIEF_READINGS, Cluster

pytest.register_assert_rewrite("tests.lab.node_contract")
os.environ["RANKSNAP_CONFIG"] = os.devnull  # the machine's own settings may name a cluster in production
os.environ.pop("KUBERNETES_SERVICE_HOST", None)  # or, in a pod, `run` would wait for an agent that is gone


pytest_xdist_auto_num_workers = lanes.pytest_xdist_auto_num_workers
pytest_runtest_protocol = lanes.pytest_runtest_protocol


def pytest_addoption(parser):
    parser.addoption("--full", action="store_true", help="also run repeats, long waits and soaks")


@pytest.hookimpl(tryfirst=True)  # xdist reads the lanes in a hook of its own
def pytest_collection_modifyitems(config, items):
    if not config.getoption("--full"):
        config.hook.pytest_deselected(items=[item for item in items if item.get_closest_marker("full")])
        items[:] = [item for item in items if not item.get_closest_marker("full")]
    lanes.arrange(config, items)
    for item in items:
        if {"lab", "rdma_lab", "rig", "new_cluster"} & set(item.fixturenames):
            item.add_marker("root")
        if item.get_closest_marker("gpu") and not cuda_checkpoint.has_driver():
            item.add_marker(pytest.mark.skip(reason="needs an NVIDIA GPU"))
        if item.get_closest_marker("root") and os.geteuid() != 0:
            item.add_marker(pytest.mark.skip(reason="needs root"))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    if report.failed:
        for value in (item.funcargs or {}).values():
            if isinstance(value, Cluster):
                report.sections.extend(value.log_tails().items())
    return report


@pytest.fixture(scope="session")
def tools():
    """The tools folder, built from the current sources."""
    ensure_tools(print)
    return paths.tools()


@pytest.fixture(scope="session")
def _shared_services(tmp_path_factory):
    services = Services(tmp_path_factory.mktemp("services"), print)
    yield services
    services.stop(*SERVICES)


@pytest.fixture(scope="session")
def temporal_address(_shared_services):
    """`host:port` of a Temporal server that all tests share."""
    return _shared_services.start("temporal").temporal


@pytest.fixture(scope="module")
def own_temporal(tmp_path_factory):
    """The same for one file. Take it to ask all nodes how they are: on the shared one, some are gone."""
    services = Services(tmp_path_factory.mktemp("temporal"), print)
    yield services.start("temporal").temporal
    services.stop("temporal")


@pytest.fixture
def database_url(_shared_services):
    """The `postgresql://` URL of an empty database."""
    server = _shared_services.start("postgres").database
    name = f"test_{secrets.token_hex(6)}"

    async def execute(statement):
        connection = await asyncpg.connect(server)
        await connection.execute(statement)
        await connection.close()

    # On a thread, so as to leave the test's own event loop alone.
    with ThreadPoolExecutor(1) as thread:
        thread.submit(asyncio.run, execute(f"CREATE DATABASE {name}")).result()
        yield f"{server.rpartition('/')[0]}/{name}"
        thread.submit(asyncio.run, execute(f"DROP DATABASE {name} WITH (FORCE)")).result()


def _lab(reuse, tmp_path_factory, tools, *options, **settings):
    """The lab in the home that the variable `reuse` names, which is left up, or else a new one."""
    kept = os.environ.get(reuse)
    cluster = Cluster(kept or tmp_path_factory.mktemp("lab"), tools=tools, **settings)
    try:
        yield cluster.up(*([] if kept and (cluster.home / "run/lab.json").exists() else options))
    finally:
        if not kept:
            cluster.down()


@pytest.fixture(scope="session")
def lab(tmp_path_factory, tools):
    """Four namespace nodes."""
    yield from _lab("RANKSNAP_TEST_LAB", tmp_path_factory, tools, "--nodes", 4, **BRIEF_READINGS)


@pytest.fixture(scope="session")
def rdma_lab(tmp_path_factory, tools):
    """Two guests with Soft-RoCE."""
    yield from _lab("RANKSNAP_TEST_RDMA_LAB", tmp_path_factory, tools, "--nodes", 2, "--rdma")


@pytest.fixture
def new_cluster(tmp_path_factory, tools):
    """Makes a `Cluster` of the test's own, with nothing started yet, and takes it down afterwards."""
    made = []

    def make(home=None, **settings):
        settings = {"tools": tools, **BRIEF_READINGS, **settings}
        made.append(Cluster(home or tmp_path_factory.mktemp("home"), **settings))
        return made[-1]

    yield make
    for cluster in made:
        cluster.down()


@pytest.fixture(scope="session")
def portable():
    """What `ranksnap setup --portable` writes, where any user can reach it."""
    with tempfile.TemporaryDirectory(prefix="ranksnap-portable-") as folder:
        os.chmod(folder, 0o755)
        Cluster(folder).ranksnap("setup", "--portable", Path(folder, "ranksnap"))
        yield Path(folder, "ranksnap")
