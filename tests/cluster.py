"""Drives one home through the real command line, as a user would."""

import json
import os
import re
import shutil
import signal
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from ranksnap.lab.agent import RANKSNAP
from ranksnap.lab.daemon import Daemon
from ranksnap.lab.processes import holds_within
from ranksnap.lab.services import Services
from tests import preloaded

BRIEF_READINGS = {"bandwidth_seconds": 0.03, "baseline_limit_seconds": 0, "bandwidth_limit_seconds": 0}
"""Settings for every cluster whose tests do not look at the verdict on bandwidth."""
USUAL_READINGS = dict.fromkeys(BRIEF_READINGS)
"""Takes those back."""


def wait_until(condition, what="the condition", timeout=60):
    """Returns the first true value of `condition()`."""
    values = []
    assert holds_within(timeout, lambda: values.append(condition()) or values[-1]), (
        f"waited {timeout} s for {what}"
    )
    return values[-1]


@dataclass(frozen=True)
class Result:
    args: list[str]
    code: int
    stdout: str
    stderr: str

    @property
    def json(self):
        return json.loads(self.stdout)

    def __str__(self):
        return f"`ranksnap {' '.join(self.args)}` exited with {self.code}:\n{self.stdout}{self.stderr}"


def _variables(settings):
    return {f"RANKSNAP_{name.upper()}": str(value) for name, value in settings.items() if value is not None}


class Cluster:
    """`settings` are RANKSNAP_* variables in lower case, such as `lease_seconds=3`."""

    def __init__(self, home, **settings):
        self.home = Path(home)
        self.share = self.home / "share"
        self.env = {**os.environ, **_variables(settings), "RANKSNAP_HOME": str(home)}
        self.services = Services(self.home, print, self.env)
        self.state = {}
        """What the last `lab up --json` printed."""

    def spawn(self, *args, env=None, program=RANKSNAP, **options):
        """Starts `ranksnap ARGS`, with pipes for its streams, and does not wait."""
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        argv = [*program, *map(str, args)]
        return subprocess.Popen(argv, env=self.env | (env or {}), text=True, **(pipes | options))

    def ranksnap(self, *args, check=True, stdin="", timeout=540, **options):
        """Runs `ranksnap ARGS`. Unless `check` is false, it must exit with 0."""
        if set(options) <= {"env", "cwd"}:
            options["program"] = preloaded.command()
        with self.spawn(*args, errors="replace", **options) as command:
            try:
                output = command.communicate(stdin, timeout)
            finally:
                command.kill()
        result = Result(list(map(str, args)), command.returncode, *output)
        assert not check or result.code == 0, str(result)
        return result

    def up(self, *options):
        """`lab up`. With no options, it starts whatever has died."""
        self.state = self.ranksnap("lab", "up", *options, "--json").json
        return self

    def down(self):
        self.ranksnap("lab", "down")

    @contextmanager
    def server_with(self, **settings):
        """Meanwhile, the server has these settings too."""

        def restart(env):
            self.services.stop("server")
            Services(self.home, print, env).start("server")

        try:
            restart(self.env | _variables(settings))
            yield self
        finally:
            restart(self.env)

    @property
    def nodes(self):
        return [node["name"] for node in self.state["nodes"]]

    def exec(self, node, *command, **options):
        return self.ranksnap("lab", "exec", node, "--", *command, **options)

    def start(self, job, commands, options=(), **exec_options):
        """Starts a detached job. `commands` maps each of its nodes to the command to run there."""

        def join(node):
            run = ["ranksnap", "run", "--job", job, "--nodes", len(commands), "--detach", *options]
            self.exec(node, *run, "--", *commands[node], **{"cwd": self.share, **exec_options})

        with ThreadPoolExecutor(len(commands)) as pool:
            list(pool.map(join, commands))

    def logs(self, job):
        return self.ranksnap("logs", job).stdout

    def wait_for_log(self, job, text, count=1, timeout=120):
        """Returns the job's log once `text` stands in it `count` times."""
        log = ""

        def seen():
            nonlocal log
            log = self.ranksnap("logs", job, check=False).stdout
            return log.count(text) >= count

        assert holds_within(timeout, seen), f"waited {timeout} s for {text!r} in:\n{log[-4000:]}"
        return log

    def put(self, file):
        """Copies a file to where every node sees it, and returns that path."""
        return Path(shutil.copy(file, self.share))

    def crash(self, name):
        """Sends SIGKILL to `server`, `temporal`, `postgres`, `agent`, or a namespace's `n1-agent`."""
        process = Daemon(self.home, name).process
        assert process, f"{name} is not running"
        process.send(signal.SIGKILL)
        wait_until(lambda: not process.alive(), f"the end of {name}")

    def log_tails(self, lines=30):
        """Of the server, the agents, and the guests' consoles, where alone a kernel's panic shows."""
        return {
            log.name: "\n".join(log.read_text(errors="replace").splitlines()[-lines:])
            for log in sorted(self.home.glob("logs/*.log"))
            if log.stat().st_size and re.fullmatch(r"server|.*agent|n\d+", log.stem)
        }
