"""CRIU opens a job's files again by name, as root. The job runs only if its user could have opened them."""

import os
import re
import stat
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from ranksnap.model.errors import StepError
from ranksnap.model.process import Process
from ranksnap.node.job_files.root import JobRoot, owner_of
from ranksnap.node.linux import processes
from ranksnap.node.linux.caller import Caller
from ranksnap.node.linux.processes import DELETED

_IN_PROC = re.compile(r"/proc/\d+\b")
_MEMORY = ("/dev/shm/", "/dev/zero", "/SYSV", "/memfd:", "/[aio]")


def demand_rights(root: Path, ranks: Sequence[Process], owner: Caller, besides: Path | None = None) -> None:
    """Called while the processes are still root's, and CRIU holds them. They lose `besides`, its log."""
    if owner.is_root:
        return
    # A container's root may have opened a file with capabilities that it has since given up.
    user = JobRoot(root, owner_of(owner).replace(capabilities=0 if owner.uid or owner.user_namespace else ~0))
    log = besides and ((found := besides.stat()).st_dev, found.st_ino)
    for path, access, file in dict.fromkeys(held for rank in ranks for held in _held(rank.pid, owner)):
        if file != log and not _may_open(user, path, access, file):
            raise StepError(f"{owner.user} may no longer open {path!r}, which the job holds. Put it back.")


def _may_open(user: JobRoot, path: str, access: int, file: tuple[int, int]) -> bool:
    with suppress(OSError), user.find(path) as found:
        return (found.stat.st_dev, found.stat.st_ino) == file and user.permits(found, access)
    return False


def _held(pid: int, owner: Caller) -> Iterator[tuple[str, int, tuple[int, int]]]:
    descriptors = (f"/proc/{pid}/fd/{fd}" for fd, _ in processes.descriptors(pid))
    mapped = (mapping.link for mapping in processes.mappings(pid, " /") if mapping.name.startswith("/"))
    for link in (cwd := f"/proc/{pid}/cwd", *descriptors, *mapped):
        path, found = os.readlink(link), os.stat(link)
        # What CRIU has made anew: removed files, shared memory, pipes and sockets.
        removed = path.endswith(DELETED) and (path.startswith(_MEMORY) or not found.st_nlink)
        # "/" is the job's root, or CRIU's own detached /proc.
        if removed or path == "/" or not path.startswith("/"):
            continue
        if process := _IN_PROC.match(path):
            if not os.path.lexists(f"/proc/{pid}/root{process[0]}"):
                continue  # its process has ended, so it gives nothing
            path = path.removesuffix(DELETED)  # which those under net/ seem to be, after any look at them
        opened = 0 if link == cwd else os.lstat(link).st_mode
        mode = (os.R_OK if opened & stat.S_IRUSR else 0) | (os.W_OK if opened & stat.S_IWUSR else 0)
        # A removed file has no name to look at, and keeps CRIU's link to it until the restore is over.
        if not (path.endswith(DELETED) and _mode_grants(found, mode, owner)):
            yield path, mode, (found.st_dev, found.st_ino)


def _mode_grants(found: os.stat_result, access: int, owner: Caller) -> bool:
    bits = found.st_mode >> 3 if found.st_gid in (owner.gid, *owner.groups) else found.st_mode
    return found.st_uid == owner.uid or bits & access == access
