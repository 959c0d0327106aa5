"""Puts a job's temporary files back, with its user's rights.

Two nodes of a job may share a folder and do this at once. So a file is written and stamped under another
name, and gets its own in one step, which fails if that name has been taken meanwhile.
"""

import errno
import os
import secrets
import stat
import time
from contextlib import ExitStack, suppress

from ranksnap.model.errors import StepError
from ranksnap.model.host import OpenFile
from ranksnap.model.wording import first_few
from ranksnap.node.job_files.archive import Archive, Carried, SavedFiles
from ranksnap.node.job_files.check import FileCheck
from ranksnap.node.job_files.description import shown
from ranksnap.node.job_files.homecoming import Homecoming, Plan
from ranksnap.node.job_files.root import Found, is_within
from ranksnap.node.job_files.temporary import WRITING
from ranksnap.node.linux import stamps, syscalls
from ranksnap.node.sandbox.creations import Creations
from ranksnap.node.sandbox.init_protocol import Deed

_MOST_NAMED = 5


class PutBack:
    def __init__(
        self, check: FileCheck, creations: Creations, archive: Archive, saved: SavedFiles, operation: str
    ) -> None:
        self._root = check.root
        self._creations = creations
        self._archive = archive
        self._entries = {entry.file.name: entry for entry in saved.carried}
        self._tops = [os.fsdecode(bytes.fromhex(folder)) for folder in saved.folders]
        self._saved_at = saved.at
        self._aside = f"ranksnap-replaced-{operation}"
        files = [entry.file for entry in saved.carried]
        self.homecoming = Homecoming(check, creations.stamp.job, files, saved.part, self._begins)
        self._placed: dict[object, str] = {}
        """A path of each file, for its other hard links."""
        self._displaced: list[tuple[str, str]] = []
        self._adopted: list[tuple[str, str, Deed]] = []

    def _begins(self, file: OpenFile, fd: int) -> bool:
        return self._archive.begins(self._entries[file.name], fd)

    def run(self) -> list[str]:
        """Returns warnings."""
        with ExitStack() as afterwards:
            for path, entry in self._entries.items():
                try:
                    self._bring(path, entry, afterwards)
                except OSError as error:
                    raise StepError(f"cannot put {entry.file.path} back: {error.strerror}") from None
        self._creations.saved(list(self._entries), self._adopted)
        if not self._displaced:
            return []
        names = first_few([shown(path) for path, _ in self._displaced], _MOST_NAMED)
        kept = ", ".join(dict.fromkeys(shown(folder) for _, folder in self._displaced))
        return [
            f"{names} had changed since the checkpoint, and are back as they were saved. "
            f"The later contents are in {kept}."
        ]

    def _bring(self, path: str, entry: Carried, afterwards: ExitStack) -> None:
        file, (above, name) = entry.file, os.path.split(path)
        with self._folder(above) as folder:
            try:
                plan = self._plan(path, file)
                if plan is Plan.MAKE:
                    self._make(folder, name, entry, replace=False)
            except FileExistsError:
                plan = self._plan(path, file)
            if plan is Plan.REPLACE:
                self._set_aside(folder, path, file)
                self._make(folder, name, entry, replace=True)
            if file.carried == "made" or (file.role in (*WRITING, "closed") and stat.S_ISREG(file.mode or 0)):
                own = file.carried == "made" and (plan is not Plan.LEAVE or file.working)
                with suppress(OSError):  # a file system without handles has no record
                    self._adopted.append(
                        (syscalls.folder_key(folder.fd).hex(), name, "made" if own else "used")
                    )
        if plan is not Plan.LEAVE:
            self._placed.setdefault(_inode(file), path)
            if stat.S_ISDIR(file.mode or 0):
                self._set_mode(path, (file.mode or 0) | stat.S_IRWXU)
                afterwards.callback(self._finish_folder, file, plan)
            elif plan is Plan.KEEP:
                self._set_mode(path, file.mode or 0)
                self._take_over(path, file)

    def _take_over(self, path: str, file: OpenFile) -> None:
        """A namesake that was alike is this part's from now on, or its first owner would take it back."""
        with self._root.find(path) as found:
            if self._is_namesake(file, found):
                stamps.replace(found.fd, self._creations.stamp._replace(made=file.carried == "made"))

    def _is_namesake(self, file: OpenFile, found: Found) -> bool:
        """Whether another of the job's parts left it here, as after a swap."""
        own, stamp = self._creations.stamp, stamps.read(found.fd)
        theirs = stamp is not None and stamp.is_of_job(own) and stamp.part != own.part
        return theirs and found.identity != file.identity

    def _plan(self, path: str, file: OpenFile) -> Plan:
        try:
            found = self._root.find(path)
        except FileNotFoundError:
            return Plan.MAKE
        with found:
            return self.homecoming.plan(file, found)

    def _folder(self, path: str) -> Found:
        """What leads to a temporary folder is not in the image, and is made if it is missing."""
        with suppress(FileNotFoundError):
            return self._root.find(path)
        with self._folder(os.path.dirname(path)) as above, self._root.as_user(), suppress(FileExistsError):
            os.mkdir(os.path.basename(path), 0o755, dir_fd=above.fd)
        return self._root.find(path)

    def _make(self, folder: Found, name: str, entry: Carried, *, replace: bool) -> None:
        draft = f".ranksnap-{secrets.token_hex(8)}"
        try:
            if not self._link_to_twin(folder, draft, entry):
                self._draft(folder, draft, entry)
            with self._root.as_user():
                if replace and stat.S_ISDIR(entry.file.mode or 0):
                    os.unlink(name, dir_fd=folder.fd)
                syscalls.rename(folder.fd, draft, name, replace=replace)
        except OSError:
            with self._root.as_user(), suppress(OSError):
                (os.rmdir if stat.S_ISDIR(entry.file.mode or 0) else os.unlink)(draft, dir_fd=folder.fd)
            raise

    def _link_to_twin(self, folder: Found, draft: str, entry: Carried) -> bool:
        if not (twin := self._placed.get(_inode(entry.file))):
            return False
        with self._root.find(os.path.dirname(twin)) as source, self._root.as_user(), suppress(OSError):
            name = os.path.basename(twin)
            os.link(name, draft, src_dir_fd=source.fd, dst_dir_fd=folder.fd, follow_symlinks=False)
            return True
        return False  # the two are on different mounts here

    def _draft(self, folder: Found, draft: str, entry: Carried) -> None:
        file, kind = entry.file, stat.S_IFMT(entry.file.mode or 0)
        with self._root.as_user():
            if kind == stat.S_IFDIR:
                os.mkdir(draft, 0o700, dir_fd=folder.fd)
            elif kind == stat.S_IFLNK:
                os.symlink(bytes.fromhex(entry.target), draft, dir_fd=folder.fd)
            elif kind != stat.S_IFREG:
                os.mknod(draft, kind | 0o600, dir_fd=folder.fd)
            new = os.O_WRONLY | os.O_CREAT | os.O_EXCL
            flags = new if kind == stat.S_IFREG else os.O_PATH | os.O_NOFOLLOW
            made = Found(os.open(draft, flags, 0o600, dir_fd=folder.fd))
        with made:
            if stat.S_IFMT(made.stat.st_mode) != kind or made.stat.st_uid != self._root.owner.uid:
                raise PermissionError(errno.EPERM, "someone else has changed its folder")
            if kind == stat.S_IFREG:
                self._archive.extract(self._root, entry, made.fd)
            stamps.put(made.fd, self._creations.stamp._replace(made=file.carried == "made"))
            with self._root.as_user():
                for uid, gid in ((-1, entry.gid), (file.uid or 0, -1)):
                    with suppress(PermissionError):  # the copy of another user's file is the job's
                        os.chown(made.name, uid, gid)
                if kind != stat.S_IFLNK:
                    os.chmod(made.name, self._mode(entry, os.fstat(made.fd)))
                os.utime(made.name, ns=(time.time_ns(), file.modified))

    @staticmethod
    def _mode(entry: Carried, now: os.stat_result) -> int:
        mode = entry.file.mode or 0
        if stat.S_ISDIR(mode):
            return stat.S_IMODE(mode) | stat.S_IRWXU
        others = (now.st_uid, now.st_gid) != (entry.file.uid, entry.gid)
        return stat.S_IMODE(mode) & ~(stat.S_ISUID | stat.S_ISGID if others else 0)

    def _set_mode(self, path: str, mode: int) -> None:
        with self._root.find(path) as found, self._root.as_user():
            now = found.stat.st_mode
            if now != mode and stat.S_IFMT(now) == stat.S_IFMT(mode) and not stat.S_ISLNK(now):
                os.chmod(found.name, stat.S_IMODE(mode))

    def _finish_folder(self, file: OpenFile, plan: Plan) -> None:
        """Once all that belongs in it is there."""
        with suppress(OSError):
            if plan is not Plan.KEEP:
                with self._root.find(file.name) as found, self._root.as_user():
                    os.utime(found.name, ns=(time.time_ns(), file.modified))
            self._set_mode(file.name, file.mode or 0)

    def _set_aside(self, folder: Found, path: str, file: OpenFile) -> None:
        """Contents that are newer than the checkpoint exist nowhere else, so they are kept."""
        with self._root.find(path) as found:
            saved = self._saved_at if self._saved_at and self._is_namesake(file, found) else file.modified
            if not stat.S_ISREG(found.stat.st_mode) or found.stat.st_mtime_ns < saved:
                return
        top = max((top for top in self._tops if is_within(path, [top])), key=len)
        with self._root.find(top) as above, self._root.as_user():
            with suppress(FileExistsError):
                os.mkdir(self._aside, 0o700, dir_fd=above.fd)
            with self._root.find(self._aside, above) as aside, suppress(FileExistsError):
                if aside.stat.st_uid != self._root.owner.uid:
                    raise PermissionError(errno.EPERM, f"{self._aside} is someone else's")
                name = os.path.basename(path)
                kept = os.fsencode(f"{found.stat.st_ino}-{name}")[:255]
                os.link(name, kept, src_dir_fd=folder.fd, dst_dir_fd=aside.fd, follow_symlinks=False)
        self._displaced.append((path, os.path.join(top, self._aside)))


def _inode(file: OpenFile) -> object:
    """An identity alone may be repeated on another file system."""
    return file.identity, file.size, file.modified, file.mode
