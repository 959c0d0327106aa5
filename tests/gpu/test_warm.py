"""Keeping a node's newest image, with its staging files, for a restore there."""

import shutil

import pytest

from tests.workflows.rig import Rig

pytestmark = pytest.mark.root


def test_a_kept_image_is_restored_with_no_chunk_from_the_store_and_only_on_its_node(tmp_path, tools):
    rig = Rig(tmp_path, tools)
    rig.cluster.env["RANKSNAP_KEEP_WARM_SECONDS"] = "600"
    packs = rig.cluster.home / "store/packs"
    try:
        rig.cluster.up("--nodes", 2)
        job = rig.start()
        job.do("checkpoint", stop=True)
        staged = f"{rig.cluster.home}/nodes/n2/images/*/gpu/*"
        rig.inside("n2", "sh", "-c", f"touch -a --date=@1 {staged}")
        pages = f"{rig.cluster.home}/nodes/n2/images/*/gpu-memory/0.pages"
        rig.inside("n2", "sh", "-c", f"printf x | dd of=$(echo {pages}) bs=1 seek=2097151 conv=notrunc")

        away = shutil.move(packs, tmp_path / "away")
        id = rig.hold(job, "fetch", "restore")
        assert rig.inside("n2", "sh", "-c", f"stat --format=%X {staged}") == "1\n", "it was read again"
        assert rig.inside("n2", "sh", "-c", f"tail -c 1 {pages}") == "x", "it was verified again"
        rig.release()
        restored = job.outcome(id)
        assert restored.state == "succeeded", restored.error
        assert [step.note for step in restored.steps if step.step == "fetch"] == [
            "the image was kept warm"
        ] * 2
        job.advance()
        job.do("kill")

        shutil.move(away, packs)
        swapped = job.do("restore", node_map={"n1": "n2", "n2": "n1"})
        assert not any("warm" in step.note for step in swapped.steps)
        job.advance()
        job.do("kill")

        again = job.do("restore", node_map={"n1": "n2", "n2": "n1"})
        notes = [step.note for step in again.steps if step.step == "fetch"]
        assert notes == ["the image was kept warm, but for its GPU memory"] * 2
        job.advance()
        job.finish()
    finally:
        rig.cluster.down()
