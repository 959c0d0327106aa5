"""Who called `ranksnap run`. It is read from the kernel, so a caller can claim nothing."""

import fcntl
import os
import pwd
import socket
import struct
from array import array
from pathlib import Path

from ranksnap.model.errors import Refused
from ranksnap.model.record import Record
from ranksnap.node import cgroups
from ranksnap.node.processes import read_status

_SO_PEERGROUPS = 59
_NS_GET_USERNS = 0xB701
_ELSEWHERE = "the caller is in a container or a user namespace, which ranksnap cannot enter."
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
    container: bool = False
    """It has another root folder than the agent. With uid 0, it is still not the node's root."""

    def remote(self) -> "Caller":
        return self.model_copy(update={"pid": None, "cgroups": (), "cpus": ()})

    @property
    def user(self) -> str:
        try:
            return pwd.getpwuid(self.uid).pw_name
        except KeyError:
            return str(self.uid)


def identify(connection: socket.socket) -> Caller:
    credentials = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
    pid, uid, gid = _CREDENTIALS.unpack(credentials)
    status = read_status(pid)
    if not _is_user(pid, uid):
        raise Refused("the agent cannot see the calling process. Run both in the same PID namespace.")
    # CRIU runs as root among the job's mounts, so those must not be the caller's to choose.
    if not all(os.path.samefile(f"/proc/{pid}/{part}", f"/proc/self/{part}") for part in ("ns/user", "root")):
        raise Refused(_ELSEWHERE)
    if not os.path.samefile(f"/proc/{pid}/ns/net", "/proc/self/ns/net"):
        raise Refused("the caller is in another network namespace than the agent. Run both in the node's.")
    groups = connection.getsockopt(socket.SOL_SOCKET, _SO_PEERGROUPS, 4 * _MOST_GROUPS)
    ours = cgroups.folders(os.getpid())
    return Caller(
        pid=pid,
        uid=uid,
        gid=gid,
        groups=tuple(array("I", groups)),
        cgroups=tuple(str(folder) for folder in cgroups.folders(pid) if folder not in ours),
        limits=_limits(pid),
        cpus=tuple(os.sched_getaffinity(pid)),
        nice=os.getpriority(os.PRIO_PROCESS, pid),
        umask=int(status["Umask"], 8),
        no_new_privileges=status["NoNewPrivs"] == "1",
    )


def open_mounts(caller: Caller) -> int:
    """The caller's mount namespace. It is checked once open, since the caller can change it at any time."""
    mounts = os.open(f"/proc/{caller.pid}/ns/mnt", os.O_RDONLY)
    owner = fcntl.ioctl(mounts, _NS_GET_USERNS)
    trusted = os.path.samestat(os.fstat(owner), os.stat("/proc/self/ns/user"))
    os.close(owner)
    if not (
        trusted and _is_user(caller.pid, caller.uid) and os.path.samefile(f"/proc/{caller.pid}/root", "/")
    ):
        os.close(mounts)
        raise Refused(_ELSEWHERE)
    return mounts


def _is_user(pid: int | None, uid: int) -> bool:
    return bool(pid and (status := read_status(pid)) and int(status["Uid"].split()[1]) == uid)


def _limits(pid: int) -> tuple[tuple[int, int], ...]:
    """From /proc, which lists them by number: `prlimit` on another user needs CAP_SYS_RESOURCE."""
    rows = (line[26:].split() for line in Path(f"/proc/{pid}/limits").read_text().splitlines()[1:])
    return tuple((_limit(row[0]), _limit(row[1])) for row in rows)


def _limit(text: str) -> int:
    return -1 if text == "unlimited" else int(text)
