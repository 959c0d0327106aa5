"""Jobs of an ordinary user, whom saving and restoring must give nothing."""

import os
import shutil
import stat
import tempfile
from pathlib import Path

from tests.cluster import wait_until
from tests.exchange import LabJob

USER, OTHER = 4321, 4322
# It imports what it needs as root, since the checkout and the home may be closed to other users.
_BECOME = """
import json, os, resource, sys, encodings.latin_1
from pathlib import Path
from ranksnap import paths
from ranksnap.cli.run import launch
from ranksnap.cli.triggers import Triggers
from ranksnap.node.linux import wire
resource.setrlimit(resource.RLIMIT_NOFILE, (77, 99))
os.environ["RANKSNAP_NODE_DIR"] = "/proc/self/fd/%d" % os.open(os.environ["RANKSNAP_NODE_DIR"], 0)
os.setgroups([5]); os.setgid(int(sys.argv[1])); os.setuid(int(sys.argv[1]))
"""


class UsersJob(LabJob):
    def as_user(self, uid, code, **options):
        command = ["env", "-C", self.inside, "python3", "-c", _BECOME + code, uid]
        return self.cluster.exec("n1", *command, **options)

    def start(self, before, after, tmp="/tmp"):
        """`tmp` is where this process finds the node's /tmp."""
        self.folder = Path(tempfile.mkdtemp(prefix="ranksnap-user-", dir=tmp))
        self.inside = f"/tmp/{self.folder.name}"
        os.chown(self.folder, USER, USER)
        self.folder.chmod(0o755)
        script = f"{before}\n: > ready; until [ -e go ]; do sleep 0.1; done\n{after}"
        self.as_user(USER, f"launch({self.name!r}, 1, ['/bin/sh', '-c', {script!r}], [], detach=True)")
        wait_until((self.folder / "ready").exists)
        return self

    def finish(self):
        (self.folder / "go").touch()
        assert self.exit_codes() == [0], self.output()
        return self.output()

    def clean_up(self):
        super().clean_up()
        shutil.rmtree(self.folder)


def test_an_ordinary_users_job_comes_back_with_its_identity_and_limits(new_job):
    report = "id -u; id -G; ulimit -Sn; ulimit -Hn; grep -E '^Cap(Prm|Eff|Amb)' /proc/$$/status"
    job = new_job(UsersJob).start(
        "kept=memory; echo gone > gone; exec 3< gone 5<> /dev/null; rm gone", f"echo $kept; {report}"
    )
    job.do("checkpoint", stop=True)
    job.do("restore", node_map={"n1": "n2"})
    none = [f"Cap{kind}:\t{0:016}" for kind in ("Prm", "Eff", "Amb")]
    assert job.finish().splitlines() == ["memory", "4321", "4321 5", "77", "99", *none]


def test_an_ordinary_users_job_keeps_its_files_in_proc(new_job):
    before = (
        "sleep 600 & exec 3< /proc/$$/net/dev 4< /proc/$!/stat; kill $!; wait; cat /proc/$$/net/dev > seen"
    )
    job = new_job(UsersJob).start(before, "head -c 5 <&3")
    job.do("migrate", node_map={"n1": "n2"})
    assert job.finish().endswith("Inter")


def test_one_user_cannot_stop_restore_replace_or_read_anothers_job(lab, new_job):
    job = new_job(UsersJob).start("", "")
    request = {"job": job.name, "keeper": job.api.job(job.name).members[0].keeper}
    stop = f"""
with wire.connect(paths.agent_socket()) as agent:
    wire.send(agent, json.dumps({request!r}).encode(), wire.STOP)
    print(wire.receive(agent).json())
"""

    def refusal(options):
        code = f"launch({job.name!r}, 1, ['/bin/true'], [], detach=False, {options})"
        return job.as_user(OTHER, code, check=False).stderr

    assert "you have no job" in job.as_user(OTHER, stop).stdout
    assert "you have no job" in refusal("node='n2'")
    assert job.as_user(USER, stop).stdout == "{'kind': 'done'}\n"
    assert [(op.kind, op.actor) for op in job.api.operations(job.name)] == [("checkpoint", str(USER))]
    assert refusal("asked=Triggers(restore_wait=60)") == refusal("") == ""
    theirs, others = job.api.job(f"{job.name}@{USER}"), job.api.job(f"{job.name}@{OTHER}")
    assert (theirs.state, others.checkpoint, list(job.api.operations(others.name))) == ("stopped", None, [])
    for private in ("nodes/n1/jobs", "nodes/n1/images", "store"):
        assert stat.S_IMODE((lab.home / private).stat().st_mode) == 0o700, private


def test_a_restore_opens_no_file_that_the_user_could_not(new_job):
    job = new_job(UsersJob).start("exec 3<> own", "cat <&3")
    job.do("checkpoint", stop=True)
    own, secret = job.folder / "own", job.folder / "secret"
    secret.write_text("root's")
    secret.chmod(0o644)  # which it may read, but it holds `own` to write

    own.unlink()
    own.symlink_to(secret)
    assert "Too many levels of symbolic links" in job.attempt("restore").error
    secret.replace(own)
    assert f"may no longer open '{own}'" in job.attempt("restore").error
    os.chown(own, USER, USER)
    job.do("restore")
    assert job.finish() == "root's"
