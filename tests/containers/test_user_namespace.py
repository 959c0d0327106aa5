"""Jobs in an ordinary user's own containers, as enroot and pyxis make them."""

import os
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from ranksnap.model.errors import Refused
from ranksnap.node.linux.caller import identify
from ranksnap.toolchain import apt
from ranksnap.toolchain.commands import run
from tests.cluster import wait_until
from tests.debian import debian
from tests.exchange import LabJob

USER, GROUP = 4321, 5
ENROOT = Path(__file__).with_name("enroot.py")
# It holds what CRIU must make again on a tmpfs of the user namespace, and a connection that needs its rights.
JOB = """
import os, pathlib, socket, sys, tempfile, time
data = pathlib.Path("/data")
with open(data / "starts", "a") as starts:
    starts.write("start\\n")
removed, own = tempfile.TemporaryFile(), open("/tmp/own", "w+")
removed.write(b"removed"); own.write("own"); own.flush(); os.fchmod(own.fileno(), 0o400)
(named := socket.socket(socket.AF_UNIX)).bind("/tmp/socket"); named.listen()
server = socket.create_server(("127.0.0.1", 0))
near, far = socket.create_connection(server.getsockname()), server.accept()[0]
near.send(b"sent"); pathlib.Path("/dev/shm/note").write_text("shared")
terminal = os.openpty() if os.path.exists("/dev/ptmx") else None
step = 0
while not (data / "end").exists():
    with open(data / "steps", "a") as steps:
        steps.write(f"{(step := step + 1)}\\n")
    time.sleep(0.1)
removed.seek(0); own.seek(0); socket.socket(socket.AF_UNIX).connect("/tmp/socket"); os.chown("/tmp/own", 9, 9)
print(step, removed.read().decode(), own.read(), far.recv(9).decode(), open("/dev/shm/note").read())
status = dict(line.split(":") for line in open("/proc/self/status"))
rights = ("Uid", "Groups", "CapPrm", "CapBnd", "NoNewPrivs")
print(";".join(" ".join(status[name].split()) for name in rights))
sys.exit(7)
"""
CONNECT = """
import os, socket, sys
(agent := socket.socket(socket.AF_UNIX)).connect("\\0" + sys.argv[1])
agent.set_inheritable(True)
os.execvp(sys.argv[2], sys.argv[2:])
"""
WAIT = "until [ -e /data/end ]; do echo 1 >> /data/steps; sleep 0.1; done"


def unpack(root, user):
    """An image as `enroot create` leaves it: all of it is the user's."""
    run("cp", "-a", debian("bookworm"), root)
    run("chown", "-hR", f"{user}:{user}", root)


class Enrooted(LabJob):
    def __init__(self, cluster, portable, home):
        super().__init__(cluster)
        self.home, self.data, self.user = home, home / "data", USER
        self._portable, self._started = portable, []
        home.chmod(0o755)
        for name in ("data", "agent"):
            (home / name).mkdir()
        os.chown(self.data, USER, USER)
        shutil.copy(ENROOT, home)

    def start(self, node, *command, options=(), mounts=()):
        """In a new container, from a new copy of the image."""
        unpack(root := self.home / f"root-{len(self._started)}", self.user)
        mounts = (
            f"{self._portable}:/ranksnap",
            f"{self.home}/agent:/run/agent",
            f"{self.data}:/data",
            *mounts,
        )
        enroot = [self._portable / "bin/python", self.home / ENROOT.name, *options]
        enroot += [*(f"--mount={mount}" for mount in mounts), root]
        user = ["setpriv", f"--reuid={self.user}", f"--regid={self.user}", f"--groups={GROUP}"]
        user += ["env", "-iC/", "PATH=/usr/bin:/bin", "RANKSNAP_NODE_DIR=/run/agent"]
        ranksnap = ["/ranksnap/bin/ranksnap", "run", "--job", self.name, "--restore", "--checkpoint-on=TERM"]
        # The lab's home is closed to other users.
        script = f'mount --bind "$0" {self.home}/agent; exec "$@"'
        shell = ["unshare", "--mount", "sh", "-ec", script, self.cluster.home / "nodes" / node / "socket"]
        words = ["lab", "exec", node, "--", *shell, *user, *enroot, *ranksnap, "--", *command]
        self._started.append(self.cluster.spawn(*words))
        return self._started[-1]

    def steps(self):
        return list(map(int, log.read_text().split())) if (log := self.data / "steps").exists() else []

    def advance(self, container):
        before = len(self.steps())
        wait_until(lambda: len(self.steps()) > before or container.poll() is not None, "a step", 180)
        assert container.poll() is None, container.communicate()

    def preempt(self, container):
        self.advance(container)
        container.send_signal(signal.SIGTERM)
        errors = container.communicate(timeout=180)[1]
        assert container.returncode == os.EX_TEMPFAIL, errors
        return errors

    def finish(self, container):
        self.advance(container)
        (self.data / "end").touch()
        output, errors = container.communicate(timeout=120)
        return container.returncode, output.splitlines(), errors

    def clean_up(self):
        for container in self._started:
            with container:
                container.kill()
        super().clean_up()


@pytest.fixture
def job(lab, portable):
    with tempfile.TemporaryDirectory(prefix="ranksnap-enroot-") as home:
        job = Enrooted(lab, portable, Path(home))
        yield job
        job.clean_up()


@pytest.mark.parametrize(
    ("user", "options"),
    [
        pytest.param(USER, (), id="as itself"),
        pytest.param(USER, ("--remap-root", "--restrict-dev"), id="remapped", marks=pytest.mark.full),
        pytest.param(0, ("--remap-root",), id="root's", marks=pytest.mark.full),
    ],
)
def test_a_job_is_preempted_and_goes_on_in_a_new_container_with_no_rights(job, user, options):
    job.user, command = user, ("/ranksnap/bin/python", "-c", JOB)
    os.chown(job.data, user, user)
    said = job.preempt(job.start("n1", *command, options=options))
    assert (f"the job runs as user {user}" in said) == bool(user and options)
    code, output, errors = job.finish(job.start("n2", *command, options=options))

    steps = job.steps()
    assert steps == list(range(1, len(steps) + 1)) and (job.data / "starts").read_text() == "start\n"
    rights = f"{user} {user} {user} {user};{GROUP};{0:016};{0:016};1"
    assert (code, output) == (7, [f"{len(steps)} removed own sent shared", rights]), errors
    assert {member.user for member in job.api.job(job.name).members} == {f"container:{user}"}


@pytest.mark.full
def test_its_user_cannot_lead_the_keeper_elsewhere_by_renaming_mount_points(job):
    container = job.start("n1", "sh", "-c", f"echo kept > /dev/shm/note; {WAIT}; cat /dev/shm/note")
    job.advance(container)
    (job.home / "elsewhere/shm").mkdir(parents=True)
    for name in ("dev", "proc"):
        (place := job.home / "root-0" / name).rename(job.home / f"root-0/old-{name}")
        place.symlink_to(job.home / "elsewhere")
    job.do("checkpoint", stop=True)
    assert job.finish(job.start("n2", "true"))[:2] == (0, ["kept"])


@pytest.mark.full
def test_criu_makes_nothing_where_the_user_could_not(job):
    """The folder of a removed file has become root's."""
    (job.home / "roots").mkdir()
    job.preempt(
        job.start("n1", "sh", "-c", f"mkdir /data/sub; exec 3> /data/sub/file; rm /data/sub/*; {WAIT}")
    )
    before = (job.home / "roots").stat().st_mtime_ns
    refused = job.start("n2", "true", mounts=[f"{job.home}/roots:/data/sub"])
    assert "Permission denied" in refused.communicate(timeout=120)[1] and refused.returncode == 1
    assert (job.home / "roots").stat().st_mtime_ns == before
    assert job.finish(job.start("n2", "true"))[0] == 0


def refusal(*command, prepare=lambda pid: None):
    """Of a caller that runs the command once it has connected. The command prints a line when it is ready."""
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind("")
        listener.listen()
        words = [sys.executable, "-Sc", CONNECT, listener.getsockname()[1:], *command]
        with subprocess.Popen(words, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as caller:
            assert caller.stdout.readline()
            prepare(caller.pid)
            with listener.accept()[0] as connection, pytest.raises(Refused) as raised:
                identify(connection)
    return str(raised.value)


@pytest.mark.root
def test_a_user_namespace_of_several_users_is_refused():
    def map_two(pid):
        Path(f"/proc/{pid}/uid_map").write_text(f"0 0 1\n1 {USER} 1\n")

    command = ("unshare", "--user", "sh", "-c", "echo; read line")
    assert "does not map exactly one user" in refusal(*command, prepare=map_two)


@pytest.mark.root
@pytest.mark.full
def test_a_root_folder_on_the_users_own_fuse_mount_is_refused(tmp_path):
    apt.install(["bindfs"], print)
    (place := tmp_path / "root").mkdir()
    inside = f"import os; os.chroot('{place}'); print(flush=True); os.read(0, 1)"
    # The daemon ends with the shell that started it, and the mount with their namespace.
    script = 'setpriv --pdeathsig KILL bindfs -f -o allow_other /var/tmp "$0" &\n'
    script += 'until mountpoint -q "$0"; do sleep 0.05; done; exec "$@"'
    shell = ("unshare", "--user", "--map-root-user", "--mount", "sh", "-c", script, place)
    assert "FUSE mount" in refusal(*shell, sys.executable, "-Sc", inside)
