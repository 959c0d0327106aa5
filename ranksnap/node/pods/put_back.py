"""Puts a container's own files back, in a new container of the same image.

Nothing is written into a file that is there: it is removed, and a new one made. So a link that the pod has
put in the way, of either kind, is only replaced.
"""

import errno
import os
import stat
import time
from collections.abc import Sequence
from contextlib import suppress

from ranksnap.model.errors import StepError
from ranksnap.node.job_files.archive import Archive
from ranksnap.node.job_files.description import shown
from ranksnap.node.job_files.root import Found
from ranksnap.node.pods.own_files import OwnFiles, Tree, attributes, joined
from ranksnap.node.pods.saving import EARLY, INDEX, LATE, Entry, Index
from ranksnap.node.state.image import Image


def put_back(own: OwnFiles, image: Image) -> None:
    """The root comes first, since the way to a volume leads through it."""
    index = Index.model_validate_json((image.folder / INDEX).read_bytes())
    left_out = [os.fsdecode(bytes.fromhex(path)) for path in index.left_out]
    for name, entries in index.trees.items():
        with own.tree(name) as tree:
            _PutBack(tree._replace(left_out=left_out), entries, image).run()


class _PutBack:
    def __init__(self, tree: Tree, entries: Sequence[Entry], image: Image) -> None:
        self._tree = tree
        self._entries = entries
        self._listed = {entry.saved.file.name for entry in entries}
        self._archives = {True: Archive(image, EARLY), False: Archive(image, LATE)}

    def run(self) -> None:
        """A folder gets its mode and its time once all that belongs in it is there."""
        folders = [entry for entry in self._entries if stat.S_ISDIR(entry.saved.file.mode or 0)]
        for entries, work in ((self._entries, self._bring), (folders[::-1], self._finish_folder)):
            for entry in entries:
                try:
                    work(entry.saved.file.name, entry)
                except OSError as error:
                    self._explain(entry, error)

    def _explain(self, entry: Entry, error: OSError) -> None:
        file = entry.saved.file
        path = shown(self._tree.name(file.name))
        if error.errno != errno.EXDEV:
            raise StepError(f"cannot put {path} back in the container: {error.strerror}") from None
        if file.size:  # a runtime leaves empty files and folders where it mounts something
            raise StepError(f"cannot put {path} back: this pod has a mount there, and the job's had none")

    def _bring(self, path: str, entry: Entry) -> None:
        kind, present = stat.S_IFMT(entry.saved.file.mode or 0), self._kind_at(path)
        if kind != present or kind not in (stat.S_IFDIR, stat.S_IFIFO):  # another container may have it open
            if present:
                self._remove(path, spare_sockets=False)
            if kind:
                self._make(path, entry, kind)
        elif entry.whole:
            for name in self._names_in(path):
                if (inner := joined(path, name)) not in self._listed:
                    self._remove(inner, spare_sockets=True)
        elif kind == stat.S_IFIFO:
            with self._tree.find(path) as found:
                _describe(found, entry)

    def _kind_at(self, path: str) -> int:
        with suppress(FileNotFoundError), self._tree.find(path) as found:
            return stat.S_IFMT(found.stat.st_mode)
        return 0

    def _names_in(self, path: str) -> list[str]:
        with self._tree.find(path) as found:
            return os.listdir(found.name)

    def _remove(self, path: str, *, spare_sockets: bool) -> None:
        """All of it but mounts, and what is left out. A socket is how another container is reached."""
        found, waiting = [], [path]
        while waiting:
            try:
                kind = 0 if self._tree.leaves_out(path := waiting.pop()) else self._kind_at(path)
            except OSError as error:
                if error.errno != errno.EXDEV:
                    raise
                continue
            if kind and not (spare_sockets and kind == stat.S_IFSOCK):
                found.append((path, kind))
                waiting += (
                    joined(path, name) for name in (self._names_in(path) if kind == stat.S_IFDIR else ())
                )
        for path, kind in reversed(found):
            above, name = os.path.split(path)
            with self._tree.find(above or ".") as folder:
                try:
                    (os.rmdir if kind == stat.S_IFDIR else os.unlink)(name, dir_fd=folder.fd)
                except OSError as error:
                    if error.errno not in (errno.ENOTEMPTY, errno.ENOENT):
                        raise

    def _make(self, path: str, entry: Entry, kind: int) -> None:
        above, name = os.path.split(path)
        with self._tree.find(above or ".") as folder:
            if entry.twin is not None:
                with self._tree.find(self._entries[entry.twin].saved.file.name) as first:
                    os.link(first.name, name, dst_dir_fd=folder.fd)
                return
            flags = os.O_PATH | os.O_NOFOLLOW
            if kind == stat.S_IFDIR:
                os.mkdir(name, 0o700, dir_fd=folder.fd)
                return
            if kind == stat.S_IFLNK:
                os.symlink(bytes.fromhex(entry.saved.target), name, dir_fd=folder.fd)
            elif kind == stat.S_IFIFO:
                os.mkfifo(name, 0o600, dir_fd=folder.fd)
            else:
                flags = os.O_WRONLY | os.O_CREAT | os.O_EXCL
            with Found(os.open(name, flags, 0o600, dir_fd=folder.fd)) as made:
                if stat.S_IFMT(made.stat.st_mode) != kind:
                    raise OSError(errno.EEXIST, "another process has replaced it")
                if kind == stat.S_IFREG:
                    self._archives[entry.early].extract(self._tree.root, entry.saved, made.fd)
                _describe(made, entry)

    def _finish_folder(self, path: str, entry: Entry) -> None:
        with self._tree.find(path) as found:
            if not stat.S_ISDIR(found.stat.st_mode):
                raise OSError(errno.EEXIST, "another process has replaced it")
            _describe(found, entry)


def _describe(found: Found, entry: Entry) -> None:
    """In this order: a new owner clears capabilities and set-user-ID, and an ACL changes the mode."""
    file, now = entry.saved.file, found.stat
    if (now.st_uid, now.st_gid) != (file.uid, entry.saved.gid):
        os.chown(found.name, file.uid or 0, entry.saved.gid)
    wanted = {os.fsdecode(bytes.fromhex(name)): bytes.fromhex(value) for name, value in entry.attributes}
    for name in attributes(found).keys() - wanted.keys():
        os.removexattr(found.name, name)
    for name, value in wanted.items():
        os.setxattr(found.name, name, value)
    if not stat.S_ISLNK(now.st_mode):
        os.chmod(found.name, stat.S_IMODE(file.mode or 0))
    os.utime(found.name, ns=(time.time_ns(), file.modified))
