"""`doctor` on one node, and in an image."""

import shutil
import ssl
import subprocess
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from ranksnap.doctor import services
from ranksnap.model.errors import Unavailable
from ranksnap.settings import Settings
from tests.debian import debian


def findings(result):
    assert result.code == (0 if result.json["ok"] else 1)
    return {check["check"]: (check["result"], check["detail"]) for check in result.json["checks"]}


def with_result(found, wanted):
    return {name for name, (result, _) in found.items() if result == wanted}


def test_a_working_node_passes_and_is_warned_when_rdma_is_turned_off(lab):
    off = {"UCX_TLS": "tcp,self,posix", "NCCL_IB_DISABLE": "1"}
    found = findings(lab.exec("n1", "ranksnap", "doctor", "--json", env=off))
    assert with_result(found, "ok") >= {
        "checkpoint",
        "kernel",
        "tcp-lock",
        "addresses",
        "agent",
        "server",
        "temporal",
        "store",
        "encryption",
    }
    result, detail = found["environment"]
    assert result == "warning"
    assert "UCX_TLS=tcp,self,posix and NCCL_IB_DISABLE=1" in detail


def test_each_broken_part_is_named_with_its_remedy(new_cluster, tools, tmp_path):
    broken = shutil.copytree(tools, tmp_path / "tools")
    for library in broken.glob("p*/*.so"):
        library.unlink()
    (broken / "preload/damaged.so").write_text("not a library")
    (tmp_path / "file").touch()
    machine = new_cluster(tools=broken, store=tmp_path / "file")
    machine.services.start()  # chooses free ports, where nothing listens
    found = findings(machine.ranksnap("doctor", "--json", check=False, env={"UCX_TLS": "rc,sm"}))
    assert with_result(found, "failed") >= {"tools", "plugin", "checkpoint", "server", "temporal", "store"}
    assert "ranksnap setup" in found["plugin"][1]
    assert "damaged.so" in found["checkpoint"][1]
    assert "ranksnap up" in found["server"][1]
    assert found["environment"][0] == "ok"


class Healthy(BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(200)
        self.end_headers()


def test_the_server_is_checked_against_the_authorities_that_other_commands_trust(tmp_path, monkeypatch):
    certificate, key = tmp_path / "certificate.pem", tmp_path / "key.pem"
    make = "openssl req -x509 -newkey ed25519 -nodes -subj /CN=test -addext subjectAltName=IP:127.0.0.1"
    subprocess.run([*make.split(), "-keyout", key, "-out", certificate], check=True, capture_output=True)
    (tls := ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)).load_cert_chain(certificate, key)
    with HTTPServer(("127.0.0.1", 0), Healthy) as server:
        server.socket = tls.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever).start()
        try:
            settings = Settings(api=f"https://127.0.0.1:{server.server_port}")
            with pytest.raises(Unavailable, match="certificate verify failed"):
                services.server(settings)
            monkeypatch.setenv("SSL_CERT_FILE", str(certificate))
            assert services.server(settings).endswith("is ready")
        finally:
            server.shutdown()


def examine_image(new_cluster, root):
    return findings(new_cluster().ranksnap("doctor", "--rootfs", root, "--json", check=False))["image"]


@pytest.mark.parametrize("suite", ["bookworm", pytest.param("trixie", marks=pytest.mark.full)])
def test_a_job_is_saved_inside_a_debian_image(new_cluster, suite):
    assert examine_image(new_cluster, debian(suite))[0] == "ok"


def test_an_image_built_on_musl_is_refused_by_name(new_cluster, tmp_path):
    (tmp_path / "lib").mkdir()
    (tmp_path / "lib/ld-musl-x86_64.so.1").touch()
    result, detail = examine_image(new_cluster, tmp_path)
    assert (result, "built on musl" in detail) == ("failed", True)


def test_an_image_that_cannot_start_a_job_fails_with_the_cause(new_cluster, tmp_path):
    (tmp_path / "dev").mkdir()
    result, detail = examine_image(new_cluster, tmp_path)
    assert (result, "/bin/sh': No such file" in detail) == ("failed", True)
