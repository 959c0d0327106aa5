from typing import NamedTuple

import pytest

from ranksnap.node.gpu import Gpus, Staging, host_memory
from tests.fakes.gpu import FakeGpu
from tests.gpu.machine import Machine
from tests.gpu.ranks import Ranks


class Node(NamedTuple):
    gpus: Gpus
    ranks: Ranks
    capture: str


@pytest.fixture
def fake(tmp_path, tools):
    driver = FakeGpu(tmp_path / "tools", like=tools)
    yield driver
    driver.clear()


@pytest.fixture
def ranks(tmp_path, fake):
    started = Ranks(tmp_path, fake.tools, fake.job_environment)
    yield started
    started.close()


@pytest.fixture
def staging(ranks, tmp_path):
    yield Staging(ranks.control, tmp_path / "staged")
    host_memory.free(tmp_path / "staged")


@pytest.fixture
def gpus(fake, ranks):
    """The fake driver's, in a job that was started with the gate."""
    ranks.gate.expect()
    return Gpus(fake.tools, gate=ranks.gate)


@pytest.fixture
def owner(gpus, ranks):
    """As `gpus`, in a job whose memory ranksnap owns."""
    ranks.gate.own_memory()
    return gpus


@pytest.fixture
def image(tmp_path):
    """A folder for a copy of owned memory."""
    yield tmp_path / "gpu-memory"
    host_memory.free(tmp_path / "gpu-memory")


@pytest.fixture(
    params=[
        "fake cuda-checkpoint",
        "fake driver-binding",
        pytest.param("real cuda-checkpoint", marks=pytest.mark.gpu),
        pytest.param("real driver-binding", marks=pytest.mark.gpu),
    ]
)
def node(request, tmp_path, tools):
    """Each driver with each way of calling it."""
    driver, capture = request.param.split()
    folder, environment = tools if capture == "cuda-checkpoint" else tmp_path, {}
    if driver == "fake":
        fake = FakeGpu(tmp_path / "tools", binary=capture == "cuda-checkpoint")
        folder, environment = fake.tools, fake.job_environment
    started = Ranks(tmp_path, tools, environment)
    yield Node(Gpus(folder, gate=started.gate), started, capture)
    started.close()


@pytest.fixture(scope="session")
def _machines(tmp_path_factory, tools):
    started = {}

    def get(kind):
        if kind not in started:
            started[kind] = Machine(tmp_path_factory.mktemp(kind), tools, real=kind == "real")
            started[kind].cluster.ranksnap("up")
        return started[kind]

    yield get
    for machine in started.values():
        machine.cluster.ranksnap("down")


@pytest.fixture
def machine(request, _machines):
    """Its parameter is `fake` or `real`."""
    machine = _machines(request.param)
    yield machine
    for gate in machine.gates.iterdir():
        gate.unlink()
    for job in machine.folder.glob("job-*"):
        if (job / "step.0").exists() and not (job / "status").exists() and not (job / "losses.0").exists():
            print(machine.cluster.ranksnap("logs", job.name, check=False).stdout[-3000:])
            machine.cluster.ranksnap("kill", job.name, check=False)
