"""A lab that differs from the shared one: only version 2 of the cgroups, and an encrypted store on S3."""

from contextlib import closing
from pathlib import Path

import pytest

from ranksnap.lab.agent import RANKSNAP
from tests.cluster import Cluster
from tests.kubernetes.kubelets import SETTINGS, Kubelets, outlives_the_agents_pod
from tests.storage.seaweed import BUCKET, Seaweed

pytestmark = [pytest.mark.root, pytest.mark.full, pytest.mark.long, pytest.mark.timeout(1500)]

# A bind, since a new mount would set the options of the machine's own.
_HIDE_VERSION_1 = """
mount --bind /sys/fs/cgroup/unified /mnt
umount --recursive /sys/fs/cgroup
mount --move /mnt /sys/fs/cgroup
exec "$@"
"""


@pytest.fixture
def s3(tmp_path_factory):
    with Seaweed(tmp_path_factory.mktemp("seaweed")) as server:
        yield server


def test_the_agents_pod_is_deleted_in_mid_checkpoint_and_the_job_goes_on(tmp_path, tools, s3):
    hybrid = Path("/sys/fs/cgroup/unified").exists()
    program = ["unshare", "--mount", "sh", "-ec", _HIDE_VERSION_1, "sh"] * hybrid + [*RANKSNAP]
    lab = Cluster(
        tmp_path, tools=tools, store=f"s3://{BUCKET}/lab", encryption_keys=tmp_path / "keys", **SETTINGS
    )
    lab.env |= s3.environment
    lab.ranksnap("keys", "add")
    try:
        up = ("lab", "up", "--kubernetes", "--nodes=1", "--json")
        lab.state = lab.ranksnap(*up, program=program, timeout=1400).json
        assert Path(f"/proc/{lab.state['nodes'][0]['pid']}/root/sys/fs/cgroup/cgroup.controllers").exists()
        with closing(Kubelets(lab)) as kubelets, kubelets.team() as team:
            outlives_the_agents_pod(kubelets, team, "n1")
    finally:
        lab.ranksnap("lab", "down", program=program)
    # Only now does the store stand still: a running server replaces the end of its log's copy.
    stored = [s3.client().get(entry["path"]).bytes() for entry in s3.client().list("lab").collect()]
    assert stored and not any(team.encode() in bytes(data) for data in stored)
