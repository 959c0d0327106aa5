"""Replicas of a job that holds GPU memory."""

import socket
import sys
from contextlib import suppress

import pytest

from tests.cluster import wait_until
from tests.exchange import JOBS
from tests.gpu.language_model import Serving
from tests.replicas.family import order
from tests.stacks import installed

pytestmark = pytest.mark.root


@pytest.mark.parametrize(
    "machine",
    [pytest.param("fake", marks=pytest.mark.full), pytest.param("real", marks=pytest.mark.gpu)],
    indirect=True,
)
@pytest.mark.parametrize("owned", [True, False], ids=["owned", "staged"])
def test_each_replica_has_its_own_gpu_memory_on_an_idle_gpu_if_there_is_one(machine, owned):
    with socket.create_server(("", 0)) as free:
        port = free.getsockname()[1]
    names, ranksnap = [f"server-{port}-{number}" for number in range(3)], machine.cluster.ranksnap
    env = machine.environment | {"RANK": "0", "RANKSNAP_OWN_GPU_MEMORY": str(owned)}
    ranksnap("run", "--job", names[0], "--detach", "--", sys.executable, JOBS / "commanded.py", port, env=env)
    try:
        wait_until(lambda: is_open(port), "the server to listen")
        order(socket.socket(), port, "from gpu_memory import Device\n(device := Device()).write(b'saved')")
        ranksnap("checkpoint", names[0])
        births = [ranksnap("restore", names[0], "--as", name, "--json").json for name in names[1:]]
        members = [ranksnap("show", name, "--json").json["members"][0] for name in names]
        ports = [member["ports"].get(str(port), port) for member in members]

        for number, each in enumerate(ports):
            code = f"before = device.read(5).decode()\ndevice.write(b'own-{number}')\nbefore"
            assert order(socket.socket(), each, code) == "saved"
        assert [order(socket.socket(), each, "device.read(5).decode()") for each in ports] == [
            "own-0",
            "own-1",
            "own-2",
        ]
        if machine.fake:
            assert len({context.gpu for context in machine.fake.contexts()}) == 2
            assert ["shares GPU-" in "".join(birth["warnings"]) for birth in births] == [False, True]
    finally:
        for name in names:
            ranksnap("kill", name, check=False)


def is_open(port):
    with suppress(ConnectionError):
        return order(socket.socket(), port, "True")


@pytest.mark.gpu
@pytest.mark.parametrize("machine", ["real"], indirect=True)
def test_two_replicas_of_a_compiled_language_model_give_its_tokens_and_compile_nothing(machine):
    Serving(machine.cluster, machine.folder, sys.executable, "cuda").check()


@pytest.mark.full
@pytest.mark.parametrize("machine", ["fake"], indirect=True)
def test_so_do_those_of_a_small_one_on_the_processor(machine):
    Serving(machine.cluster, machine.folder, installed.pytorch() / "python", "cpu").check()
