"""The version 2 cgroup on which a job's BPF programs sit."""

import fcntl
import os
import secrets
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from ranksnap.model.errors import StepError
from ranksnap.node.linux import cgroups, mounts
from ranksnap.node.linux.syscalls import closing

_PREFIX = "ranksnap-job-"


class Perch(NamedTuple):
    folder: Path
    fd: int
    """While it is open, `sweep` leaves the folder alone."""

    def leave(self) -> None:
        os.close(self.fd)
        if self.folder.name.startswith(_PREFIX):
            with suppress(OSError):  # the next sweep has another try
                self.folder.rmdir()


def find(groups: Sequence[str]) -> Perch:
    """That one of the job's `groups`, or of ours, since a job reads its limits there.

    The root has no limits, and programs on it would run for every socket of the machine. So in its place
    the job gets a cgroup of its own.
    """
    candidates = (*map(Path, groups), *cgroups.folders(os.getpid()))
    if not (folder := next((each for each in candidates if (each / "cgroup.controllers").exists()), None)):
        raise StepError("it has no cgroup2 file system mounted")
    try:
        if (folder / "cgroup.type").exists():
            return Perch(folder, os.open(folder, os.O_DIRECTORY))
        sweep()
        with closing(_locked(folder, fcntl.LOCK_SH)):
            (own := folder / f"{_PREFIX}{secrets.token_hex(6)}").mkdir()
            return Perch(own, _locked(own, fcntl.LOCK_SH))
    except OSError as error:
        raise StepError(f"the agent cannot use the cgroup {folder}: {error.strerror}") from None


def sweep() -> None:
    """Removes those whose keepers were killed."""
    for root in {Path(mount.point) for mount in mounts.table() if mount.kind == "cgroup2"}:
        with suppress(OSError), closing(_locked(root, fcntl.LOCK_EX | fcntl.LOCK_NB)):
            for folder in root.glob(f"{_PREFIX}*"):
                with suppress(OSError), closing(_locked(folder, fcntl.LOCK_EX | fcntl.LOCK_NB)):
                    folder.rmdir()


def _locked(folder: Path, how: int) -> int:
    with closing(os.open(folder, os.O_DIRECTORY)) as fd:
        fcntl.flock(fd, how)
        return os.dup(fd)
