"""Jobs of an ordinary user, whom saving and restoring must give nothing."""

import os
import shutil
import tempfile
from pathlib import Path

from tests.cluster import wait_until
from tests.exchange import LabJob

USER = 4321
# It imports what it needs as root, since the checkout and the home may be closed to other users.
_CALLER = f"""
import os, resource, sys, encodings.latin_1
from pathlib import Path
from ranksnap.cli.run import launch
resource.setrlimit(resource.RLIMIT_NOFILE, (77, 99))
os.environ["RANKSNAP_NODE_DIR"] = "/proc/self/fd/%d" % os.open(os.environ["RANKSNAP_NODE_DIR"], 0)
os.setgroups([5]); os.setgid({USER}); os.setuid({USER})
launch(sys.argv[1], 1, ["/bin/sh", "-c", sys.argv[2]], [Path(p) for p in sys.argv[3:]], detach=True)
"""


class UsersJob(LabJob):
    def start(self, before, after, *includes):
        self.folder = Path(tempfile.mkdtemp(prefix="ranksnap-user-"))
        os.chown(self.folder, USER, USER)
        script = f"{before}\n: > ready; until [ -e go ]; do sleep 0.1; done\n{after}"
        self.cluster.exec("n1", "python3", "-c", _CALLER, self.name, script, *includes, cwd=self.folder)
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
    job = new_job(UsersJob).start("kept=memory", f"echo $kept; {report}")
    job.do("checkpoint", stop=True)
    job.do("restore", node_map={"n1": "n2"})
    none = [f"Cap{kind}:\t{0:016}" for kind in ("Prm", "Eff", "Amb")]
    assert job.finish().splitlines() == ["memory", "4321", "4321 5", "77", "99", *none]
