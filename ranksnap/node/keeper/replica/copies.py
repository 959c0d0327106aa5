"""A replica's own copies of what its original writes. Each lies beside a file, and is mounted on it."""

import errno
import os
import shutil
import stat
from collections.abc import Callable
from contextlib import ExitStack, suppress

from ranksnap.node.job_files.root import Found, JobRoot
from ranksnap.node.keeper.replica.mounter import Mounter

Fill = Callable[[int], None]
"""Writes a file's contents to that descriptor."""


class Copies:
    def __init__(self, root: JobRoot) -> None:
        self._root = root
        self.undo = ExitStack()
        """Removes those that this node has made."""

    def make(self, path: str, mode: int, fill: Fill | None = None) -> None:
        """One that is there is the replica's, from an earlier stay or from a node that shares the folder."""
        root, name = self._root, os.path.basename(path)
        folder = self.undo.enter_context(self.folder(os.path.dirname(path)))
        try:
            made = self._create(folder, name, mode)
        except FileExistsError:
            return
        self.undo.callback(self._remove, folder, name)
        with made:
            if fill:
                fill(made.fd)
            with root.as_user():
                os.chmod(made.name, stat.S_IMODE(mode))

    def mount(self, mounter: Mounter, copy: str, path: str) -> None:
        """The user could make a file in that folder, and so gains no right by hiding another there."""
        root = self._root
        with root.find(copy) as own, root.find(os.path.dirname(path)) as folder:
            if root.owner.uid not in (0, own.stat.st_uid) or stat.S_ISLNK(own.stat.st_mode):
                raise PermissionError(errno.EPERM, f"{copy} is someone else's")
            with suppress(FileExistsError), self._create(folder, os.path.basename(path), own.stat.st_mode):
                pass
            with root.find(path) as place:
                mounter.show(own, place)

    def folder(self, path: str, mode: int = 0o755) -> Found:
        with suppress(FileNotFoundError):
            return self._root.find(path)
        with self.folder(os.path.dirname(path)) as above, self._root.as_user(), suppress(FileExistsError):
            os.mkdir(os.path.basename(path), mode, dir_fd=above.fd)
        return self._root.find(path)

    def _create(self, folder: Found, name: str, mode: int) -> Found:
        with self._root.as_user():
            if stat.S_ISREG(mode):
                return Found(os.open(name, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600, dir_fd=folder.fd))
            if stat.S_ISDIR(mode):
                os.mkdir(name, 0o700, dir_fd=folder.fd)
            else:
                os.mknod(name, stat.S_IFMT(mode) | 0o600, dir_fd=folder.fd)
        return self._root.find(name, folder)

    def _remove(self, folder: Found, name: str) -> None:
        with self._root.as_user(), suppress(OSError):
            shutil.rmtree(name, ignore_errors=True, dir_fd=folder.fd)
            os.unlink(name, dir_fd=folder.fd)
