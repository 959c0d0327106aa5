"""What the check of a target says about a job's files, and what it must not give away."""

import hashlib
import os
import tempfile
from pathlib import Path

import pytest

from ranksnap.model.errors import Refused
from ranksnap.model.gpu import GpuUse
from ranksnap.model.host import Footprint, OpenFile
from ranksnap.model.rdma import RdmaUse
from ranksnap.model.steps import Target
from ranksnap.node import host
from ranksnap.settings import Settings

pytestmark = pytest.mark.root

USER = 4321


@pytest.fixture
def folder():
    with tempfile.TemporaryDirectory() as name:
        os.chmod(name, 0o755)
        yield Path(name)


@pytest.fixture
def verdict(tools, tmp_path, monkeypatch):
    """What `check_target` says of those files, as a refusal or as warnings."""
    monkeypatch.setenv("RANKSNAP_NODE_DIR", str(tmp_path))
    settings = Settings(node="here", node_address="127.0.0.1")

    def check(files, user="root", **more):
        facts = {"host": host.describe(settings), "gpu": GpuUse(), "rdma": RdmaUse(), "memory_bytes": 0}
        footprint = Footprint(user=user, files=files, **facts, **more)
        try:
            return "".join(host.check_target(settings, Target(footprint=footprint, gpu_map={}), []).warnings)
        except Refused as error:
            return f"refused: {error}"

    return check


@pytest.mark.parametrize("way", ["a link to its folder", "a link to it", "its own path", "a closed folder"])
def test_a_user_learns_nothing_about_a_file_that_only_root_may_read(folder, verdict, way):
    (closed := folder / "closed").mkdir(0o755 if way == "its own path" else 0o700)
    (secret := closed / "key").write_bytes(b"secret")
    secret.chmod(0o644 if way == "a closed folder" else 0o600)
    (folder / "mine").symlink_to(closed)
    (folder / "key").symlink_to(secret)
    path = {"a link to its folder": folder / "mine/key", "a link to it": folder / "key"}.get(way, secret)

    def guess(start):
        sample = hashlib.sha256(start * 2).hexdigest()
        return verdict([OpenFile(path=str(path), size=len(start), use="read", sample=sample)], str(USER))

    answers = {guess(start) for start in (b"sec", b"xyz", b"secret")}
    if way != "its own path":  # there, anyone may see its size and that it exists
        answers.add(guess(b"longer than the secret"))
        secret.unlink()
        answers.add(guess(b"sec"))
    assert len(answers) == 1, answers
