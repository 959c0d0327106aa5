"""Turns a child of a job's init into a program of the job's user, with no right that the user lacked."""

import os
import resource
import signal
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import NoReturn

from ranksnap.model.errors import StepError
from ranksnap.node.linux import cgroups, seccomp, syscalls
from ranksnap.node.sandbox.init_protocol import Spawn, User


def become(order: Spawn, fds: list[int]) -> NoReturn:
    caller = order["caller"]
    os.setsid()
    syscalls.unshare(syscalls.CLONE_NEWIPC | syscalls.CLONE_NEWUTS)
    for number, fd in enumerate(fds[:3]):
        os.dup2(fd, number)
    for group, entrance in zip(caller["cgroups"], fds[3:], strict=True):
        with cgroups.joining(group):
            os.write(entrance, b"0")
    for limit, (soft, hard) in enumerate(caller["limits"]):
        with suppress(ValueError):  # without CAP_SYS_RESOURCE, the agent's hard limit stands
            resource.setrlimit(limit, (soft, hard))
    if caller["cpus"]:
        with _trying("give the job its caller's CPUs", "Let the agent use all of the node's."):
            os.sched_setaffinity(0, caller["cpus"])
    with _trying("give the job its caller's priority", "Give the agent CAP_SYS_NICE."):
        os.setpriority(os.PRIO_PROCESS, 0, caller["nice"])
    if (score := caller.get("oom_score_adj")) is not None:
        with suppress(OSError), open("/proc/self/oom_score_adj", "wb", buffering=0) as file:
            file.write(b"%d" % score)  # which cannot be lowered without CAP_SYS_RESOURCE
    os.umask(caller["umask"])
    if order["env"].get("RANKSNAP_IO_URING") != "1":
        seccomp.install(seccomp.NO_IO_URING)
    with _trying("give the job its caller's identity", "Run the agent as root, with all capabilities."):
        _give_up_rights(caller, order["filters"])
    cwd = order["cwd"].encode("latin-1")
    with _trying(
        f"enter the working folder {os.fsdecode(cwd)}", "Start the job in one that its user may enter."
    ):
        os.chdir(cwd if caller["pid"] or os.path.isdir(cwd) else "/")
    for number in signal.valid_signals() - {signal.SIGKILL, signal.SIGSTOP}:
        signal.signal(number, signal.SIG_DFL)
    argv = [word.encode("latin-1") for word in order["argv"]]
    env = {name.encode("latin-1"): value.encode("latin-1") for name, value in order["env"].items()}
    with _trying(
        f"run {os.fsdecode(argv[0])}", "Check that the job's user may, and the size of its environment."
    ):
        os.execve(argv[0], argv, env)


@contextmanager
def _trying(what: str, remedy: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise StepError(f"cannot {what}: {error.strerror}. {remedy}") from error


def _give_up_rights(caller: User, filters: list[str]) -> None:
    with open("/proc/sys/kernel/cap_last_cap") as file:
        known = range(int(file.read()) + 1)
    for capability in known:
        wanted = caller["capabilities"] >> capability & 1
        if not wanted and syscalls.prctl(syscalls.PR_CAPBSET_READ, capability):
            syscalls.prctl(syscalls.PR_CAPBSET_DROP, capability)
    os.setgroups(caller["groups"])
    os.setgid(caller["gid"])
    os.setuid(caller["uid"])
    # The caller's filters come last, since one could make the calls above do nothing and seem to succeed.
    if caller["no_new_privileges"] or filters:
        syscalls.prctl(syscalls.PR_SET_NO_NEW_PRIVS, 1)
    for program in filters:
        seccomp.install(bytes.fromhex(program))
