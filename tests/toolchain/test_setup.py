import hashlib
import os
import re
import shutil
import subprocess

import pytest

from ranksnap.model.errors import Refused
from ranksnap.toolchain import cuda_checkpoint
from tests.cluster import Cluster

pytestmark = pytest.mark.root


@pytest.fixture
def machine(tmp_path, tools):
    """A home whose tools are a copy that the test may change."""
    return Cluster(tmp_path / "home", tools=shutil.copytree(tools, tmp_path / "tools"))


@pytest.fixture
def binary(tmp_path):
    file = tmp_path / "some-binary"
    file.write_bytes(b"not NVIDIA's")
    return file, hashlib.sha256(file.read_bytes()).hexdigest()


def test_setup_replaces_what_is_missing_and_then_changes_nothing(machine, tmp_path):
    criu = tmp_path / "tools/bin/criu"
    (tmp_path / "tools" / cuda_checkpoint.FILE).touch()
    criu.unlink()
    assert "Installing criu" in machine.ranksnap("setup").stderr
    before = criu.stat()
    again = machine.ranksnap("setup", "--json")
    assert again.stderr == ""
    assert again.json["tools"] == str(tmp_path / "tools")
    assert criu.stat().st_ino == before.st_ino


def test_a_bundle_that_was_moved_takes_only_glibc_from_the_machine(machine, binary, tmp_path):
    file, digest = binary
    made = tmp_path / "tools"
    machine.ranksnap("setup", "--bundle", made, "--cuda-checkpoint", file, "--cuda-checkpoint-sha256", digest)
    moved = made.rename(tmp_path / "moved")
    for program in ("bin/criu", "lib/libnftables.so.1"):
        linked = dict(re.findall(r"(\S+) => (\S+)", subprocess.getoutput(f"ldd {moved / program}")))
        outside = {name for name, path in linked.items() if not path.startswith(str(moved))}
        assert outside <= {"libc.so.6", "libm.so.6"} < {*linked, "libm.so.6"}
    version = subprocess.getoutput(f"{moved}/bin/criu --version").split()[1]
    assert [int(number) for number in version.split(".")] >= [4, 2, 1]
    assert (moved / cuda_checkpoint.FILE).read_bytes() == file.read_bytes()
    assert os.access(moved / cuda_checkpoint.FILE, os.X_OK)


@pytest.mark.parametrize(
    ("options", "code", "message"),
    [
        (["--cuda-checkpoint", "some-binary"], 1, "was not installed"),
        (["--cuda-checkpoint", "some-binary", "--cuda-checkpoint-sha256", "0" * 64], 1, "was not installed"),
        (["--cuda-checkpoint", "some-binary", "--cuda-checkpoint-sha256", "abc"], 2, "64 hexadecimal"),
        (["--cuda-checkpoint", "absent"], 2, "cannot read absent"),
    ],
)
def test_a_wrong_cuda_checkpoint_is_refused(machine, binary, tmp_path, options, code, message):
    installed = tmp_path / "tools" / cuda_checkpoint.FILE
    installed.write_bytes(b"as it was")
    result = machine.ranksnap("setup", *options, check=False, cwd=tmp_path)
    assert (result.code, message in result.stderr) == (code, True)
    assert installed.read_bytes() == b"as it was"


def test_a_download_is_checked_against_the_digest(binary, tmp_path, monkeypatch):
    file, digest = binary
    served = tmp_path / f"{cuda_checkpoint._COMMIT}/bin/x86_64_Linux"
    served.mkdir(parents=True)
    shutil.copy(file, served / "cuda-checkpoint")
    monkeypatch.setattr(cuda_checkpoint, "_REPOSITORY", tmp_path.as_uri())
    monkeypatch.setattr("platform.machine", lambda: "x86_64")
    out = tmp_path / "out"
    out.mkdir()
    with pytest.raises(Refused, match=digest):
        cuda_checkpoint.part(None, None).build(out)
    assert not (out / cuda_checkpoint.FILE).exists()
    cuda_checkpoint.part(None, digest).build(out)
    assert (out / cuda_checkpoint.FILE).read_bytes() == file.read_bytes()


def test_on_arm_the_operator_supplies_the_digest(binary, monkeypatch):
    file, digest = binary
    monkeypatch.setattr("platform.machine", lambda: "aarch64")
    with pytest.raises(Refused, match="--cuda-checkpoint-sha256"):
        cuda_checkpoint.part(file, None)
    assert cuda_checkpoint.part(file, digest).recipe == digest
