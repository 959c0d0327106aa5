import ctypes
import json
import os
import signal
import socket
import subprocess
import sys
import threading

import psutil
import pytest

from ranksnap.model.rdma import RdmaDevice
from ranksnap.node.agent.bandwidth import _probe, open_probe, run_both_ways, run_probe
from ranksnap.node.linux.processes import read
from ranksnap.node.probe import verbs_abi
from tests.cluster import wait_until

AGENT = """
import asyncio, sys
from ranksnap.model.rdma import RdmaDevice
from ranksnap.node.agent.bandwidth import _probe

async def both_ends(devices):
    return await _probe.run_probe(await _probe.open_probe("127.0.0.1", devices), devices, 0.1)

_probe._DEADLINE_SECONDS = float(sys.argv[1])
print(asyncio.run(both_ends([RdmaDevice(name="mlx5_0")])).model_dump_json())
"""


async def test_a_server_serves_one_probe_and_only_with_its_token():
    address = await open_probe("127.0.0.1", ())
    stranger = await run_probe(address.model_copy(update={"token": "0" * len(address.token)}), (), 0.1)
    first, second = await run_probe(address, (), 0.1), await run_probe(address, (), 0.1)

    assert not stranger.rates and stranger.note
    assert first.transport == "tcp" and len(first.rates) > 1 and min(first.rates) > 0
    assert not second.rates and "refused" in second.note


async def test_both_directions_are_probed_with_what_else_the_link_carried():
    for way in await run_both_ways(await open_probe("127.0.0.1", ()), "127.0.0.1", (), 0.1):
        assert len(way.others) == len(way.rates) > 1 and min(way.rates) > 0


@pytest.mark.root
async def test_the_probes_of_many_jobs_neither_outrank_the_agent_nor_take_its_share():
    wait_until(lambda: "(_serve)" not in str(threading.enumerate()), "the servers of earlier tests to go")
    addresses = [await open_probe("127.0.0.1", ()) for _ in range(4)]
    # A server that turns a stranger away has had its order, which comes after its priority.
    # The stranger is a bare socket, since a probe's client would compete for a place in front.
    for address in addresses:
        with socket.create_connection((address.host, address.port), 60) as stranger:
            stranger.sendall(b"0" * len(address.token))
            assert not stranger.recv(1)
    ends = [child for child in psutil.Process().children() if b"node.probe" in read(child.pid, "cmdline")]
    priorities, sessions = [end.nice() for end in ends], {os.getsid(end.pid) for end in ends}
    assert [bool((await run_probe(address, (), 0.1)).rates) for address in addresses] == [True] * 4
    assert sorted(priorities) == [-20, -20, os.nice(0), os.nice(0)] and len(sessions - {os.getsid(0)}) == 4


async def test_the_server_of_an_earlier_release_is_not_asked_for_the_way_back():
    address = (await open_probe("127.0.0.1", ())).replace(both_ways=False)
    there, back = await run_both_ways(address, "127.0.0.1", (), 0.1)
    assert there.rates and not back.rates and not back.note


@pytest.mark.parametrize("count", ["7\n", "N/A (no PMA)\n", None], ids=["slow", "unreadable", "absent"])
async def test_a_counter_that_misses_the_probe_is_not_believed(tmp_path, monkeypatch, count):
    if count:
        (tmp_path / "count").write_text(count)
    monkeypatch.setattr(_probe, "link_counter", lambda *_: (tmp_path / "count", 1))
    for way in await run_both_ways(await open_probe("127.0.0.1", ()), "127.0.0.1", (), 0.1):
        assert way.rates and not way.others


def test_a_server_that_nobody_calls_goes_away_with_no_agent_to_end_it():
    script = "from ranksnap.node.probe import __main__ as end; end._WAITS_SECONDS = 1; end._main()"
    with socket.create_server(("127.0.0.1", 0)) as listener:
        fd = listener.fileno()
        order = json.dumps([*listener.getsockname(), "token", "tcp", None, 0, fd]).encode()
        server = subprocess.run([sys.executable, "-c", script], input=order, pass_fds=[fd], timeout=60)
    assert server.returncode == -signal.SIGALRM


@pytest.mark.parametrize(
    ("fault", "seconds", "note"),
    [("raise(SIGKILL)", 45, "ended with status -9"), ("pause()", 1, "timed out")],
)
def test_a_driver_that_crashes_or_hangs_costs_the_agent_only_the_figure(tmp_path, fault, seconds, note):
    """It does so as it is loaded, which Python does with its lock held."""
    source = f"#include <signal.h>\n#include <unistd.h>\n__attribute__((constructor)) void f() {{ {fault}; }}"
    build = ["cc", "-shared", "-o", tmp_path / "libibverbs.so.1", "-xc", "-"]
    subprocess.run(build, input=source, text=True, check=True)
    env = os.environ | {"LD_LIBRARY_PATH": str(tmp_path)}
    result = json.loads(
        subprocess.check_output([sys.executable, "-c", AGENT, str(seconds)], env=env, timeout=60)
    )
    assert not result["rates"] and note in result["note"]


async def test_a_server_that_cannot_listen_gives_a_note(monkeypatch):
    def refuse(*_, **__):
        raise OSError("no ports left")

    monkeypatch.setattr(socket, "create_server", refuse)
    assert "no ports left" in (await run_probe(await open_probe("127.0.0.1", ()), (), 0.1)).note


@pytest.mark.parametrize("devices", [(), (RdmaDevice(name="absent0"),)])
async def test_an_rdma_probe_never_falls_back_to_tcp(devices):
    result = await run_probe(await open_probe("127.0.0.1", [RdmaDevice(name="absent0")]), devices, 0.1)
    assert not result.rates and result.transport == "rdma" and "no RDMA device" in result.note


def test_the_binding_agrees_with_the_installed_header(tools):
    claims = [f"IBV_{name} == {value}" for name, value in verbs_abi.CONSTANTS.items()]
    for name, kind in vars(verbs_abi).items():
        if name.startswith("ibv_"):
            for field, _ in kind._fields_:
                member = f"wr.rdma.{field}" if name == "ibv_send_wr" and field[0] == "r" else field
                if field[0] != "_":
                    claims.append(f"offsetof(struct {name}, {member}) == {getattr(kind, field).offset}")
            if name not in ("ibv_context", "ibv_context_ops", "ibv_qp"):
                claims.append(f"sizeof(struct {name}) <= {ctypes.sizeof(kind)}")
    source = "#include <infiniband/verbs.h>\n" + "".join(f'_Static_assert({c}, "{c}");\n' for c in claims)
    subprocess.run(["cc", "-fsyntax-only", "-xc", "-"], input=source, text=True, check=True)
