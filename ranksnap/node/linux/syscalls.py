"""The system calls that Python 3.11's `os` lacks. Standard library only."""

import ctypes
import errno
import os
import signal
import struct
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cache
from typing import NamedTuple

CLONE_NEWTIME = 0x80
_CLONE_FS, _CLONE_FILES = 0x200, 0x400
CLONE_NEWNS = 0x20000
CLONE_NEWUTS = 0x4000000
CLONE_NEWIPC = 0x8000000
CLONE_NEWPID = 0x20000000
CLONE_NEWNET = 0x40000000

MS_NOSUID, MS_NODEV, MS_NOEXEC = 2, 4, 8
MS_BIND, MS_REC, MS_PRIVATE, MS_SLAVE = 0x1000, 0x4000, 0x40000, 0x80000
MS_REMOUNT, MS_INERT = 0x20, 0xF
"""Inert is read-only, nosuid, nodev and noexec, so that no remount drops one that is locked."""
_MNT_DETACH = 2

_PR_SET_NAME = 15
PR_SET_SECCOMP = 22
PR_CAPBSET_READ, PR_CAPBSET_DROP = 23, 24
PR_SET_CHILD_SUBREAPER = 36
PR_SET_NO_NEW_PRIVS = 38

AT_FDCWD = -100
NO_MOUNTS, NO_MAGIC_LINKS, NO_LINKS, IN_ROOT = 0x1, 0x2, 0x4, 0x10
"""How `open_at` may resolve a path."""

_AT_EMPTY_PATH, _AT_RECURSIVE, _MOUNT_ATTR_NOSYMFOLLOW = 0x1000, 0x8000, 0x200000
MOUNT_ATTR_RDONLY, MOUNT_ATTR_NODEV = 0x1, 0x4
_FSCONFIG_SET_STRING, _FSCONFIG_CREATE, _NO_REPLACE, _STATFS_SIZE = 1, 6, 1, 256
_OPEN_TREE_CLONE, _BETWEEN_DESCRIPTORS = 1, 0x44
_HANDLE_HEADER, _LONGEST_HANDLE = struct.Struct("=Ii"), 128
_CAPABILITIES_HEADER, _CAPABILITY_SETS = struct.pack("=Ii", 0x20080522, 0), struct.Struct("=6I")
_BY_NUMBER = {
    **{"fsopen": 430, "fsconfig": 431, "fsmount": 432, "openat2": 437, "pidfd_getfd": 438},
    **{"open_tree": 428, "move_mount": 429, "mount_setattr": 442},
    "clone": {"x86_64": 56, "aarch64": 220, "ppc64le": 120}.get(os.uname().machine, -1),
    "pivot_root": {"x86_64": 155, "aarch64": 41, "ppc64le": 203}.get(os.uname().machine, -1),
    "kcmp": {"x86_64": 312, "aarch64": 272}.get(os.uname().machine, -1),
    "setgroups": {"x86_64": 116, "aarch64": 159, "ppc64le": 81}.get(os.uname().machine, -1),
}

libc = ctypes.CDLL(None, use_errno=True)


def call(name: str, *arguments: object, doing: str = "") -> int:
    """An error's text begins with `doing`, if that is given."""
    function, number = ("syscall", [_BY_NUMBER[name]]) if name in _BY_NUMBER else (name, [])
    words = (os.fsencode(word) if isinstance(word, str) else word for word in (*number, *arguments))
    result: int = getattr(libc, function)(*(ctypes.c_long(w) if isinstance(w, int) else w for w in words))
    if result < 0:
        code = ctypes.get_errno()
        raise OSError(code, f"{doing}: {os.strerror(code)}" if doing else os.strerror(code))
    return result


def _named(name: str, *arguments: object) -> int:
    return call(name, *arguments, doing=name)


@contextmanager
def closing(fd: int) -> Iterator[int]:
    try:
        yield fd
    finally:
        os.close(fd)


def fork_sharing_descriptors() -> int:
    """As `os.fork`, for a process with one thread. What either of the two opens or closes, both do."""
    return _named("clone", _CLONE_FILES | signal.SIGCHLD, 0, 0, 0, 0)


def set_name(name: str) -> None:
    """The one that `ps` shows."""
    _named("prctl", _PR_SET_NAME, name, 0, 0, 0)


def unshare(flags: int) -> None:
    _named("unshare", flags)


def setns(fd: int, kind: int) -> None:
    _named("setns", fd, kind)


def mount(kind: str, target: str, flags: int, options: str = "") -> None:
    """For a bind mount, `kind` is the source."""
    call("mount", kind, target, kind, flags, options, doing=f"mount {target}")


def detach(target: str) -> None:
    call("umount2", target, _MNT_DETACH, doing=f"umount {target}")


def follow_links(target: str, allowed: bool) -> None:
    """Whether symbolic links are followed on that mount and those below it. Needs Linux 5.14."""
    change = (0, _MOUNT_ATTR_NOSYMFOLLOW) if allowed else (_MOUNT_ATTR_NOSYMFOLLOW, 0)
    attributes = struct.pack("=4Q", *change, 0, 0)
    _named("mount_setattr", AT_FDCWD, target, _AT_RECURSIVE, attributes, len(attributes))


def bind(source: int, target: int, attributes: int = 0) -> None:
    """Mounts a file or folder, with the mounts below it, on another. Attributes need Linux 5.12."""
    whole = _AT_EMPTY_PATH | _AT_RECURSIVE
    with closing(_named("open_tree", source, "", _OPEN_TREE_CLONE | os.O_CLOEXEC | whole)) as copy:
        if attributes:
            change = struct.pack("=4Q", attributes, 0, 0, 0)
            _named("mount_setattr", copy, "", whole, change, len(change))
        attach(copy, target)


def attach(mount: int, target: int) -> None:
    _named("move_mount", mount, "", target, "", _BETWEEN_DESCRIPTORS)


def mount_nowhere(kind: str, **options: str) -> int:
    """The root of a new mount that no path leads to, and that goes with the descriptor."""
    with closing(_named("fsopen", kind, 1)) as context:
        for name, value in options.items():
            _named("fsconfig", context, _FSCONFIG_SET_STRING, name, value, 0)
        _named("fsconfig", context, _FSCONFIG_CREATE, 0, 0, 0)
        return _named("fsmount", context, 1, 0)


def copy_of_mount(path: str) -> int:
    """A bind mount that is nowhere yet."""
    return _named("open_tree", AT_FDCWD, path, _OPEN_TREE_CLONE | os.O_CLOEXEC)


def enter_mounts(namespace: int) -> None:
    """For this thread alone."""
    unshare(_CLONE_FS)
    setns(namespace, CLONE_NEWNS)


def mount_within(namespace: int, copy: int, target: int) -> None:
    """Leaves this thread in that mount namespace."""
    enter_mounts(namespace)
    attach(copy, target)


def prctl(option: int, first: int, second: int = 0) -> int:
    return _named("prctl", option, first, second, 0, 0)


def ptrace(request: int, pid: int, address: int = 0, data: int = 0) -> int:
    return _named("ptrace", request, pid, address, data)


def pidfd_getfd(pidfd: int, fd: int) -> int:
    return _named("pidfd_getfd", pidfd, fd, 0)


def kcmp(first: int, second: int, kind: int, index: int = 0, other: int = 0) -> bool:
    """Whether two threads have the same kernel object of that kind."""
    return not _named("kcmp", first, second, kind, index, other)


def file_order(pid: int, fd: int, other: int) -> int:
    """As `cmp`, in an order of the kernel's. 0 if they are copies of one descriptor."""
    return (0, -1, 1)[_named("kcmp", pid, pid, 0, fd, other)]


def timerfd_settime(fd: int, flags: int, value_ns: int, interval_ns: int) -> None:
    times = struct.pack("4l", *divmod(interval_ns, 10**9), *divmod(value_ns, 10**9))
    _named("timerfd_settime", fd, flags, times, None)


def open_at(folder: int, path: str, flags: int, resolve: int) -> int:
    how = struct.pack("=3Q", flags | os.O_CLOEXEC, 0, resolve)
    while True:
        with suppress(BlockingIOError):  # a rename elsewhere raced with a ".."
            return call("openat2", folder, path, how, len(how))


def handle_of(fd: int) -> bytes:
    """A `struct file_handle`. Unlike an inode's number, it is not given to the next new file."""
    room = _HANDLE_HEADER.size + _LONGEST_HANDLE
    handle = ctypes.create_string_buffer(_HANDLE_HEADER.pack(_LONGEST_HANDLE, 0), room)
    call("name_to_handle_at", fd, "", handle, ctypes.byref(ctypes.c_int()), _AT_EMPTY_PATH)
    return handle.raw[: _HANDLE_HEADER.size + _HANDLE_HEADER.unpack_from(handle)[0]]


def folder_key(fd: int) -> bytes:
    """A folder as fanotify names it, which holds when it is renamed."""
    return struct.pack("=Q", os.fstatvfs(fd).f_fsid) + handle_of(fd)


def open_handle(mount: int, handle: bytes) -> int:
    return call("open_by_handle_at", mount, handle, os.O_PATH | os.O_CLOEXEC)


def file_system_type(fd: int) -> int:
    call("fstatfs", fd, found := ctypes.create_string_buffer(_STATFS_SIZE))
    return int(struct.unpack_from("L", found)[0])


def rename(folder: int, old: str, new: str, *, replace: bool) -> None:
    call("renameat2", folder, old, folder, new, 0 if replace else _NO_REPLACE)


class Rights(NamedTuple):
    """What the kernel looks at when a thread reaches for a file."""

    uid: int
    gid: int
    groups: Sequence[int]
    capabilities: int


def own_rights() -> Rights:
    low, _, _, high, _, _ = _capability_sets()
    return Rights(os.geteuid(), os.getegid(), tuple(os.getgroups()), low | high << 32)


def assume(rights: Rights) -> None:
    """For this thread alone, which can take its own back: it keeps the capabilities that it is permitted."""
    call("capset", _CAPABILITIES_HEADER, _with_effective(~0))
    groups = struct.pack(f"={len(rights.groups)}I", *rights.groups)
    # The C library's setgroups would change every thread.
    call("setgroups", len(rights.groups), groups)
    for change, number in ((libc.setfsgid, rights.gid), (libc.setfsuid, rights.uid)):
        change(number)
        if change(-1) & 0xFFFFFFFF != number:  # these calls report no error
            raise PermissionError(errno.EPERM, f"cannot act as user {rights.uid}")
    call("capset", _CAPABILITIES_HEADER, _with_effective(rights.capabilities))


def _capability_sets() -> tuple[int, ...]:
    """Effective, permitted and inheritable: first their low halves, then their high ones."""
    sets = ctypes.create_string_buffer(_CAPABILITY_SETS.size)
    call("capget", _CAPABILITIES_HEADER, sets)
    return _CAPABILITY_SETS.unpack(sets.raw)


@cache
def _with_effective(wanted: int) -> bytes:
    sets = list(_capability_sets())
    sets[0], sets[3] = sets[1] & wanted, sets[4] & wanted >> 32
    return _CAPABILITY_SETS.pack(*sets)
