"""Temporal behind nginx, which demands a client certificate and an API key."""

import pytest
import trustme

from ranksnap.doctor import services
from ranksnap.doctor.finding import examine
from ranksnap.lab.agent import RANKSNAP
from ranksnap.lab.daemon import Daemon
from ranksnap.lab.endpoints import Endpoints, is_free, port_of
from ranksnap.settings import Settings
from ranksnap.toolchain import programs
from tests.cluster import Cluster

pytestmark = pytest.mark.root

GATEWAY = """
daemon off; user root; master_process off; pid nginx.pid; error_log stderr;
events {{}}
http {{
    access_log off;
    server {{
        listen {address} ssl;
        http2 on;
        ssl_certificate server.pem; ssl_certificate_key server.pem;
        ssl_client_certificate ca.pem; ssl_verify_client on;
        location / {{
            if ($http_authorization != "Bearer sesame") {{ return 401; }}
            grpc_pass {temporal};
            grpc_read_timeout 5m;
        }}
    }}
}}
"""


@pytest.fixture(scope="module")
def gateway(tmp_path_factory, own_temporal):
    """The settings that it accepts."""
    folder = tmp_path_factory.mktemp("gateway")
    authority, stranger = trustme.CA(), trustme.CA()
    authority.cert_pem.write_to_path(folder / "ca.pem")
    stranger.cert_pem.write_to_path(folder / "stranger-ca.pem")
    for name, issuer in (("server", authority), ("both", authority), ("stranger", stranger)):
        issuer.issue_cert("temporal.test").private_key_and_cert_chain_pem.write_to_path(
            folder / f"{name}.pem"
        )
    client = authority.issue_cert("agent.test")
    client.cert_chain_pems[0].write_to_path(folder / "client.pem")
    client.private_key_pem.write_to_path(folder / "client.key")
    address = Endpoints.choose().temporal
    (folder / "nginx.conf").write_text(GATEWAY.format(address=address, temporal=own_temporal))
    (folder / "var/tmp/nginx").mkdir(parents=True)
    program = programs.from_conda_forge("nginx", ">=1.25.1", print).with_name("sbin") / "nginx"
    nginx = Daemon(folder, "nginx")
    nginx.start([program, "-e", "stderr", "-p", folder, "-c", "nginx.conf"])
    try:
        nginx.wait_until(lambda: not is_free(port_of(address)))
        yield {
            "temporal": address,
            "temporal_server_name": "temporal.test",
            "temporal_ca": folder / "ca.pem",
            "temporal_certificate": folder / "client.pem",
            "temporal_key": folder / "client.key",
            "temporal_api_key": "sesame",
        }
    finally:
        nginx.stop()


@pytest.mark.parametrize(
    ("change", "result", "words"),
    [
        ({}, "ok", "has the namespace"),
        ({"temporal_certificate": "both.pem", "temporal_key": None}, "ok", "has the namespace"),
        ({"temporal_api_key": "wrong"}, "failed", "temporal_api_key"),
        ({"temporal_certificate": None, "temporal_key": None}, "failed", "temporal_certificate"),
        ({"temporal_certificate": "stranger.pem", "temporal_key": None}, "failed", "temporal_certificate"),
        ({"temporal_ca": "stranger-ca.pem"}, "failed", "temporal_ca"),
        ({"temporal_server_name": "other.test"}, "failed", "temporal_server_name"),
        ({"temporal_key": "both.pem"}, "failed", "temporal_key"),
        ({"temporal_key": None}, "failed", "holds no private key"),
        ({"temporal_ca": "absent.pem"}, "failed", "cannot read temporal_ca"),
        ({"temporal_certificate": None}, "failed", "Set both"),
        ({"temporal_tls": False}, "failed", "temporal_tls is false"),
    ],
)
@pytest.mark.full
def test_only_the_right_credentials_connect(gateway, monkeypatch, tmp_path, change, result, words):
    monkeypatch.chdir(gateway["temporal_ca"].parent)
    finding = examine(
        "temporal", lambda: services.temporal(Settings(store=str(tmp_path), **gateway | change))
    )
    assert (finding.result, words in finding.detail) == (result, True), finding.detail


@pytest.mark.full
def test_a_server_and_an_agent_work_through_it_from_one_file(gateway, database_url, tools, tmp_path):
    machine = Cluster(tmp_path / "home", config=tmp_path / "ranksnap.toml")
    own = {"api": Endpoints.choose().api, "token": "secret", "database": database_url, "tools": tools}
    own |= {"node": "filed", "node_dir": "node", "store": "store"}
    (tmp_path / "ranksnap.toml").write_text("".join(f'{k} = "{v}"\n' for k, v in (gateway | own).items()))
    daemons = [Daemon(machine.home, name) for name in ("server", "agent")]
    try:
        for daemon in daemons:
            daemon.start([*RANKSNAP, daemon.name], machine.env)
        for daemon in daemons:
            daemon.wait_until(lambda: machine.ranksnap("doctor", "--cluster", check=False).code == 0)
        script = "env > env.txt; until [ -e go ]; do sleep 0.1; done; echo after"
        machine.ranksnap("run", "--job", "filed", "--detach", "--", "sh", "-c", script, cwd=tmp_path)
        machine.ranksnap("checkpoint", "filed", "--stop")
        machine.ranksnap("restore", "filed")
        (tmp_path / "go").touch()
        machine.wait_for_log("filed", "after")
    finally:
        (tmp_path / "go").touch()
        for daemon in daemons:
            daemon.stop()
    assert "sesame" not in (tmp_path / "env.txt").read_text()
    assert any((tmp_path / "store").iterdir())
