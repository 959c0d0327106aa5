"""Both halves of move.py, with fake GPUs for its two machines."""

import pytest

from tests.fakes.gpu import GPUS
from tests.gpu import move


@pytest.mark.root
@pytest.mark.full
def test_a_job_is_restored_from_its_store_and_ledger_alone_onto_another_gpu(tmp_path_factory, tools):
    folder = tmp_path_factory.mktemp("move") / "m"
    first = move.save(folder, tools, GPUS[:1])
    assert not (folder / "home/node").exists()
    second = move.restore(folder, tools, GPUS[1:2])
    assert second["gpus"] == [GPUS[1]] and second["step"] > first["step"]
