"""A job's way from the shared lab to one whose store is encrypted, through the real commands."""

import asyncio
import pwd
import secrets
import shutil
import subprocess
import tempfile
from contextlib import suppress
from pathlib import Path

from ranksnap.node.criu.folder import CriuFolder
from ranksnap.storage import Store, exchange, key_file
from tests.cluster import wait_until
from tests.exchange import LabJob
from tests.node.test_users import _BECOME

NOBODY = pwd.getpwnam("nobody").pw_uid


def start(lab, job, folder, marker):
    """The marker is among its arguments, in its memory, and in a file that travels with it."""
    script = f"""
        kept={marker}; {{ head -c 99999 /dev/urandom; echo $kept; }} > file; exec 3< file; echo $kept
        : > ready; until [ -e go ]; do sleep 0.1; done; echo "ends as $(id -u) with $kept"
    """
    code = _BECOME.replace("setgroups([5])", "setgroups([])")
    code += f"launch({job.name!r}, 1, ['/bin/sh', '-c', {script!r}], [], detach=True)"
    lab.exec("n1", "env", "-C", folder, "python3", "-c", code, NOBODY)
    wait_until((folder / "ready").exists)


def objects(cluster):
    store = Path(cluster.services.store)
    return {str(path.relative_to(store)): path for path in store.rglob("*") if path.is_file()}


def holds(cluster, marker):
    for path in objects(cluster).values():
        with suppress(FileNotFoundError):  # the server is still copying its log
            if marker.encode() in bytes(path) + path.read_bytes():
                return True
    return False


async def export_as_root(lab, checkpoint, tools, folder):
    """An export that is honest but for the credentials of its threads."""
    store, forger = Store(lab.services.store), Store(folder / "store")
    manifest, _ = await store.found_manifest(checkpoint)
    await store.download((node := manifest.images[0]).tree, image := folder / "image")
    criu = CriuFolder(tools, image / "criu")
    for file in criu.folder.glob("core-*.img"):
        [core] = criu.read(file.name, "core_entry")
        if core.thread_core.HasField("creds"):
            core.thread_core.creds.euid = 0
        criu.write(file.name, [core])
    forged = manifest.replace(images=(node.replace(tree=await forger.upload(checkpoint, image)),))
    return (await exchange.export(forger, forged, str(folder / "forged"), None)).place


def test_a_job_is_exported_and_comes_back_as_its_owner_in_an_encrypted_cluster(
    lab, new_cluster, tools, tmp_path
):
    marker, job, keys = secrets.token_hex(12), LabJob(lab), tmp_path / "keys"
    with tempfile.TemporaryDirectory(prefix="ranksnap-user-", dir="/tmp") as name:
        shutil.chown(folder := Path(name), NOBODY, NOBODY)
        try:
            start(lab, job, folder, marker)
            saved = job.do("checkpoint", stop=True).checkpoint
        finally:
            job.clean_up()
        digest = lab.ranksnap("export", job.name, file := tmp_path / "export", "--json").json["digest"]
        assert marker.encode() in file.read_bytes(), "the search would not find it without encryption either"

        other = new_cluster(encryption_keys=keys)
        first = other.ranksnap("keys", "add", "--json").json["id"]
        other.up("--nodes", 1)
        here = LabJob(other)
        here.name = job.name

        def refusal(*arguments, **options):
            result = other.ranksnap(*arguments, check=False, **options)
            assert result.code, result
            return result.stdout + result.stderr

        def imported(source, owner, *options):
            return other.ranksnap("import", source, "--owner", owner, *options, "--json").json["id"]

        (cut := tmp_path / "cut").write_bytes(file.read_bytes()[:-30])
        assert "is cut short" in refusal("import", cut, "--owner", "nobody")
        assert "It was saved by 'nobody'" in refusal("import", file)
        assert not list(here.api.jobs())
        assert not [key for key in objects(other) if not key.startswith(("keys/", "blobs/log/"))]

        wrong = imported(file, "daemon", "--as", "wrong", "--digest", digest)
        assert f"the job ran as uid {NOBODY}, and daemon is uid" in refusal("restore", wrong)
        forged = imported(
            asyncio.run(export_as_root(lab, saved, tools, tmp_path)), "nobody", "--as", "forged"
        )
        for command in ("verify", "restore"):
            assert "a thread has uid 0" in refusal(command, forged)

        with lab.spawn("export", saved, "-", stderr=subprocess.DEVNULL) as source:
            with other.spawn("import", "-", "--owner", "nobody", stdin=source.stdout) as sink:
                assert f"of job {job.name}, for nobody" in "".join(sink.communicate())
            assert source.wait() == 0
        here.do("restore")
        assert here.api.job(job.name).members[0].user == "nobody"
        assert "is running" in refusal("import", file, "--owner", "nobody")
        before = here.do("checkpoint").checkpoint

        # The node is given a file of its own, which then misses a rotation.
        other.crash("n1-agent")
        other.ranksnap("lab", "up", env={"RANKSNAP_ENCRYPTION_KEYS": str(shutil.copy(keys, tmp_path / "n1"))})
        second = key_file.add(keys)
        assert other.ranksnap("keys", "rotate", "--json").json == {"id": second, "rotated": True}
        assert [tuple(key.values()) for key in other.ranksnap("keys", "ls", "--json").json] == [
            (first, "unused"),
            (second, "current"),
        ]
        keys.write_text(keys.read_text().splitlines()[-1])
        missing = f"is encrypted with the key {second}, which is not in {tmp_path / 'n1'}"
        refused = here.attempt("checkpoint", stop=True)
        assert (refused.state, [step.step for step in refused.steps]) == ("refused", ["preflight"])
        assert "n1 cannot use the store" in refused.error and missing in refused.error
        assert missing in refusal("doctor", "--cluster")

        shutil.move(keys, tmp_path / "n1")
        refused = here.attempt("checkpoint", stop=True)
        assert (refused.state, refused.steps) == ("refused", ())
        assert "the server cannot use the store: cannot read the key file" in refused.error
        shutil.copy(tmp_path / "n1", keys)
        here.do("checkpoint", stop=True)
        here.do("restore", checkpoint=before)
        (folder / "go").touch()
        assert here.exit_codes() == [0] and here.output().endswith(f"ends as {NOBODY} with {marker}\n")
        assert any(key.startswith("blobs/log/") for key in objects(other))
        assert not holds(other, marker) and not holds(other, job.name)
        here.clean_up()
