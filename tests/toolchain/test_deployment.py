"""The image, built from its Containerfile, and a cluster set up in it as `docs/install.md` says."""

import hashlib
import json
import shutil
import subprocess
from contextlib import contextmanager
from pathlib import Path

import httpx
import pytest
import yaml

from ranksnap.lab.endpoints import free_ports
from ranksnap.node.linux import cgroups
from ranksnap.toolchain import apt
from ranksnap.toolchain.commands import run
from tests.cluster import wait_until
from tests.debian import unpacked
from tests.storage.seaweed import BUCKET, Seaweed

pytestmark = [pytest.mark.root, pytest.mark.full, pytest.mark.long, pytest.mark.timeout(3600)]

ROOT = Path(__file__).parents[2]
TOKEN = "the-first-admin-token"


def bootstrap(root):
    """In place of a registry's image. It reaches the mirrors as this machine does, and can boot."""
    options = ["--variant=minbase", "--include=systemd", f"--keyring={apt.KEYRING}"]
    options += [f"--aptopt={option}" for option in apt.network_options()]
    mirror = f"deb {apt.mirror(print)} bookworm main"
    run("unshare", "--mount", "mmdebstrap", *options, "bookworm", root, mirror)
    if (authorities := Path("/usr/local/share/ca-certificates")).exists():
        shutil.copytree(authorities, root / authorities.relative_to("/"))
    (root / "stand-in").touch()


@pytest.fixture(scope="module")
def buildah(tmp_path_factory):
    """With a storage of its own, which holds the image `ranksnap`."""
    apt.install(["buildah", "mmdebstrap"], print)
    folder = tmp_path_factory.mktemp("buildah")
    argv = ["buildah", "--storage-driver=vfs", f"--root={folder}/root", f"--runroot={folder}/run"]
    bootstrap(folder / "base")
    scratch = run(*argv, "from", "scratch").strip()
    run(*argv, "add", scratch, folder / "base", "/")
    run(*argv, "commit", "--rm", scratch, "localhost/base")
    setup = f"--cuda-checkpoint /stand-in --cuda-checkpoint-sha256 {hashlib.sha256(b'').hexdigest()}"
    options = ["--build-arg=BASE=localhost/base", f"--build-arg=SETUP_OPTIONS={setup}", "--pull-never"]
    options += ["--isolation=chroot", "--file=infra/image/Containerfile", "--tag=ranksnap"]
    run(*argv, "build", *options, ".", cwd=ROOT)
    yield argv
    shutil.rmtree(folder)


@pytest.fixture
def container(buildah):
    return run(*buildah, "from", "--pull-never", "ranksnap").strip()


@pytest.fixture
def s3(tmp_path_factory):
    with Seaweed(tmp_path_factory.mktemp("seaweed")) as server:
        yield server.environment


@pytest.fixture
def address():
    return f"127.0.0.1:{next(free_ports())}"


@contextmanager
def running(*argv):
    with subprocess.Popen(argv, stdin=subprocess.DEVNULL) as process:
        try:
            yield process
        finally:
            process.terminate()


def lists_jobs(address):
    try:
        headers = {"Authorization": f"Bearer {TOKEN}"}
        return httpx.get(f"http://{address}/v1/jobs", headers=headers, trust_env=False).is_success
    except httpx.TransportError:
        return False


def test_the_image_serves_as_its_own_user_with_what_compose_gives_it(
    buildah, container, database_url, temporal_address, s3, address
):
    image = json.loads(run(*buildah, "inspect", "--type=image", "ranksnap"))["OCIv1"]["config"]
    assert not image["User"].startswith("0")
    service = yaml.safe_load((ROOT / "infra/compose.yaml").read_text())["services"]["server"]
    values = s3 | {
        "RANKSNAP_DATABASE": database_url,
        "RANKSNAP_TEMPORAL": temporal_address,
        "RANKSNAP_TEMPORAL_UI": "http://127.0.0.1",
        "RANKSNAP_TOKEN": TOKEN,
        "RANKSNAP_RECOVERY_KEY": "k" * 32,
        "RANKSNAP_STORE": f"s3://{BUCKET}/ranksnap",
    }
    variables = [f"--env={name}={values[name]}" for name in service["environment"]]
    command = [*image["Entrypoint"], *(word.replace("0.0.0.0:7480", address) for word in service["command"])]
    with running(*buildah, "run", "--isolation=chroot", *variables, container, "--", *command) as server:
        wait_until(lambda: server.poll() is not None or lists_jobs(address), "the server", timeout=120)
        assert lists_jobs(address)


def configure(root, database, temporal, s3, address):
    folder = root / "etc/ranksnap"
    folder.mkdir()
    text = (ROOT / "infra/systemd/ranksnap.toml").read_text()
    text = text.replace("head.example:7480", address).replace("head.example:7233", temporal)
    (folder / "ranksnap.toml").write_text(text)
    secrets = {"agent": s3, "server": s3 | {"RANKSNAP_DATABASE": database, "RANKSNAP_TOKEN": TOKEN}}
    for role, variables in secrets.items():
        (folder / f"{role}.env").touch(0o600)
        (folder / f"{role}.env").write_text("".join(f"{name}={value}\n" for name, value in variables.items()))
        shutil.copy(ROOT / f"infra/systemd/ranksnap-{role}.service", root / "etc/systemd/system")
        run("chroot", root, "systemctl", "enable", f"ranksnap-{role}")


def booting(root):
    """The command. The machine shares this one's network, and may do all that CRIU needs."""
    apt.install(["libseccomp2", "libkmod2", "libapparmor1", "libip4tc2"], print)
    systemd = unpacked("systemd-container", "libsystemd-shared")
    variables = [f"LD_LIBRARY_PATH={next(systemd.glob('usr/lib/*-gnu/systemd'))}"]
    variables += ["SYSTEMD_SECCOMP=0", "SYSTEMD_NSPAWN_UNIFIED_HIERARCHY=1"]
    options = ["--boot", "--register=no", "--keep-unit", "--capability=all", "--machine=head"]
    return ["unshare", "--mount", "env", *variables, systemd / "usr/bin/systemd-nspawn", *options, "-D", root]


def test_under_systemd_a_job_outlives_its_agent_and_is_saved_and_restored(
    buildah, container, database_url, temporal_address, s3, address
):
    root = Path(run(*buildah, "mount", container).strip())
    assert (root / "opt/ranksnap/tools/bin/cuda-checkpoint").exists()
    configure(root, database_url, temporal_address, s3, address)
    with running(*booting(root)) as machine:
        wait_until(lambda: machine.poll() is not None or lists_jobs(address), "the server", timeout=120)
        init = Path(f"/proc/{machine.pid}/task/{machine.pid}/children").read_text().split()[0]

        def inside(*argv):
            join = "".join(f"echo 0 > {group}/cgroup.procs; " for group in cgroups.folders(int(init)))
            enter = ["sh", "-ec", f'{join}exec nsenter --all -t {init} env -i "$@"', "sh"]
            return run(*enter, "PATH=/opt/ranksnap/bin:/usr/sbin:/usr/bin", f"RANKSNAP_TOKEN={TOKEN}", *argv)

        wait_until((root / "var/lib/ranksnap/agent.sock").exists, "the agent")
        inside("ranksnap", "run", "--job", "train", "--detach", "--", "sleep", "600")
        inside("systemctl", "restart", "ranksnap-agent")
        inside("ranksnap", "checkpoint", "train", "--stop")
        inside("ranksnap", "restore", "train")
        inside("systemctl", "restart", "ranksnap-agent", "ranksnap-server")
        wait_until(lambda: lists_jobs(address), "the server")
        inside("ranksnap", "checkpoint", "train")
        inside("ranksnap", "doctor", "--cluster")
        inside("ranksnap", "kill", "train")
