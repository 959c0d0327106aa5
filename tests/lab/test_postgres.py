import os
import signal
import stat
from pathlib import Path
from urllib.parse import urlsplit

import asyncpg
import psutil
import pytest

from ranksnap.lab.endpoints import port_of
from ranksnap.lab.services import Services
from tests.cluster import wait_until


@pytest.fixture(scope="module")
def services(tmp_path_factory):
    closed = tmp_path_factory.mktemp("closed")
    closed.chmod(0o700)
    home = closed / ("a long name, with spaces " * 6) / "home"
    home.mkdir(parents=True)
    made = Services(home, print)
    made.start("postgres")
    yield made
    made.stop("postgres")
    assert stat.S_IMODE(closed.stat().st_mode) == 0o700


def test_it_runs_as_an_ordinary_user_and_listens_on_loopback_only(services):
    server = psutil.Process(services.pids()["postgres"])
    assert 0 not in server.uids()
    assert "CapEff:\t0000000000000000" in Path(f"/proc/{server.pid}/status").read_text()
    listening = [link.laddr for link in server.net_connections("all") if link.laddr]
    assert listening == [("127.0.0.1", port_of(services.endpoints.database))]


async def test_it_wants_the_password_that_only_the_owner_can_read(services):
    url = services.endpoints.database
    assert stat.S_IMODE((services.home / "endpoints.json").stat().st_mode) == 0o600
    with pytest.raises(asyncpg.InvalidPasswordError):
        await asyncpg.connect(url.replace(urlsplit(url).password, "wrong"))


async def test_after_a_kill_it_comes_back_at_the_same_address_with_its_data(services):
    before = services.endpoints
    old = await asyncpg.connect(before.database)
    await old.execute("CREATE TABLE kept AS SELECT 42 AS answer")
    # A backend that cannot notice the server's death would keep a new server from starting.
    os.kill(old.get_server_pid(), signal.SIGSTOP)
    os.kill(services.pids()["postgres"], signal.SIGKILL)
    wait_until(lambda: not services.pids())
    assert services.start("postgres") == before
    old.terminate()
    new = await asyncpg.connect(before.database)
    assert await new.fetchval("SELECT answer FROM kept") == 42
    await new.close()
