"""Ordinary users of a lab's node, who have no token. They are bare uids, so the machine gets no account."""

import os
import socket
import subprocess
import sys
import tempfile
from contextlib import contextmanager
from pathlib import Path

from tests import preloaded
from tests.cluster import Result

_NODE_DIR = 100
# The checkout and the lab may lie in folders that are closed to the user, who reaches them by descriptor.
_LOG_IN = f"""
import os, runpy, sys
uid, groups, root, *sys.argv[1:] = sys.argv[1:]
os.dup2(os.open(os.environ["RANKSNAP_NODE_DIR"], os.O_PATH), {_NODE_DIR})
folders = filter(os.path.isdir, (root, *sys.path))
sys.path[:] = ["/proc/self/fd/%d" % os.open(path, os.O_PATH) for path in folders]
os.setgroups(list(map(int, groups.split()))); os.setgid(int(uid)); os.setuid(int(uid))
runpy.run_path(sys.path[0] + "/tests/preloaded.py", run_name="__main__")
"""


class Account:
    def __init__(self, uid, home, address):
        self.name = str(uid)
        self.home = Path(home)
        self._program = preloaded.command(address)
        # Not even the server's address: the agent gives that too.
        self._env = {"PATH": "/usr/bin:/bin", "HOME": home, "RANKSNAP_NODE_DIR": f"/proc/self/fd/{_NODE_DIR}"}
        self._env["RANKSNAP_CONFIG"] = os.devnull

    def spawn(self, *args):
        argv, pipes = [*self._program, *map(str, args)], subprocess.PIPE
        options = {"stdin": subprocess.DEVNULL, "stdout": pipes, "stderr": pipes, "cwd": self.home}
        return subprocess.Popen(argv, env=self._env, text=True, **options)

    def ranksnap(self, *args, check=True):
        with self.spawn(*args) as command:
            output = command.communicate()
        result = Result(list(map(str, args)), command.returncode, *output)
        assert not check or result.code == 0, str(result)
        return result


@contextmanager
def logged_in(lab, node, uid, groups=()):
    with (
        tempfile.TemporaryDirectory(prefix="ranksnap-user-") as home,
        socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as listener,
    ):
        os.chown(home, uid, uid)
        listener.bind(address := f"{home}/shell")
        listener.listen()
        log_in = [
            sys.executable,
            "-c",
            _LOG_IN,
            uid,
            " ".join(map(str, groups)),
            Path(__file__).parents[1],
            listener.fileno(),
        ]
        options = {"pass_fds": [listener.fileno()], "stdout": None, "stderr": None, "cwd": "/"}
        with lab.spawn("lab", "exec", node, "--", *log_in, **options):
            listener.close()
            yield Account(uid, home, address)
