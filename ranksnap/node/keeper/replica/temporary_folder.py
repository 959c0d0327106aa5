"""A replica's own /tmp, or other temporary folder.

It is a plain folder inside the node's, mounted over it. What the node's folder holds of others is mounted
into it entry by entry, as a *window*. So the names at its top are the replica's alone, and all else is live
and has its true rights. An overlay would give neither, and fanotify could not watch it.
"""

import errno
import os
import shutil
import stat
from collections.abc import Collection
from contextlib import ExitStack, suppress

from ranksnap.node.job_files.root import Found, JobRoot
from ranksnap.node.keeper.replica.mounter import Mounter

PREFIX = "ranksnap-replica-"
MOST_WINDOWS = 1000
_PATH = os.O_PATH | os.O_NOFOLLOW


class TemporaryFolder:
    def __init__(self, root: JobRoot, path: str, label: str) -> None:
        """Makes the folder, if the job's user may."""
        self._root = root
        self.path = path
        self._name = PREFIX + label
        self.windows: set[str] = set()
        self.left_out = 0
        self._real = root.find(path)
        with ExitStack() as unless_made:
            unless_made.enter_context(self._real)
            with root.as_user():
                os.mkdir(self._name, 0o700, dir_fd=self._real.fd)
            self._own = root.find(self._name, self._real)
            unless_made.pop_all()
        if self._own.stat.st_uid != root.owner.uid or not stat.S_ISDIR(self._own.stat.st_mode):
            raise OSError(errno.EBUSY, "someone else is changing it")
        # So the user can move a window only where it could have moved what the window shows.
        os.chown(self._own.name, self._real.stat.st_uid, self._real.stat.st_gid)
        os.chmod(self._own.name, stat.S_IMODE(self._real.stat.st_mode))

    def mount(self, mounter: Mounter, own: Collection[str], needed: Collection[str], saved_at: int) -> None:
        """`own` and `needed` are names at its top: those that the job must have to itself, or must find."""
        mounter.show(self._own, self._real)
        entries = [
            (name, found)
            for name, found in self._entries()
            if name not in own and (name in needed or not self._is_of_kin(name, found, saved_at))
        ]
        entries.sort(key=lambda entry: (entry[0] not in needed, -entry[1].st_mtime_ns))
        self.left_out = max(0, len(entries) - MOST_WINDOWS)
        with self._root.find(self.path) as top:
            for name, _ in entries[:MOST_WINDOWS]:
                passed_over = FileNotFoundError if name in needed else OSError
                with suppress(passed_over), Found(os.open(name, _PATH, dir_fd=self._real.fd)) as entry:
                    self._show(mounter, top, name, entry)

    def _entries(self) -> list[tuple[str, os.stat_result]]:
        found = []
        with self._root.as_user(), suppress(PermissionError):
            for name in os.listdir(self._real.name):
                with suppress(OSError):
                    found.append((name, os.lstat(name, dir_fd=self._real.fd)))
        return found

    def _is_of_kin(self, name: str, found: os.stat_result, saved_at: int) -> bool:
        """The original may have written it since the checkpoint, and the replica may go on to do the same."""
        is_later = found.st_uid == self._root.owner.uid and found.st_ctime_ns > saved_at
        return name.startswith(PREFIX) or (is_later and not stat.S_ISDIR(found.st_mode))

    def _show(self, mounter: Mounter, top: Found, name: str, entry: Found) -> None:
        if stat.S_ISLNK(entry.stat.st_mode):
            os.symlink(os.readlink(b"", dir_fd=entry.fd), name, dir_fd=top.fd)
            os.chown(name, entry.stat.st_uid, entry.stat.st_gid, dir_fd=top.fd, follow_symlinks=False)
            self.windows.add(name)
            return
        (os.mkdir if stat.S_ISDIR(entry.stat.st_mode) else os.mknod)(name, 0, dir_fd=top.fd)
        self.windows.add(name)
        with Found(os.open(name, _PATH, dir_fd=top.fd)) as place:
            mounter.show(entry, place)

    def leave(self, *, keep_files: bool) -> None:
        """Once the job's processes are gone. No window shows from here, so nothing goes through one."""
        with self._real, self._own:
            for name in self.windows:
                for remove in (os.rmdir, os.unlink):
                    with suppress(OSError):
                        remove(name, dir_fd=self._own.fd)
            if not keep_files:
                with self._root.as_user():
                    shutil.rmtree(".", ignore_errors=True, dir_fd=self._own.fd)
            with suppress(OSError):
                os.rmdir(self._name, dir_fd=self._real.fd)
