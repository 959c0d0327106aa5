"""A one-node job that runs a few lines of Python before a checkpoint, and a few more after it."""

from textwrap import dedent

from tests.cluster import wait_until
from tests.exchange import LabJob

_WAIT = """
open("ready", "w").close()
while not os.path.exists("go"):
    time.sleep(0.02)
"""


class Script(LabJob):
    def start(self, before, after="", node="n1", options=(), env=()):
        code = "import os, socket, subprocess, time\n" + dedent(before) + _WAIT + dedent(after)
        self.cluster.start(
            self.name, {node: ["python3", "-c", code]}, options, cwd=self.folder, env=dict(env)
        )
        wait_until(lambda: (self.folder / "ready").exists() or not self.api.job(self.name).live)
        assert self.api.job(self.name).live, self.output()
        return self

    def finish(self):
        (self.folder / "go").touch()
        assert self.exit_codes() == [0], self.output()
        return self.output()
