"""What a restore does about each temporary file, given what the target has at its path. It changes nothing.

The job's own file is put back as it was saved, unless it is an output that the job went on writing.
Any other file is left as it is: the job can use it if it is alike, and otherwise the target is refused.
"""

import os
import stat
import time
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import suppress
from enum import Enum, auto

from ranksnap.model.host import OpenFile
from ranksnap.node.job_files import digests
from ranksnap.node.job_files.check import SOCKETS, FileCheck
from ranksnap.node.job_files.description import link_sample, shown
from ranksnap.node.job_files.root import Found
from ranksnap.node.job_files.temporary import is_private
from ranksnap.node.linux import stamps

_MAY_GROW = ("closed", "read", "written")
_STAMP_SECONDS = 1.0
_SHARED_CACHE = "/torchinductor_"
"""All of a user's jobs fill this one folder, and files of one name in it stand for the same thing."""


class Plan(Enum):
    MAKE = auto()
    KEEP = auto()
    """The job's own, which needs at most its mode put back."""
    REPLACE = auto()
    LEAVE = auto()


class Homecoming:
    def __init__(
        self,
        check: FileCheck,
        job: str,
        files: Sequence[OpenFile],
        part: str | None = None,
        begins: Callable[[OpenFile, int], bool] | None = None,
    ) -> None:
        """`part` and `begins` come from the image. Without it, files are compared by their samples."""
        self._check = check
        self._root = check.root
        self._job = job
        self._files = files
        self._part = part
        self._begins = begins
        self._began = time.time()
        self._in_place = False
        """The job's working folder here is the very one that was saved."""
        if working := min((file for file in files if file.working), key=lambda f: len(f.path), default=None):
            with suppress(OSError), self._root.find(working.name) as found:
                self._in_place = found.identity == working.identity

    def examine(self) -> None:
        """Tells the check of all that stands in the way."""
        needed, places = Counter[int](), {}
        for file in self._files:
            try:
                path, found = self._root.nearest(file.name)
                with found:
                    if path == file.name:
                        if self.plan(file, found) is not Plan.REPLACE:
                            continue
                    elif not self._check.may_create_in(found):
                        self._check.refuse(
                            file, f"cannot be made in {shown(path)}", "Make that folder writable."
                        )
                    needed[found.stat.st_dev] += file.size - file.holes
                    places[found.stat.st_dev] = file, os.fstatvfs(found.fd)
            except NotADirectoryError:
                self._check.in_the_way(file)
            except OSError as error:
                self._check.cannot_find(file, error)
        for device, (file, room) in places.items():
            if room.f_blocks and needed[device] > (free := room.f_bavail * room.f_frsize):
                fault = f"and the job's other temporary files need {needed[device] >> 20:,} MiB"
                self._check.refuse(file, f"{fault}, and {free >> 20:,} MiB are free", "Free some room.")

    def plan(self, file: OpenFile, found: Found) -> Plan:
        check, now, made = self._check, found.stat, file.carried == "made"
        same = found.identity == file.identity
        own = (same and made) or self._is_stamped(found) or is_private(self._root, found)
        same_kind = stat.S_IFMT(now.st_mode) == stat.S_IFMT(file.mode or 0)
        if own and same_kind and made and not (stat.S_ISREG(now.st_mode) or stat.S_ISLNK(now.st_mode)):
            return Plan.KEEP
        if (same and not made) or (file.working and (same or self._in_place)):
            check.compare(file, found)
        elif own and not stat.S_ISDIR(now.st_mode):
            stamp = stamps.read(found.fd)
            return self._plan_for_own(file, found, same or bool(stamp and stamp.part == self._part))
        elif same_kind and self._can_stand_in(file, found):
            check.compare(file, found, contents=not self._begins)
        elif self._begins or not self._may_be_the_running_jobs(found):
            check.in_the_way(file)
        return Plan.LEAVE

    def _is_stamped(self, found: Found) -> bool:
        stamp = stamps.read(found.fd)
        return bool(stamp and stamp.is_of_job(stamps.Stamp(self._job, self._root.owner.uid, "")))

    def _may_be_the_running_jobs(self, found: Found) -> bool:
        """A job that still runs may have put it there a moment ago, and its init has yet to stamp it."""
        if self._root.owner.uid not in (0, found.stat.st_uid):
            return False
        deadline = min(found.stat.st_ctime, self._began + _STAMP_SECONDS) + _STAMP_SECONDS
        while not self._is_stamped(found) and os.fstat(found.fd).st_nlink:
            if time.time() > deadline:
                return False
            time.sleep(_STAMP_SECONDS / 20)
        return True

    def _plan_for_own(self, file: OpenFile, found: Found, went_on: bool) -> Plan:
        """`went_on` means that it is this part's, and not a namesake from another node of the job."""
        now = found.stat
        if stat.S_IFMT(now.st_mode) != stat.S_IFMT(file.mode or 0):
            return Plan.REPLACE
        if not (stat.S_ISREG(now.st_mode) or stat.S_ISLNK(now.st_mode)):
            return Plan.KEEP
        if self._is_alike(file, found, may_grow=went_on and file.role in _MAY_GROW):
            return Plan.KEEP
        is_output = went_on and (file.carried == "used" or file.working)
        if is_output and now.st_mtime_ns > file.modified and not is_private(self._root, found):
            self._check.compare(file, found)
            return Plan.LEAVE
        return Plan.REPLACE

    def _can_stand_in(self, file: OpenFile, found: Found) -> bool:
        now, used = found.stat, file.carried == "used"
        if now.st_uid not in (file.uid, self._root.owner.uid) and not (used and now.st_uid == 0):
            return used and stat.S_ISREG(now.st_mode) and self._is_alike(file, found, may_grow=False)
        if (
            stat.S_ISDIR(now.st_mode)
            or file.role in SOCKETS
            or (file.role == "closed" and _SHARED_CACHE in file.path)
        ):
            return True
        if stat.S_ISREG(now.st_mode) or stat.S_ISLNK(now.st_mode):
            return self._is_alike(file, found, may_grow=used and file.role == "read")
        return used or file.role == "closed"

    def _is_alike(self, file: OpenFile, found: Found, *, may_grow: bool) -> bool:
        now = found.stat
        if stat.S_ISLNK(now.st_mode):
            return link_sample(found) == file.sample
        if now.st_size < file.size or (now.st_size > file.size and not may_grow):
            return False
        with suppress(PermissionError), self._root.reading(found) as fd:
            return self._begins(file, fd) if self._begins else digests.of_ends(fd, file.size) == file.sample
        return False
