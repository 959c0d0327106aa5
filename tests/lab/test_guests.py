import shutil

import pytest

from tests.cluster import wait_until
from tests.lab.leftovers import Leftovers
from tests.lab.node_contract import NodeContract


@pytest.fixture
def nodes(rdma_lab):
    return rdma_lab


class TestGuests(NodeContract):
    @pytest.mark.full  # a guest takes long to start the command line
    def test_ranksnap_on_a_node_reaches_the_server(self, nodes):
        super().test_ranksnap_on_a_node_reaches_the_server(nodes)


@pytest.mark.full
def test_verbs_traffic_passes_between_guests(rdma_lab):
    pingpong = ["ibv_rc_pingpong", "-g", "0", "-c", "-e", "-n", "20"]
    client = f"until {' '.join(pingpong)} n1; do sleep 0.2; done"
    with rdma_lab.spawn("lab", "exec", "n1", "--", "timeout", 60, *pingpong) as server:
        assert "20 iters" in rdma_lab.exec("n2", "timeout", 60, "sh", "-c", client).stdout
        assert server.wait(60) == 0


@pytest.mark.full
def test_a_guest_has_what_rdma_jobs_need(rdma_lab):
    script = """
        command -v ib_write_bw ucx_perftest mpirun rping fi_pingpong nft >/dev/null
        python3 -c 'import mpi4py, pyverbs.device'
        : </dev/ptmx
        "$RANKSNAP_TOOLS/bin/criu" check >&2
        ulimit -l
    """
    assert rdma_lab.exec("n1", "bash", "-ec", script).stdout == "unlimited\n"


def test_the_emulator_is_that_of_debian_13_whatever_this_machine_has(rdma_lab):
    board = rdma_lab.exec("n1", "cat", "/sys/class/dmi/id/product_version").stdout
    assert board.startswith("pc-i440fx-10.")


def test_exec_returns_while_something_that_it_started_holds_the_output(rdma_lab):
    pid = rdma_lab.exec("n1", "sh", "-c", "sleep 600 & echo $!", timeout=60).stdout.strip()
    rdma_lab.exec("n1", "kill", pid)


def test_a_command_ends_when_its_caller_is_killed(rdma_lab):
    with rdma_lab.spawn("lab", "exec", "n1", "--", "sh", "-c", "echo $$; exec sleep 600") as caller:
        pid = int(caller.stdout.readline())
        caller.kill()
    wait_until(lambda: rdma_lab.exec("n1", "kill", "-0", pid, check=False).code != 0)


@pytest.mark.full
def test_up_again_restarts_an_agent_that_has_died(rdma_lab):
    old = rdma_lab.up().state["nodes"][0]["agent_pid"]
    rdma_lab.exec("n1", "sh", "-c", f"kill -9 {old}; while kill -0 {old}; do sleep 0.1; done")
    new = rdma_lab.up().state["nodes"][0]["agent_pid"]
    assert new != old
    assert "agent" in rdma_lab.exec("n1", "cat", f"/proc/{new}/cmdline").stdout


@pytest.mark.full
@pytest.mark.alone
def test_up_again_delivers_changed_tools_and_down_ends_the_guest(new_cluster, tools, tmp_path):
    own_tools = shutil.copytree(tools, tmp_path / "tools")
    lab = new_cluster(tmp_path / "an odd, 'name'", tools=own_tools).up("--rdma", "--nodes", 1)
    before = lab.state["nodes"][0]
    (own_tools / "new").write_text("delivered")
    after = lab.up().state["nodes"][0]
    assert lab.exec("n1", "sh", "-c", 'cat "$RANKSNAP_TOOLS/new"').stdout == "delivered"
    assert (after["pid"] == before["pid"], after["agent_pid"] == before["agent_pid"]) == (True, False)
    leftovers = Leftovers([after["pid"]])
    lab.down()
    assert leftovers.names() == []
