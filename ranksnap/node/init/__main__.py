"""PID 1 of a job's namespaces. It stays out of the image, starts or adopts PID 2, and reports its end.

Its arguments are a socket to the keeper, and a lifeline, on which a keeper's successor sends a new socket.
When both have closed it exits, and the kernel ends the job, so no copy of a job can run that nothing knows
of. An earlier release's keeper gives no lifeline. Init must start no thread: the first one would be PID 2.
"""

import errno
import os
import signal
import socket
import sys
from collections.abc import Callable
from contextlib import suppress
from itertools import pairwise

from ranksnap.model.os_errors import explained
from ranksnap.node.init import spawn
from ranksnap.node.init.frame import Frame
from ranksnap.node.init.proc_guards import ProcGuards
from ranksnap.node.init.recorder import Recorder
from ranksnap.node.linux import mounts, syscalls, wire
from ranksnap.node.sandbox import hidden
from ranksnap.node.sandbox.init_protocol import LEADER, Answer, Done, Exited, Order, Setup, Spawn

_LATER_PIDS = range(300, 30_000)
"""The job's other ids start at a random one of these, which any node allows.

Programs make names from their ids, in places that all of a node's jobs share: /tmp, and abstract sockets,
such as the one that CUDA binds. A restored job keeps those names, so jobs numbered alike would clash.
"""


def main() -> None:
    sockets = [socket.socket(fileno=int(fd)) for fd in sys.argv[1:]]
    for each in sockets:
        each.set_inheritable(False)
    keeper = sockets[0]
    try:
        init = Init(*sockets)
    except OSError as error:
        wire.send_json(keeper, wire.Failed(kind="error", error=error.strerror or str(error)))
        return
    wire.send_json(keeper, Done(kind="done"))
    init.serve()


class Init:
    def __init__(self, keeper: socket.socket, lifeline: socket.socket | None = None) -> None:
        self._keeper = keeper
        self._lifeline = lifeline
        self._exited: Exited | None = None
        self._recorder = Recorder()
        self._restoring = False
        """If PID 2 ends meanwhile, CRIU has given up, and has the better explanation."""
        self._never_followed: list[str] | None = None
        first = wire.receive(keeper, with_fds=True)
        assert first
        setup: Setup = first.json()
        nodes_proc = os.open("/proc", os.O_DIRECTORY)
        frame = Frame(*chooser) if (chooser := setup.get("chooser")) else None
        if first.fds:
            _enter(*first.fds)
        syscalls.unshare(syscalls.CLONE_NEWNS | syscalls.CLONE_NEWPID)
        if pid := os.fork():
            print(pid, flush=True)
            os._exit(0)
        os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
        os.setsid()
        syscalls.mount("none", "/", syscalls.MS_REC | (syscalls.MS_PRIVATE if frame else syscalls.MS_SLAVE))
        self._guards = ProcGuards(mounts.table("self", nodes_proc) if setup["container"] else [], not frame)
        if frame:
            frame.enter(nodes_proc)
        os.close(nodes_proc)
        if root := setup.get("root"):
            os.chroot(root)
            os.chdir("/")
        # The keeper reaches these by name, as root. A container cannot swap a mount point for a link.
        if setup["container"] and not frame and not all(map(os.path.ismount, ("/proc", "/dev", "/dev/shm"))):
            raise OSError(errno.EINVAL, "the container must have /proc, /dev and /dev/shm as mounts")
        plain = syscalls.MS_NOSUID | syscalls.MS_NODEV
        syscalls.mount("proc", "/proc", plain | syscalls.MS_NOEXEC)
        syscalls.mount("tmpfs", "/dev/shm", plain, "mode=1777")
        for device in hidden.copiers():
            syscalls.mount(device, device, syscalls.MS_BIND)
            syscalls.mount("none", device, syscalls.MS_BIND | syscalls.MS_REMOUNT | syscalls.MS_INERT)
        self._last_pid = os.open("/proc/sys/kernel/ns_last_pid", os.O_WRONLY)
        self._guards.put_on()

    def serve(self) -> None:
        woken, wake = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        signal.set_wakeup_fd(wake, warn_on_full_buffer=False)
        signal.signal(signal.SIGCHLD, lambda *_: None)
        signal.signal(signal.SIGINT, signal.SIG_DFL)  # the kernel shields PID 1 from unhandled signals
        while True:
            ready = self._recorder.wait_for(self._keeper.fileno(), woken)
            if woken in ready:
                os.read(woken, 4096)
                self._reap()
            elif frame := wire.receive(self._keeper, with_fds=True):
                try:
                    answer = self._obey(frame.json(), frame.fds)
                except OSError as error:
                    answer = wire.Failed(kind="error", error=explained(error, "it"))
                for fd in frame.fds:
                    os.close(fd)
                self._tell(answer)
            elif self._lifeline and (frame := wire.receive(self._lifeline, with_fds=True)):
                self._keeper.close()
                self._keeper = socket.socket(fileno=frame.fds[0])
                self._tell(self._exited)  # the last keeper may have died with the news
            else:
                return

    def _tell(self, message: Answer | Exited | None) -> None:
        if message:
            with suppress(ConnectionError):
                wire.send_json(self._keeper, message)

    def _obey(self, order: Order, fds: list[int]) -> Answer:
        match order["verb"]:
            case "start":
                first = _LATER_PIDS[int.from_bytes(os.urandom(4)) % len(_LATER_PIDS)]
                self._number_from(LEADER)
                # CRIU cannot dump the process that made a time namespace, so it is made here.
                syscalls.unshare(syscalls.CLONE_NEWTIME)
                _fork(order, fds, lambda: self._number_from(first))
            case "run":
                return Done(kind="done", code=os.waitstatus_to_exitcode(os.waitpid(_fork(order, fds), 0)[1]))
            case "before restore":
                self._restoring = True
                self._number_from(_widest_gap(order["pids"]))
                self._guards.take_off()
            case "forbid links":
                self._never_followed = [m.point for m in mounts.table() if "nosymfollow" in m.options]
                syscalls.follow_links("/", False)
                syscalls.follow_links("/proc", True)
            case "after restore":
                self._restoring = False
                if self._never_followed is not None:
                    syscalls.follow_links("/", True)
                    for point in self._never_followed:
                        syscalls.follow_links(point, False)
                self._guards.put_on()
            case "hide devices":
                for path in order["paths"]:
                    _hide_device(path)
            case _:
                return self._recorder.obey(order, fds)
        return Done(kind="done", code=0)

    def _number_from(self, pid: int) -> None:
        os.pwrite(self._last_pid, str(pid - 1).encode(), 0)

    def _reap(self) -> None:
        with suppress(ChildProcessError):
            while (ended := os.waitpid(-1, os.WNOHANG))[0]:
                if ended[0] == LEADER and not self._restoring:
                    code = os.waitstatus_to_exitcode(ended[1])
                    self._exited = Exited(kind="exit", exit=code if code >= 0 else 128 - code)
                    self._tell(self._exited)


def _enter(namespace: int, root: int) -> None:
    sys.meta_path.clear()  # from here on, an import would run a container's files as root
    syscalls.setns(namespace, syscalls.CLONE_NEWNS)
    if not os.path.samestat(os.stat("/"), os.fstat(root)):
        raise OSError(errno.EINVAL, "the caller is in a chroot")
    os.close(namespace)
    os.close(root)


def _hide_device(path: str) -> None:
    with syscalls.closing(syscalls.open_at(syscalls.AT_FDCWD, path, os.O_PATH, syscalls.NO_LINKS)) as device:
        syscalls.bind(device, device, syscalls.MOUNT_ATTR_NODEV)


def _widest_gap(pids: list[int]) -> int:
    """Near its middle, where CRIU's own processes take none of the ids that it will restore.

    Not at it, or the later processes of a checkpoint's replicas would be numbered alike.
    """
    with open("/proc/sys/kernel/pid_max") as file:
        bounds = sorted({*pids, int(file.read())})
    width, middle = max((high - low, (low + high) // 2) for low, high in pairwise(bounds))
    return middle - int.from_bytes(os.urandom(4)) % (width // 4 + 1)


def _fork(order: Spawn, fds: list[int], in_child: Callable[[], None] = lambda: None) -> int:
    failure, report = os.pipe()
    if not (pid := os.fork()):
        try:
            in_child()
            spawn.become(order, fds)
        except Exception as error:
            os.write(report, explained(error, "it").encode(errors="replace"))
        os._exit(126)
    os.close(report)
    with open(failure, "rb") as file:
        if cause := file.read().decode(errors="replace"):
            os.waitpid(pid, 0)
            raise OSError(cause)
    return pid


if __name__ == "__main__":
    main()
