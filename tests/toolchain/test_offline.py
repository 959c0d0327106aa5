"""The archive of `setup --offline`, used as `docs/install.md` says."""

import hashlib
import json
import platform
import shutil
import subprocess

import pytest

from ranksnap.toolchain import apt
from ranksnap.toolchain.commands import run
from tests.cluster import Cluster
from tests.debian import minimal

# A machine of its own. When its first process ends, so does all that was started in it.
BOOT = """
ip link set lo up
mount --bind "$0" "$0"
cd "$0"
mount -t proc proc proc
mount -t sysfs sysfs sys
mount --rbind /sys/fs/cgroup sys/fs/cgroup
mount --rbind /dev dev
mount -t tmpfs tmpfs dev/shm
pivot_root . mnt
umount --lazy /mnt
exec env -i HOME=/root PATH=/usr/sbin:/usr/bin sh -exc "$1"
"""
SESSION = """
cd /srv
ls /sys/class/net > interfaces
for program in python3 gcc criu temporal postgres; do command -v $program || true; done > found
tar -xf ranksnap.tar.gz -C /opt
export PATH=/opt/ranksnap/bin:$PATH
trap 'ranksnap down' EXIT
ranksnap up
ranksnap setup --cuda-checkpoint later --cuda-checkpoint-sha256 "$(sha256sum < later | cut -c-64)"
ranksnap doctor --json > doctor || true
ranksnap run --job train --detach -- sh count
steps() { wc -l < steps; }
advance() { before=$(steps); until [ "$(steps)" -gt "$before" ]; do sleep 0.1; done; }
advance
ranksnap checkpoint train --stop
ranksnap restore train
advance
touch end
until [ -s result ]; do sleep 0.1; done
"""
JOB = """
while [ ! -e end ]; do step=$((step + 1)); sum=$((sum + step)); echo $step >> steps; sleep 0.1; done
echo $sum > result
"""


@pytest.mark.root
@pytest.mark.full
@pytest.mark.long
@pytest.mark.timeout(1800)
def test_it_installs_and_saves_and_restores_a_job_in_a_fresh_debian_with_no_network(tools, tmp_path):
    apt.install(["iproute2", "mount"], print)
    root = tmp_path / "root"
    run("cp", "--archive", minimal(platform.freedesktop_os_release()["VERSION_CODENAME"]), root)
    try:
        for name, text in {"first": "not NVIDIA's", "later": "nor this", "count": JOB, "steps": ""}.items():
            (root / "srv" / name).write_text(text)
        archive, binary = root / "srv/ranksnap.tar.gz", root / "srv/first"
        stand_in = ["--cuda-checkpoint", binary, "--cuda-checkpoint-sha256", run("sha256sum", binary)[:64]]
        made = Cluster(tmp_path / "home").ranksnap("setup", "--offline", archive, *stand_in, "--json").json
        with archive.open("rb") as file:
            assert made["sha256"] == hashlib.file_digest(file, "sha256").hexdigest()
        assert run("tar", "-xOf", archive, "ranksnap/tools/bin/cuda-checkpoint") == binary.read_text()

        namespaces = ["--mount", "--net", "--uts", "--ipc", "--pid", "--kill-child"]
        session = ["unshare", *namespaces, "sh", "-ec", BOOT, root, SESSION]
        done = subprocess.run(session, capture_output=True, text=True, timeout=900, stdin=subprocess.DEVNULL)
        logs = [log.read_text()[-2000:] for log in root.glob("root/.local/state/ranksnap/logs/*")]
        assert done.returncode == 0, "\n".join([done.stdout, done.stderr[-6000:], *logs])

        def written(name):
            return (root / "srv" / name).read_text()

        assert (written("interfaces"), written("found")) == ("lo\n", "")
        steps = list(map(int, written("steps").split()))
        assert steps == list(range(1, len(steps) + 1)) and int(written("result")) == sum(steps)
        assert (root / "opt/ranksnap/tools/bin/cuda-checkpoint").read_text() == written("later")
        assert [
            check for check in json.loads(written("doctor"))["checks"] if check["result"] == "failed"
        ] == []
    finally:
        shutil.rmtree(root)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["out.zip"], "ends in .tar or .tar.gz"),
        (["absent/out.tar"], "cannot write"),
        (["out.tar", "--bundle", "tools"], "Leave those out"),
    ],
)
def test_a_wrong_request_is_refused_at_once_and_leaves_nothing(tmp_path, options, message):
    result = Cluster(tmp_path / "home").ranksnap("setup", "--offline", *options, check=False, cwd=tmp_path)
    assert (result.code, message in result.stderr, list(tmp_path.iterdir())) == (2, True, [])
