"""The files in `infra/` that set a cluster up."""

import hashlib
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from ranksnap.lab.agent import Agent
from ranksnap.settings import KEYS
from ranksnap.toolchain import apt
from ranksnap.toolchain.commands import run
from ranksnap.toolchain.programs import from_conda_forge
from tests.cluster import Cluster
from tests.debian import unpacked
from tests.exchange import LabJob

INFRA = Path(__file__).parents[2] / "infra"


@pytest.mark.root
@pytest.mark.full
def test_what_the_image_holds_installs_on_a_node_and_its_agent_saves_and_restores_a_job(lab, tools, tmp_path):
    image, node, binary = tmp_path / "image", tmp_path / "node", tmp_path / "stand-in"
    binary.write_bytes(b"")
    options = ("--cuda-checkpoint", binary, "--cuda-checkpoint-sha256", hashlib.sha256(b"").hexdigest())
    path = {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    run(INFRA / "image/assemble", image, *options, env=path)
    for _ in range(2):
        run(image / "bin/install-on-node", image, node)
    shutil.rmtree(image)
    assert (node / "current/tools/bin/cuda-checkpoint").exists()

    own = {"RANKSNAP_NODE": "from-image", "RANKSNAP_NODE_DIR": str(node / "node"), "RANKSNAP_TOOLS": ""}
    agent, job = Agent(node, "agent", node / "node"), LabJob(lab)
    agent.daemon.start([node / "current/bin/agent-on-node"], lab.env | lab.services.node_environment() | own)
    try:
        agent.daemon.wait_until(agent.ready)
        run(node / "current/bin/ranksnap", "run", "--job", job.name, "--detach", "sleep", "600", env=own)
        job.do("checkpoint", stop=True)
        job.do("restore")
    finally:
        job.clean_up()
        agent.stop()
        lab.ranksnap("doctor", "--cluster", "--forget", "from-image", check=False)
        shutil.rmtree(node)


def test_compose_accepts_its_file_which_publishes_on_loopback_and_names_real_settings(tmp_path):
    program = from_conda_forge("docker-compose", ">=2", print) / "docker-compose"
    given = {"POSTGRES_PASSWORD": "a", "RANKSNAP_TOKEN": "b", "RANKSNAP_STORE": "s3://c"}
    services = json.loads(run(program, "-f", INFRA / "compose.yaml", "config", "--format=json", env=given))
    services = services["services"]
    assert {port["host_ip"] for s in services.values() for port in s.get("ports", ())} == {"127.0.0.1"}
    assert {name.lower().removeprefix("ranksnap_") for name in services["server"]["environment"]} <= set(KEYS)


@pytest.mark.root
def test_systemd_accepts_the_units_and_ranksnap_their_settings(tmp_path):
    apt.install(["libseccomp2", "libkmod2", "libapparmor1", "libip4tc2"], print)
    systemd = unpacked("systemd", "libsystemd-shared")
    for unit in INFRA.glob("systemd/*.service"):
        (tmp_path / unit.name).write_text(unit.read_text().replace("/opt/ranksnap/bin/ranksnap", "/bin/true"))
    env = {
        "LD_LIBRARY_PATH": str(next(systemd.glob("usr/lib/*-gnu/systemd"))),
        "SYSTEMD_UNIT_PATH": f"{tmp_path}:{next(systemd.rglob('sysinit.target')).parent}",
    }
    verify = [systemd / "usr/bin/systemd-analyze", "verify", *tmp_path.glob("*.service")]
    done = subprocess.run(verify, env=env, capture_output=True, text=True)
    assert done.returncode == 0 and "ranksnap-" not in done.stderr, done.stderr
    assert "\nKillMode=process\n" in (tmp_path / "ranksnap-agent.service").read_text()
    found = Cluster(tmp_path, config=INFRA / "systemd/ranksnap.toml").ranksnap("settings", "--json").json
    assert found["node_dir"]["value"] == "/var/lib/ranksnap"
