"""Fast paths that no checkpoint could carry are hidden from a job, and `run` and `doctor` name them."""

import json

from ranksnap.node.sandbox import hidden
from tests.exchange import LabJob

# The caller has a /dev of its own, which the job gets a copy of. /dev/full stands in for the drivers.
WITH_DEVICES = """set -e; mount -t tmpfs -o mode=755 dev /dev; mkdir /dev/shm; mknod -m 666 /dev/null c 1 3
for name in knem xpmem; do mknod -m 666 /dev/$name c 1 7; done
ranksnap doctor --json || true
ranksnap run --job "$1" -- sh -c 'for n in knem xpmem null; do (: </dev/$n) 2>&- && echo $n; done'
: </dev/knem </dev/xpmem"""


def test_a_job_cannot_open_knem_or_xpmem_and_its_user_is_told(lab):
    result = lab.exec("n1", "unshare", "--mount", "sh", "-c", WITH_DEVICES, "sh", LabJob(lab).name)
    report, *opened = result.stdout.splitlines()
    assert opened == ["null"]
    (found,) = (check for check in json.loads(report)["checks"] if check["check"] == "fast-paths")
    assert found["result"] == "warning" and f"ranksnap: {found['detail']}\n" == result.stderr
    assert "KNEM" in found["detail"] and "XPMEM" in found["detail"]


def test_gdrcopy_and_a_cards_own_interfaces_are_named_once_and_only_where_they_are(tmp_path, monkeypatch):
    monkeypatch.setattr(hidden, "_COPIERS", {})
    monkeypatch.setattr(hidden, "_GDRCOPY", str(tmp_path / "gdrdrv"))
    monkeypatch.setattr(hidden, "_DRIVERS", str(tmp_path / "*/driver"))

    def add(device, driver):
        (tmp_path / device).mkdir()
        (tmp_path / device / "driver").symlink_to(f"../../bus/pci/drivers/{driver}")

    add("irdma0", "ice")
    assert hidden.notice() is None
    add("mlx5_0", "mlx5_core")
    add("mlx5_1", "mlx5_core")
    (tmp_path / "gdrdrv").touch()
    assert (hidden.notice().count("rc_mlx5"), hidden.notice().count("gdrcopy")) == (1, 1)
