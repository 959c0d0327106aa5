"""The system calls that Python 3.11's `os` lacks."""

import ctypes
import os

CLONE_NEWTIME = 0x80
CLONE_NEWNS = 0x20000
CLONE_NEWUTS = 0x4000000
CLONE_NEWIPC = 0x8000000
CLONE_NEWPID = 0x20000000

MS_NOSUID, MS_NODEV, MS_NOEXEC = 2, 4, 8
MS_REC, MS_SLAVE = 0x4000, 0x80000

PR_SET_CHILD_SUBREAPER = 36
PR_SET_NO_NEW_PRIVS = 38

_PIDFD_GETFD = 438  # the same on every architecture

_libc = ctypes.CDLL(None, use_errno=True)


def _checked(result: int, call: str) -> int:
    if result < 0:
        number = ctypes.get_errno()
        raise OSError(number, f"{call}: {os.strerror(number)}")
    return result


def unshare(flags: int) -> None:
    _checked(_libc.unshare(flags), "unshare")


def setns(fd: int, kind: int) -> None:
    _checked(_libc.setns(fd, kind), "setns")


def mount(kind: str, target: str, flags: int, options: str = "") -> None:
    name = kind.encode()
    result = _libc.mount(name, target.encode(), name, ctypes.c_ulong(flags), options.encode())
    _checked(result, f"mount {target}")


def set_process_flag(option: int) -> None:
    _checked(_libc.prctl(option, *map(ctypes.c_ulong, (1, 0, 0, 0))), "prctl")


def pidfd_getfd(pidfd: int, fd: int) -> int:
    return _checked(_libc.syscall(*map(ctypes.c_long, (_PIDFD_GETFD, pidfd, fd, 0))), "pidfd_getfd")
