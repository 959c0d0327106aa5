"""Runs RDMA programs on the guests. Booting and checkpointing are slow there, so several share one job."""

import math
import re
import shlex
import shutil
import subprocess
import time
import uuid
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from tests.cluster import wait_until
from tests.exchange import api

_SOURCES = Path(__file__).parent / "programs"
_BUILDS = {
    "every_byte": ["every_byte.c", "-libverbs"],
    "sequence": ["sequence.c", "-libverbs"],
    "like_nccl": ["like_nccl.c"],
    "cm_echo": ["cm_echo.c", "-libverbs", "-lrdmacm"],
    "cm_anew": ["cm_anew.c", "-libverbs", "-lrdmacm"],
    "misfit": ["misfit.c", "-libverbs"],
    "pace.so": ["pace.c", "-shared", "-fPIC"],
    "libcuda.so.1": ["fake_cuda.c", "-shared", "-fPIC", "-Wl,-soname,libcuda.so.1"],
}
OWN_PROGRAMS = {
    name: (f"{name} {port}", f"{name} {port} n1")
    for port, name in enumerate(("every_byte", "sequence", "like_nccl", "cm_echo"), 7001)
}
"""Each checks all that it receives, and prints how far it is."""
SWAPPED = ("--map", "n1=n2,n2=n1")
SMALL_UCX_POOLS = ("UCX_IB_RX_QUEUE_LEN=256", "UCX_IB_TX_BUFS_GROW=128", "UCX_MM_RX_BUFS_GROW=128")
"""By default UCX pins 100 MB for each worker, which takes a guest minutes to store and to fetch."""


def install_programs(lab):
    """Returns their folder, on the guests' own disks: each look at a file in the share takes a guest long."""
    folder = lab.share / "programs"
    folder.mkdir(exist_ok=True)
    for name, arguments in _BUILDS.items():
        compiler = ["cc", "-O1", "-g", "-D_GNU_SOURCE", "-Wall", "-Wextra", "-Werror", "-o", folder / name]
        subprocess.run([*compiler, *arguments], cwd=_SOURCES, check=True)
    for script in ("steps.sh", "open_ucx.py"):
        shutil.copy(_SOURCES / script, folder)
    on_both(lab, f"rm -rf /opt/programs; cp -a {shlex.quote(str(folder))} /opt")
    return "/opt/programs"


def on_both(lab, script):
    with ThreadPoolExecutor(2) as pool:
        return list(pool.map(lambda node: lab.exec(node, "sh", "-c", script).stdout, ("n1", "n2")))


def assert_comparable_over_rdma(bandwidth):
    """The verdict alone would rest on either figure, and on any transport.

    An emulated link is only as steady as the machine's load. So a figure may be `unmeasured` instead, but
    only because its interval is too wide: it must hold both a fall and no fall.
    """
    assert bandwidth["verdict"] != "degraded", bandwidth
    for figure in (bandwidth["traffic"], bandwidth["probe"]):
        transports = figure["samples_before"]["transport"], figure["samples_after"]["transport"]
        assert transports == ("rdma", "rdma") and figure["ratio"], bandwidth
        assert not (figure["samples_before"]["note"] or figure["samples_after"]["note"]), bandwidth
        too_wide = figure["low"] < 0.71 and (figure["high"] or math.inf) >= 0.9
        assert figure["verdict"] == "comparable" or too_wide, bandwidth


def ucx_perftest(port, test, size):
    """It never ends. The client prints its count as the project's own programs do."""
    command = f"ucx_perftest -p {port} </dev/ptmx"
    count = rf"sed -uE 's/^(\[thread 0\])? +([0-9]+) .*/{test} client at \2/'"
    client = (
        f"set -o pipefail; call {port} {command} n1 -t {test} -s {size} -w 4 -O 8 -n 2000000000 | {count}"
    )
    return f"serve {port} {command}", client


def _wait(condition, what):
    """Looks seldom, since each look takes processor time from the guests."""
    wait_until(lambda: condition() or time.sleep(1.5), what, timeout=240)


def _without_counts(log):
    return re.sub(r".* at \d+\n", "", log)[-6000:]


class Job:
    """`commands` maps a name to its shell command on n1, and on n2 if it has a second.

    A command may use the functions of `programs/steps.sh`. It ends once the file $FINISH exists.
    """

    def __init__(self, lab, programs, commands, environment=""):
        self.lab = lab
        self.name = f"rdma-{uuid.uuid4().hex[:8]}"
        self._api = api(lab)
        self._commands = commands
        self._finish = lab.share / f"{self.name}.finish"
        self._preamble = f"export PATH={programs}:$PATH FINISH={self._finish} {environment}; . steps.sh"
        self._ended = False

    def _script(self, side):
        lines = (
            f"watch {name} {shlex.quote(ends[side])} &"
            for name, ends in self._commands.items()
            if ends[side:]
        )
        return ["bash", "-c", "\n".join([self._preamble, *lines, "wait $(jobs -p)"])]

    def __enter__(self):
        sides = max(map(len, self._commands.values()))
        self.lab.start(self.name, {f"n{side + 1}": self._script(side) for side in range(sides)})
        wait_until(lambda: self.name in (job.name for job in self._api.jobs()), "the job to be recorded")
        return self

    def __exit__(self, *_):
        if not self._ended:
            self.lab.ranksnap("kill", self.name, check=False)

    def on_both(self, script):
        return on_both(self.lab, script)

    def log(self):
        log = "".join(node.text for node in self._api.logs(self.name))
        assert not re.search(r"FAILED|exited with [1-9]", log), _without_counts(log)
        return log

    def wait_for(self, text, count=1):
        _wait(lambda: self.log().count(text) >= count, f"{count} of {text!r} in the log")

    def wait(self, condition, what):
        """Gives up as soon as a program has failed."""
        _wait(lambda: self.log() is not None and condition(), what)

    def connected(self):
        """For each node, the program of each queue pair that is ready to receive."""
        owners = self.on_both(
            r"rdma resource show qp | sed -nE 's|.* state RT[RS] .* pid ([0-9]+) .*|/proc/\1/cmdline|p'"
            " | xargs -r head -qzn1; true"
        )
        return [[Path(program).name for program in found.split("\0") if program] for found in owners]

    def wait_until_connected(self, programs):
        """Each of them has a connected queue pair on both nodes, so none has ended."""

        def all_there():
            if all(found.count(p) >= programs.count(p) for found in self.connected() for p in programs):
                return True
            assert "exited with" not in (log := self.log()), _without_counts(log)
            return False

        _wait(all_there, f"queue pairs of {programs}")

    def counts(self):
        return {
            name: int(count) for name, count in re.findall(r"(\w+ (?:server|client)) at (\d+)", self.log())
        }

    def wait_for_progress(self, ends):
        """All `ends` of the programs that print their count get further than they are now."""
        before = self.counts()

        def further():
            now = self.counts()
            return len(now) == ends and all(count > before.get(name, 0) for name, count in now.items())

        _wait(further, f"progress from {before}")

    def checkpoint(self, *options, check=True):
        return self.lab.ranksnap("checkpoint", self.name, *options, "--json", check=check).json

    def stop(self):
        result = self.checkpoint("--stop")
        assert self.connected() == [[], []] and result["rehearsed"], result["warnings"]
        return result

    def restore(self, *options):
        return self.lab.ranksnap("restore", self.name, *options, "--json").json

    def connect_again(self):
        Path(f"{self._finish}.again").touch()

    def finish_early(self, name):
        """For a command that was given a file of its own to wait for, $FINISH.NAME."""
        Path(f"{self._finish}.{name}").touch()
        self.wait_for(f"{name} exited with 0")

    def finish(self):
        """Lets the programs end, and returns the log once all have exited with 0."""
        self._finish.touch()
        self.wait_for("exited with 0", sum(map(len, self._commands.values())))
        self._ended = True
        return self.log()
