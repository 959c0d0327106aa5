"""A GPU's memory goes through an encrypted store, a rotation, an export and an import."""

import pytest

from ranksnap.storage import key_file
from tests.gpu.machine import Machine

pytestmark = pytest.mark.root


@pytest.mark.parametrize(
    ("real", "command"),
    [
        pytest.param(False, ["gpu_polling.py"], marks=pytest.mark.full, id="fake"),
        pytest.param(True, ["torch_layers.py", "native"], marks=pytest.mark.gpu, id="real"),
    ],
)
def test_a_gpu_job_keeps_its_results_through_a_rotation_and_an_import(real, command, tools, tmp_path):
    key_file.add(keys := tmp_path / "keys")
    machine = Machine(tmp_path, tools, real, encryption_keys=keys)
    ranksnap = machine.cluster.ranksnap
    ranksnap("up")
    try:
        job = machine.repeating_job(*command)
        first = job.ranksnap("checkpoint", "--stop").json["id"]
        key_file.add(keys)
        ranksnap("keys", "rotate")
        keys.write_text(keys.read_text().splitlines()[-1])
        job.ranksnap("restore")
        job.make_progress()

        second = job.ranksnap("checkpoint", "--stop").json["id"]
        ranksnap("export", second, export := tmp_path / "export")
        for checkpoint in (first, second):
            ranksnap("rm", checkpoint)
        ranksnap("import", export, "--owner", "root")
        job.ranksnap("restore")
        assert machine.states() == ["running"]
        job.finish()
    finally:
        ranksnap("down")

    stored = [file for file in (machine.cluster.home / "store").rglob("*") if file.is_file()]
    assert job.name.encode() in export.read_bytes(), "the search would not find it without encryption either"
    assert stored and not [file for file in stored if job.name.encode() in file.read_bytes()]
