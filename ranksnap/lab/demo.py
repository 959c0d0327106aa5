"""`./dev demo`: moves a TCP job, then stops and restores an RDMA job, with the commands a user would type."""

import json
import os
import re
import shlex
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

import typer

from ranksnap.lab.agent import RANKSNAP

_WAIT_SECONDS = 180
# With the usual timeout, a guest that is not scheduled for half a second loses its connection.
_WRITE_BW = ("stdbuf", "-oL", "ib_write_bw", "-x", "1", "-t", "16", "-u", "20", "--run_infinitely", "-D", "2")
_COUNT_ROW = r"^\d+ messages, at 10.77.0.2$"
_PORT = "7400"
_RESULT_ROW = r"^ *65536 +[1-9].*$"


class Demo:
    def __init__(self, home: Path) -> None:
        self._share = home / "share"
        inherited = {name: value for name, value in os.environ.items() if not name.startswith("RANKSNAP_")}
        kept = {name: os.environ[name] for name in ("RANKSNAP_CACHE", "RANKSNAP_TOOLS") if name in os.environ}
        self._env = inherited | kept | {"RANKSNAP_HOME": str(home), "RANKSNAP_CONFIG": os.devnull}

    def move_a_tcp_job(self) -> None:
        _heading("A TCP job on n1 and n2 moves to n3 and n4")
        self.show("lab", "up", "--nodes", "4")
        script = shutil.copy(Path(__file__).with_name("demo_job.py"), self._share)
        job = ("python3", str(script), str(self._share))
        self._start("counter", "n1", job)
        self._start("counter", "n2", (*job, "n1"))
        self._await_log("counter", _COUNT_ROW)
        self.show("migrate", "counter", "--map", "n1=n3,n2=n4")
        self._await_log("counter", _COUNT_ROW, count=len(self._find("counter", _COUNT_ROW)) + 1)
        print("The job still sees its first address. These are the real ones:", flush=True)
        self.show("lab", "exec", "n4", "--", "ss", "-Htn", "dport", _PORT)
        (self._share / "stop").touch()
        self._await_log("counter", r"^done: .*$", count=2)

    def restore_an_rdma_job(self) -> None:
        _heading("Debian's ib_write_bw, on two guests with Soft-RoCE, is stopped and restored")
        self.show("lab", "down")
        self.show("lab", "up", "--nodes", "2", "--rdma")
        self._start("bandwidth", "n1", _WRITE_BW)
        self._await_log("bandwidth", r"^\* Waiting for client.*$")
        self._start("bandwidth", "n2", (*_WRITE_BW, "n1"))
        self._await_log("bandwidth", _RESULT_ROW)
        self.show("checkpoint", "bandwidth", "--stop")
        rows_before = len(self._find("bandwidth", _RESULT_ROW))
        self.show("restore", "bandwidth")
        self._await_log("bandwidth", _RESULT_ROW, count=rows_before + 2)
        self.show("kill", "bandwidth")
        _heading("The audit trail")
        self.show("audit", "--job", "bandwidth")
        self.show("audit", "verify")

    def show(self, *arguments: str) -> None:
        print(f"\n$ ranksnap {shlex.join(arguments)}", flush=True)
        subprocess.run([*RANKSNAP, *arguments], env=self._env, stdin=subprocess.DEVNULL, cwd="/", check=True)

    def fail(self, why: str) -> None:
        """The home is about to go, and with it what the agents and the guests' kernels said."""
        for log in sorted(self._share.parent.glob("logs/n*.log")):
            print(f"\n{log.name} ends:\n{log.read_text(errors='replace')[-6000:]}", flush=True)
        sys.exit(f"The demo failed: {why}.")

    def _start(self, job: str, node: str, command: Sequence[str]) -> None:
        run = ("ranksnap", "run", "--job", job, "--nodes", "2", "--detach")
        self.show("lab", "exec", node, "--", *run, "--", *command)

    def _ask(self, *arguments: str) -> str:
        return subprocess.run([*RANKSNAP, *arguments], env=self._env, capture_output=True, text=True).stdout

    def _find(self, job: str, pattern: str) -> list[str]:
        return re.findall(pattern, self._ask("logs", job), re.MULTILINE)

    def _await_log(self, job: str, pattern: str, count: int = 1) -> None:
        print("Waiting for the job's output", flush=True)
        deadline = time.monotonic() + _WAIT_SECONDS
        while True:
            ended = json.loads(self._ask("show", job, "--json")).get("state") not in ("joining", "running")
            if len(lines := self._find(job, pattern)) >= count:
                print(f"{job} says: {lines[-1].strip()}", flush=True)
                return
            if ended or time.monotonic() > deadline:
                self.show("logs", job)
                self.fail(f"job {job} did not get as far as expected")
            time.sleep(1)


def _heading(text: str) -> None:
    print(f"\n== {text} ==", flush=True)


def main(quick: Annotated[bool, typer.Option("--quick", help="End after the TCP job.")] = False) -> None:
    started = time.monotonic()
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with tempfile.TemporaryDirectory(prefix="ranksnap-demo-") as home:
        demo = Demo(Path(home))
        try:
            demo.move_a_tcp_job()
            if not quick:
                demo.restore_an_rdma_job()
        except subprocess.CalledProcessError as error:
            demo.fail(f"that command exited with {error.returncode}")
        finally:
            demo.show("lab", "down")
    print(f"\nThe demo is done, after {time.monotonic() - started:.0f} s.")


if __name__ == "__main__":
    typer.run(main)
