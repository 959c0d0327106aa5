"""The mark by which a temporary file is known for a job's own, after its keeper has gone.

It is an attribute that only root can see or set, and it names the inode, so a copy does not bear it.
It only ever permits what the job's user could do anyway. Standard library only.
"""

import os
from contextlib import suppress
from typing import NamedTuple

_ATTRIBUTE = "trusted.ranksnap"


class Stamp(NamedTuple):
    job: str
    uid: int
    part: str
    """Which of the job's nodes. It stays the same when that part of the job moves."""
    made: bool = True
    """Or else the job found the file there, and wrote to it, or was given this copy of it."""

    def is_of_job(self, other: "Stamp") -> bool:
        return (self.job, self.uid) == (other.job, other.uid)


def read(fd: int) -> Stamp | None:
    with suppress(OSError, ValueError):
        job, uid, part, made, inode = os.getxattr(f"/proc/self/fd/{fd}", _ATTRIBUTE).decode().split()
        if int(inode) == os.fstat(fd).st_ino:
            return Stamp(job, int(uid), part, made == "True")
    return None


def put(fd: int, stamp: Stamp) -> None:
    """A file that has the job's stamp is left as it is, since a new one would change its ctime."""
    if not ((old := read(fd)) and old.is_of_job(stamp) and old.made >= stamp.made):
        replace(fd, stamp)


def replace(fd: int, stamp: Stamp) -> None:
    found = os.fstat(fd)
    if stamp.uid in (0, found.st_uid):
        with suppress(OSError):  # without it, a restore refuses the file rather than replace it
            os.setxattr(
                f"/proc/self/fd/{fd}", _ATTRIBUTE, " ".join(map(str, (*stamp, found.st_ino))).encode()
            )
