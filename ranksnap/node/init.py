"""PID 1 of a job's namespaces. It stays out of the image, starts or adopts PID 2, and reports its end.

Its one argument is a socket to the keeper. When that closes it exits, and the kernel ends the job, so
no copy of a job can run that nothing knows of. It must start no thread: the first one would be PID 2.
"""

import os
import resource
import select
import signal
import socket
import sys
from contextlib import suppress
from itertools import pairwise
from typing import Any, NoReturn

from ranksnap.node import io_uring, syscalls, wire

LEADER = 2


def main() -> None:
    keeper = socket.socket(fileno=int(sys.argv[1]))
    keeper.set_inheritable(False)
    try:
        _become_init(keeper)
    except OSError as error:
        wire.send_json(keeper, {"error": error.strerror})
        return
    wire.send_json(keeper, {})
    _serve(keeper)


def _become_init(keeper: socket.socket) -> None:
    first = wire.receive(keeper, with_fds=True)
    for mounts in first.fds if first else ():
        syscalls.setns(mounts, syscalls.CLONE_NEWNS)
        os.close(mounts)
    syscalls.unshare(syscalls.CLONE_NEWNS | syscalls.CLONE_NEWPID)
    if pid := os.fork():
        print(pid, flush=True)
        os._exit(0)
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
    os.setsid()
    plain = syscalls.MS_NOSUID | syscalls.MS_NODEV
    syscalls.mount("none", "/", syscalls.MS_REC | syscalls.MS_SLAVE)
    syscalls.mount("proc", "/proc", plain | syscalls.MS_NOEXEC)
    syscalls.mount("tmpfs", "/dev/shm", plain, "mode=1777")


def _serve(keeper: socket.socket) -> None:
    woken, wake = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
    signal.set_wakeup_fd(wake, warn_on_full_buffer=False)
    signal.signal(signal.SIGCHLD, lambda *_: None)
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # the kernel shields PID 1 from unhandled signals
    while True:
        ready, _, _ = select.select([keeper.fileno(), woken], [], [])
        if woken in ready:
            os.read(woken, 4096)
            _reap(keeper)
        elif frame := wire.receive(keeper, with_fds=True):
            order = frame.json()
            reply = _start(order, frame.fds) if "argv" in order else _avoid_pids(order["pids"])
            wire.send_json(keeper, reply)
        else:
            return


def _reap(keeper: socket.socket) -> None:
    with suppress(ChildProcessError):
        while (ended := os.waitpid(-1, os.WNOHANG))[0]:
            if ended[0] == LEADER:
                code = os.waitstatus_to_exitcode(ended[1])
                wire.send_json(keeper, {"exit": code if code >= 0 else 128 - code})


def _avoid_pids(pids: list[int]) -> dict[str, str]:
    """Has CRIU's own processes numbered in the widest gap between the ids that it will restore."""
    with open("/proc/sys/kernel/pid_max") as file:
        bounds = sorted({*pids, int(file.read())})
    _, middle = max((high - low, (low + high) // 2) for low, high in pairwise(bounds))
    with open("/proc/sys/kernel/ns_last_pid", "w") as file:
        file.write(str(middle))
    return {}


def _start(order: dict[str, Any], fds: list[int]) -> dict[str, str]:
    """`fds` are the three standard streams, then the `cgroup.procs` file of each cgroup to join."""
    # CRIU cannot dump the process that made a time namespace, so it is made here, for the child.
    syscalls.unshare(syscalls.CLONE_NEWTIME)
    failure, report = os.pipe()
    if os.fork() == 0:
        try:
            _become_leader(order, fds)
        except Exception as error:
            os.write(report, str(error).encode(errors="replace"))
        os._exit(126)
    for fd in (report, *fds):
        os.close(fd)
    with open(failure, "rb") as file:
        error_text = file.read().decode()
    return {"error": error_text} if error_text else {}


def _become_leader(order: dict[str, Any], fds: list[int]) -> NoReturn:
    caller = order["caller"]
    os.setsid()
    syscalls.unshare(syscalls.CLONE_NEWIPC | syscalls.CLONE_NEWUTS)
    for number, fd in enumerate(fds[:3]):
        os.dup2(fd, number)
    for cgroup in fds[3:]:
        os.write(cgroup, b"0")
    for limit, (soft, hard) in enumerate(caller["limits"]):
        with suppress(ValueError):  # without CAP_SYS_RESOURCE, the agent's hard limit stands
            resource.setrlimit(limit, (soft, hard))
    if caller["cpus"]:
        os.sched_setaffinity(0, caller["cpus"])
    os.setpriority(os.PRIO_PROCESS, 0, caller["nice"])
    os.umask(caller["umask"])
    if caller["no_new_privileges"]:
        syscalls.set_process_flag(syscalls.PR_SET_NO_NEW_PRIVS)
    if order["env"].get("RANKSNAP_IO_URING") != "1":
        io_uring.hide()
    os.setgroups(caller["groups"])
    os.setgid(caller["gid"])
    os.setuid(caller["uid"])
    cwd = order["cwd"].encode("latin-1")
    os.chdir(cwd if caller["pid"] or os.path.isdir(cwd) else "/")
    for number in signal.valid_signals() - {signal.SIGKILL, signal.SIGSTOP}:
        signal.signal(number, signal.SIG_DFL)
    argv = [word.encode("latin-1") for word in order["argv"]]
    env = {name.encode("latin-1"): value.encode("latin-1") for name, value in order["env"].items()}
    os.execve(argv[0], argv, env)


if __name__ == "__main__":
    main()
