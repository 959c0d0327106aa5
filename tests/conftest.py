"""Markers, and the fixtures that run real services."""

import asyncio
import os
import secrets
from concurrent.futures import ThreadPoolExecutor

import asyncpg
import pytest

from ranksnap import paths
from ranksnap.lab.services import SERVICES, Services
from ranksnap.toolchain import cuda_checkpoint
from ranksnap.toolchain.install import ensure_tools


def pytest_addoption(parser):
    parser.addoption("--full", action="store_true", help="also run repeats, long waits and soaks")


def pytest_collection_modifyitems(config, items):
    if not config.getoption("--full"):
        config.hook.pytest_deselected(items=[item for item in items if item.get_closest_marker("full")])
        items[:] = [item for item in items if not item.get_closest_marker("full")]
    for item in items:
        if item.get_closest_marker("gpu") and not cuda_checkpoint.has_driver():
            item.add_marker(pytest.mark.skip(reason="needs an NVIDIA GPU"))
        if item.get_closest_marker("root") and os.geteuid() != 0:
            item.add_marker(pytest.mark.skip(reason="needs root"))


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
