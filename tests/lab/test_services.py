import socket
import subprocess
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
from temporalio.client import Client

from ranksnap.lab.daemon import Daemon
from ranksnap.lab.endpoints import Endpoints, port_of
from ranksnap.lab.services import SERVICES, Services
from ranksnap.model.errors import Unavailable
from tests.lab.leftovers import Leftovers


async def test_up_again_starts_what_has_died_and_down_ends_it_all(new_cluster):
    machine = new_cluster()
    with ThreadPoolExecutor(2) as pool:
        first, twin = pool.map(lambda _: machine.ranksnap("up", "--json").json, range(2))
    assert first == twin
    assert set(first["pids"]) == set(SERVICES)
    agent_settings = psutil.Process(first["pids"]["agent"]).environ()
    assert "RANKSNAP_DATABASE" not in agent_settings
    assert agent_settings["RANKSNAP_HOME"] != str(machine.home)

    await (await Client.connect(first["temporal"])).start_workflow("kept", id="kept", task_queue="none")
    machine.ranksnap("run", "--job", "idle", "--detach", "--", "sleep", "600")
    leftovers = Leftovers(first["pids"].values())
    assert "sleep" in leftovers.names()

    for name in ("agent", "server", "temporal"):
        machine.crash(name)
    second = machine.ranksnap("up", "--json").json
    assert {name for name in SERVICES if first["pids"][name] == second["pids"][name]} == {"postgres"}
    assert second | {"pids": None} == first | {"pids": None}
    kept = await (await Client.connect(first["temporal"])).get_workflow_handle("kept").describe()
    assert kept.workflow_type == "kept"

    leftovers.add(second["pids"].values())
    machine.ranksnap("down")
    assert leftovers.names() == []


def test_a_port_that_was_taken_while_all_was_down_is_given_up(tmp_path):
    services = Services(tmp_path, print)
    before = services.start()
    assert services.start() == before
    with socket.create_server(("127.0.0.1", port_of(before.temporal))):
        after = services.start()
    assert after.temporal != before.temporal
    assert after.token == before.token
    assert Endpoints.read(tmp_path) == after


def test_a_service_that_dies_at_once_is_reported_with_its_last_words(tmp_path):
    daemon = Daemon(tmp_path, "doomed")
    daemon.start(["sh", "-c", "echo no room >&2"])
    with pytest.raises(Unavailable, match=r"(?s)doomed exited.*no room"):
        daemon.wait_until(lambda: False)


def test_a_pid_that_another_process_has_now_is_left_alone(tmp_path):
    daemon = Daemon(tmp_path, "old")
    daemon.start(["sleep", "600"])
    pid_file = tmp_path / "run/old.pid"
    boot = pid_file.read_text().split()[1].partition("/")[0]
    daemon.stop()
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as other:
        pid_file.write_text(f"{other.pid}\n{boot}/1\n")
        daemon.stop()
        assert other.poll() is None


def test_down_in_a_home_that_was_never_up_makes_nothing(new_cluster, tmp_path):
    new_cluster(tmp_path / "unused").ranksnap("down")
    assert not (tmp_path / "unused").exists()


def test_a_tools_folder_without_tools_is_refused(new_cluster, tmp_path):
    machine = new_cluster(tools=tmp_path)
    result = machine.ranksnap("up", check=False)
    assert (result.code, "has no bin/criu" in result.stderr) == (1, True)
    assert machine.services.pids() == {}
