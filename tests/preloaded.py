"""`ranksnap` commands, forked from a process that has already loaded the large libraries.

Loading them is nine tenths of a short command, and the tests run about a thousand. The command line's own
modules are still imported afresh, under each command's variables.
"""

import functools
import gc
import importlib
import marshal
import os
import select
import signal
import socket
import subprocess
import sys
import tempfile
import time

_LIBRARIES = ("typer", "rich.table", "ranksnap.api.client", "ranksnap.lab.cluster")

# It hands over its arguments, variables, folder and streams, and then stands in for the command.
_PROXY = """
import _socket, marshal, os, sys
link = _socket.socket(_socket.AF_UNIX, _socket.SOCK_SEQPACKET)
link.connect(sys.argv[1])
fds = b"".join(fd.to_bytes(4, sys.byteorder) for fd in (0, 1, 2, os.open(".", os.O_PATH)))
order = marshal.dumps((sys.argv[2:], dict(os.environ)))
link.sendmsg([order], [(_socket.SOL_SOCKET, _socket.SCM_RIGHTS, fds)])
if (code := int(link.recv(16))) < 0:
    os.kill(os.getpid(), -code)
os._exit(code)
"""


@functools.cache
def _server():
    """It ends with its standard input, and so with this process."""
    folder = tempfile.TemporaryDirectory(prefix="ranksnap-commands-")
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as listener:
        listener.bind(address := f"{folder.name}/socket")
        listener.listen()
        argv = [sys.executable, "-P", __file__, str(listener.fileno())]
        return address, folder, subprocess.Popen(argv, stdin=subprocess.PIPE, pass_fds=[listener.fileno()])


def command(address=None):
    """What to run in place of `ranksnap`. Of the signals sent to it, only a fatal one has an effect."""
    return sys.executable, "-ISc", _PROXY, address or _server()[0]


def _accept(listener):
    """Returns only in a new process."""
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    while sys.stdin not in select.select([sys.stdin, listener], [], [])[0]:
        link, _ = listener.accept()
        if os.fork() == 0:
            listener.close()
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            return link
        link.close()
    sys.exit()


def _report_end(link, pid):
    if link in select.select([link, os.pidfd_open(pid)], [], [])[0]:
        os.kill(pid, signal.SIGKILL)
    else:
        link.send(b"%d" % os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))
    os._exit(0)


def _become_command(link):
    data, fds, *_ = socket.recv_fds(link, 1 << 20, 4)
    if pid := os.fork():
        _report_end(link, pid)
    link.close()
    sys.argv[1:], variables = marshal.loads(data)
    os.environ.clear()
    os.environ.update(variables)
    time.tzset()
    os.fchdir(fds[3])
    for stream, fd in enumerate(fds[:3]):
        os.dup2(fd, stream)
    for fd in fds:
        os.close(fd)
    sys.stdin, sys.stdout = (open(fd, mode, closefd=False) for fd, mode in enumerate("rw"))  # noqa: SIM115
    importlib.import_module("ranksnap.__main__")


if __name__ == "__main__":
    for name in _LIBRARIES:
        importlib.import_module(name)
    gc.freeze()
    _become_command(_accept(socket.socket(fileno=int(sys.argv[1]))))
