"""Whether a node has what CRIU will open by name for a job, as the job left it. It changes nothing."""

import errno
import os
import stat
from collections.abc import Iterable, Sequence
from contextlib import suppress
from functools import cached_property
from pathlib import Path

from ranksnap.model.host import OpenFile, Role
from ranksnap.node.job_files import digests
from ranksnap.node.job_files.root import Found, JobRoot
from ranksnap.node.linux import processes

ACCESS: dict[Role, int] = {
    **dict.fromkeys(("watched", "read", "mapped"), os.R_OK),
    **dict.fromkeys(("updated", "shared"), os.R_OK | os.W_OK),
    "written": os.W_OK,
}
"""What the user must be allowed, since CRIU will do as much for the job, as root."""
SOCKETS = ("named", "bound")
_ANY_MODE = ("watched", "peer", "closed")
_MOST_NAMED = 20
_PUT_BACK = "Put it back, or save it with --include."


def bound_names() -> dict[int, str]:
    """Of the node's Unix sockets, by inode, as each was given to `bind`."""
    rows = (line.split(b" ", 6) for line in Path("/proc/thread-self/net/unix").read_bytes().split(b"\n")[1:])
    ends = (row[6].lstrip().partition(b" ") for row in rows if len(row) == 7)
    return {int(inode): os.fsdecode(name) for inode, _, name in ends if name and inode.isdigit()}


class FileCheck:
    def __init__(
        self, root: JobRoot, node: str, leaving: Sequence[int] = (), *, exact_rights: bool = True
    ) -> None:
        """`leaving` are the job's processes, if it still runs here.

        Without `exact_rights`, the job may have had more than `root` has, so a denial proves nothing.
        """
        self.root = root
        self.problems: list[str] = []
        self.warnings: list[str] = []
        self._node = node
        self._leaving = leaving
        self._denials_count = exact_rights and root.owner.uid != 0
        self._to_read: list[tuple[OpenFile, bool]] = []

    def examine(self, files: Iterable[OpenFile], seconds: float | None) -> None:
        """`seconds` bounds the reading of mapped files that may have changed."""
        for file in files:
            try:
                with self.root.find(file.name) as found:
                    self.compare(file, found)
            except OSError as error:
                self.cannot_find(file, error)
        self._read_whole(seconds)

    def summary(self) -> list[str]:
        problems = list(dict.fromkeys(self.problems))
        more = len(problems) - _MOST_NAMED
        return problems[:_MOST_NAMED] + [f"So it is with {more:,} more files on {self._node}."] * (more > 0)

    def refuse(self, file: OpenFile, fault: str, remedy: str = _PUT_BACK) -> None:
        self.problems.append(f"{file.path} {fault} on {self._node}. {remedy}")

    def cannot_find(self, file: OpenFile, error: OSError) -> None:
        if isinstance(error, PermissionError):
            self._denied(file)
        elif error.errno == errno.ELOOP:
            self.refuse(file, f"leads through a link ({error.strerror})", "Put the file itself back.")
        elif error.errno not in (errno.ENOENT, errno.ENOTDIR):
            self.refuse(file, f"cannot be read ({error.strerror})")
        elif file.role == "bound":
            self._demand_room_for_socket(file)
        elif file.role != "named":
            self.refuse(file, "is missing")

    def compare(self, file: OpenFile, found: Found, *, contents: bool = True) -> None:
        now = found.stat
        if file.role in SOCKETS:
            self.compare_socket(file, found)
        elif file.role == "closed":
            pass
        elif stat.S_ISLNK(now.st_mode) and not stat.S_ISLNK(file.mode or 0):
            self.cannot_find(file, OSError(errno.ELOOP, os.strerror(errno.ELOOP)))
        elif not self.root.permits(found, ACCESS.get(file.role, os.F_OK)):
            self._denied(file)
        elif file.mode and file.mode != now.st_mode and file.role not in _ANY_MODE:
            self.refuse(file, f"has the mode {stat.filemode(now.st_mode)}, not {stat.filemode(file.mode)},")
        elif contents and file.use != "folder" and stat.S_ISREG(file.mode or stat.S_IFREG):
            self._compare_contents(file, found)

    def compare_socket(self, file: OpenFile, found: Found) -> None:
        """CRIU removes the socket that has the name, whosever it is."""
        if not stat.S_ISSOCK(found.stat.st_mode):
            if file.role == "bound":
                self.in_the_way(file)
        elif found.identity != file.identity and (
            found.stat.st_uid not in (file.uid, self.root.owner.uid) or file.name in self._sockets_in_use
        ):
            self.in_the_way(file)
        elif file.role == "bound":
            self._demand_room_for_socket(file)

    def in_the_way(self, file: OpenFile) -> None:
        self.refuse(file, "is taken by a file that is not the job's", "Move it away, or choose another node.")

    def may_create_in(self, folder: Found) -> bool:
        writable = not os.fstatvfs(folder.fd).f_flag & os.ST_RDONLY
        return writable and (not self._denials_count or self.root.permits(folder, os.W_OK | os.X_OK))

    @cached_property
    def _sockets_in_use(self) -> set[str]:
        own = {inode for pid in self._leaving for inode in processes.socket_inodes(pid)}
        names = bound_names()
        # A connection that the job has not accepted yet has its listener's name, and no inode.
        return {name for inode, name in names.items() if inode and inode not in own}

    def _denied(self, file: OpenFile) -> None:
        if self._denials_count:
            self.problems.append(
                f"the job's user may no longer open '{file.path}' on {self._node}. Give it back its rights."
            )

    def _demand_room_for_socket(self, file: OpenFile) -> None:
        with suppress(OSError), self.root.find(os.path.dirname(file.name)) as folder:
            if stat.S_ISDIR(folder.stat.st_mode) and self.may_create_in(folder):
                return
        self.refuse(
            file, "is the job's socket, and its folder is missing or not writable", "Make the folder."
        )

    def _compare_contents(self, file: OpenFile, found: Found) -> None:
        size = found.stat.st_size
        if size < file.size or (size > file.size and file.use == "mapped"):
            self.refuse(file, f"has {size} bytes, not {file.size},")
        elif file.use == "mapped":
            self._compare_mapped(file, found)
        elif file.use == "read" and file.sample:
            with self.root.reading(found) as fd:
                if file.sample != digests.of_ends(fd, file.size):
                    self.refuse(file, "has changed")

    def _compare_mapped(self, file: OpenFile, found: Found) -> None:
        """The image holds only the pages that the job changed for itself. The others come from this file."""
        same, now = found.identity == file.identity, found.stat
        if digests.is_untouched(file, found) and file.role != "shared":
            return
        if file.digest:
            self._to_read.append((file, same))
        elif file.spread:
            with self.root.reading(found) as fd:
                alike = file.spread == digests.of_spread(fd, file.size)
            in_doubt = file.size > digests.SPREAD_BYTES and now.st_mtime_ns != file.modified
            if not alike or (in_doubt and same):
                self._differs(file, same)
            elif in_doubt:
                self.warnings.append(
                    f"{file.path} on {self._node} is not the file that the job mapped. The two agree in "
                    "samples, but the checkpoint had no time to read all of the first."
                )

    def _read_whole(self, seconds: float | None) -> None:
        wanted, self._to_read = self._to_read, []
        found = digests.of_whole(self.root, [file for file, _ in wanted], seconds)
        for file, same in wanted:
            if file.name in found:
                if found[file.name] != file.digest:
                    self._differs(file, same)
            elif seconds is None:
                self.refuse(file, "cannot be read, or is being written,")
            else:
                self.warnings.append(
                    f"{file.path} on {self._node} could not be read whole in {seconds:g} s. "
                    "A restore compares it before it starts anything."
                )

    def _differs(self, file: OpenFile, same: bool) -> None:
        if same and file.role == "shared":
            self.warnings.append(
                f"{file.path}, which the job maps and writes, was written after the checkpoint. "
                "The job will find those later contents. To have them put back, use --include."
            )
        else:
            self.refuse(file, "has changed")
