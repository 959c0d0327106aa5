"""Who called `ranksnap run`. It is read from the kernel, so a caller can claim nothing."""

import errno
import fcntl
import os
import pwd
import socket
import struct
from array import array
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from ranksnap.model.errors import Refused
from ranksnap.model.pod import CONTAINER, Pod
from ranksnap.model.record import Record
from ranksnap.node.linux import cgroups
from ranksnap.node.linux.processes import ends_within, read, read_status, stat_fields
from ranksnap.node.linux.syscalls import closing

_SO_PEERGROUPS, _SO_PEERPIDFD = 59, 77
_SIOCGSKNS = 0x894C
_GONE = "the `ranksnap run` that called has ended."
_NS_GET_USERNS = 0xB701
_ELSEWHERE = "the caller is in a chroot, or among the mounts of a user namespace that it is not in."
_CAP_SYS_PTRACE, _CAP_SYS_ADMIN = 1 << 19, 1 << 21
_CREDENTIALS = struct.Struct("iII")
_MOST_GROUPS = 256  # Python reads at most 1,024 bytes of a socket option


class Caller(Record):
    pid: int | None
    """None for a caller on another node, whose mounts, cgroups and CPUs mean nothing here."""
    uid: int
    gid: int
    groups: tuple[int, ...]
    cgroups: tuple[str, ...]
    """The folders of those that the agent is not in already."""
    limits: tuple[tuple[int, int], ...]
    cpus: tuple[int, ...]
    nice: int
    umask: int
    no_new_privileges: bool
    capabilities: int
    """The most that its programs can come to have, as a mask."""
    container: bool = False
    """It has another root folder than the agent. With uid 0, it is still not the node's root."""
    user_namespace: bool = False
    """It is in one, as under enroot, so its user chooses its mounts and can change them from outside.

    Its ids here are the node's. CRIU cannot restore TCP or choose PIDs in such a namespace, so the job runs
    outside it, as a container's does, with no capability and no way to gain one.
    """
    network: int | None = None
    """The inode of its network namespace, unless that is the node's."""
    pod: Pod | None = None
    """Set once the node's container runtime has vouched for it."""
    born: str | None = None
    """When it started, which tells it from a later process with its pid."""
    oom_score_adj: int | None = None
    """A container's, by which Kubernetes says whose processes go first when memory runs out."""

    def remote(self) -> "Caller":
        return self.replace(pid=None, cgroups=(), cpus=())

    @property
    def is_root(self) -> bool:
        return self.uid == 0 and not self.container

    @property
    def user(self) -> str:
        if self.pod:
            return self.pod.user
        if self.container:
            return f"{CONTAINER}{self.uid}"
        try:
            return pwd.getpwuid(self.uid).pw_name
        except KeyError:
            return str(self.uid)


def identify(connection: socket.socket) -> Caller:
    credentials = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
    pid, uid, gid = _CREDENTIALS.unpack(credentials)
    born, status = _birth(pid), read_status(pid)
    if not _is_user(pid, uid):
        raise Refused("the agent cannot see the calling process. Run both in the same PID namespace.")
    if user_namespace := not _shares(pid, "ns/user"):
        _demand_enterable(pid)
    if container := user_namespace or not _shares(pid, "root"):
        _demand_no_profile(pid)
    ours = cgroups.folders(os.getpid())
    caller = Caller(
        pid=pid,
        uid=uid,
        gid=gid,
        groups=_groups(connection),
        cgroups=tuple(str(folder) for folder in cgroups.folders(pid) if folder not in ours),
        limits=_limits(pid),
        cpus=tuple(os.sched_getaffinity(pid)),
        nice=os.getpriority(os.PRIO_PROCESS, pid),
        umask=int(status["Umask"], 8),
        no_new_privileges=user_namespace or status["NoNewPrivs"] == "1",
        capabilities=0 if user_namespace else _capabilities(status, uid, container),
        container=container,
        user_namespace=user_namespace,
        network=_own_network(pid),
        born=born,
        oom_score_adj=int(read(pid, "oom_score_adj") or 0) if container else None,
    )
    _demand_peer(connection, pid)
    demand_present(caller)
    return caller


def demand_present(caller: Caller) -> None:
    """After a look at its pid. It may have handed its connection on and ended, for another to get the pid."""
    if not caller.pid or caller.born not in (None, _birth(caller.pid)):
        raise Refused(_GONE)


@contextmanager
def opened_part(caller: Caller, part: str) -> Iterator[int]:
    """One of its namespaces, or its root folder."""
    with closing(os.open(f"/proc/{caller.pid}/{part}", os.O_RDONLY)) as fd:
        demand_present(caller)
        if part == "ns/net" and os.fstat(fd).st_ino != caller.network:
            raise Refused("the caller has changed its network namespace since it called.")
        yield fd


def surprise(caller: Caller) -> str | None:
    """What its job will find different, if that matters."""
    inner = read(caller.pid, "uid_map").split()[:1] if caller.pid and caller.user_namespace else []
    if inner in ([], [b"%d" % caller.uid]):
        return None
    return (
        f"the job runs as user {caller.uid}, who owns the container, and not as its user {int(inner[0])}. "
        "Do what needs that user, such as installing packages, before `ranksnap run`."
    )


@contextmanager
def opened_mounts(caller: Caller | None) -> Iterator[list[int]]:
    """The caller's mount namespace and root folder, or nothing where they are this process's own.

    They are checked once open, since the caller can change them at any time.
    """
    if not (caller and caller.pid):
        yield []
        return
    with ExitStack() as stack:

        def kept(fd: int) -> int:
            return stack.enter_context(closing(fd))

        def is_ours(fd: int, part: str) -> bool:
            return os.path.samestat(os.fstat(fd), os.stat(f"/proc/self/{part}"))

        mounts, root = (stack.enter_context(opened_part(caller, part)) for part in ("ns/mnt", "root"))
        if caller.user_namespace and _is_user(caller.pid, caller.uid):
            yield [mounts, root]  # of which init and CRIU trust nothing
            return
        # CRIU runs as root among any others, so those must not be the caller's to choose.
        trusted = is_ours(kept(fcntl.ioctl(mounts, _NS_GET_USERNS)), "ns/user")
        in_chroot = caller.container and is_ours(mounts, "ns/mnt")
        if in_chroot or not (trusted and _is_user(caller.pid, caller.uid)):
            raise Refused(_ELSEWHERE)
        if is_ours(root, "root") == caller.container:
            raise Refused("the caller has changed its root folder since it called.")
        # Entering the namespace that the keeper is in already would only undo its own chroot.
        yield [] if is_ours(mounts, "ns/mnt") else [mounts, root]


def _birth(pid: int) -> str:
    return "".join(stat_fields(pid)[19:20])


def _demand_peer(connection: socket.socket, pid: int) -> None:
    """The process that connected may have ended before the agent looked, and another have its pid."""
    try:
        with closing(connection.getsockopt(socket.SOL_SOCKET, _SO_PEERPIDFD)) as pidfd:
            if ends_within(pidfd, 0):
                raise Refused(_GONE)
    except OSError as error:
        if error.errno != errno.ENOPROTOOPT:
            raise Refused(_GONE) from None
        # Before Linux 6.5. A connection belongs to its maker's network, which a pod has to itself.
        with suppress(PermissionError), closing(fcntl.ioctl(connection, _SIOCGSKNS)) as network:
            if not os.path.samestat(os.fstat(network), os.stat(f"/proc/{pid}/ns/net")):
                raise Refused(_GONE) from None


def _own_network(pid: int) -> int | None:
    if _shares(pid, "ns/net"):
        return None
    with (
        closing(os.open(f"/proc/{pid}/ns/net", os.O_RDONLY)) as network,
        closing(fcntl.ioctl(network, _NS_GET_USERNS)) as owner,
    ):
        # The keeper and CRIU will work in it as root.
        if not os.path.samestat(os.fstat(owner), os.stat("/proc/self/ns/user")):
            raise Refused(
                "the caller's network namespace belongs to a user namespace, whose user could change it at "
                "any time. Run it in the node's network."
            )
        return os.fstat(network).st_ino


def _groups(connection: socket.socket) -> tuple[int, ...]:
    try:
        return tuple(array("I", connection.getsockopt(socket.SOL_SOCKET, _SO_PEERGROUPS, 4 * _MOST_GROUPS)))
    except OSError as error:
        if error.errno != errno.ERANGE:
            raise
        raise Refused(f"the caller is in more than {_MOST_GROUPS} groups. Start the job in fewer.") from None


def _shares(pid: int, part: str) -> bool:
    return os.path.samefile(f"/proc/{pid}/{part}", f"/proc/self/{part}")


def _capabilities(status: dict[str, str], uid: int, container: bool) -> int:
    most = int(status["CapBnd"], 16)
    if uid == 0:
        most &= int(status["CapPrm"], 16)
    # The job's init and CRIU are the node's root, and share its PID namespace.
    return most & ~_CAP_SYS_PTRACE if container and not most & _CAP_SYS_ADMIN else most


def _demand_enterable(pid: int) -> None:
    if read(pid, "uid_map").split()[2:] != [b"1"]:
        raise Refused(
            "the caller's user namespace does not map exactly one user, as enroot's does. "
            "Run the container without one."
        )
    try:
        os.stat(f"/proc/{pid}/root")
    except PermissionError:
        raise Refused(
            "the container's files are on a FUSE mount of its user's, which the agent may not read. "
            "Unpack the image first, as `enroot create` does."
        ) from None


def _demand_no_profile(pid: int) -> None:
    """The job would not be under the container's AppArmor or SELinux profile, and so would gain rights."""
    try:
        ours, theirs = (Path(f"/proc/{who}/attr/current").read_text().strip("\n\0") for who in ("self", pid))
    except OSError:
        return  # the kernel has no such module
    if theirs != ours and not any(free in theirs for free in ("unconfined", ":spc_t:")):
        raise Refused(f"the container has the security profile {theirs}. Run it unconfined.")


def _is_user(pid: int | None, uid: int) -> bool:
    return bool(pid and (status := read_status(pid)) and int(status["Uid"].split()[1]) == uid)


def _limits(pid: int) -> tuple[tuple[int, int], ...]:
    """From /proc, which lists them by number: `prlimit` on another user needs CAP_SYS_RESOURCE."""
    rows = (line[26:].split() for line in Path(f"/proc/{pid}/limits").read_text().splitlines()[1:])
    return tuple((_limit(row[0]), _limit(row[1])) for row in rows)


def _limit(text: str) -> int:
    return -1 if text == "unlimited" else int(text)
