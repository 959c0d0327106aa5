"""A root folder for a job whose user has chosen its mounts, as in a user namespace.

From outside, that user can rename a mount point and put a link in its place. But the keeper and CRIU reach
the job's /proc and /dev/shm by name, as root. So the job gets a frame: a root folder that the user does not
own, on which each entry of the container's root is mounted. Standard library only.
"""

import errno
import os
import stat
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from ranksnap.node.linux import mounts, syscalls
from ranksnap.node.linux.syscalls import closing

_NO_ONE = 2**32 - 2
_MOST_ENTRIES = 4096
_NEW_TERMINAL = os.makedev(5, 2)
_PATH = os.O_PATH | os.O_NOFOLLOW


class Frame:
    def __init__(self, uid: int, gid: int, groups: Sequence[int]) -> None:
        """Called among the node's mounts."""
        self._user = syscalls.Rights(uid, gid, groups, 0)
        self._owner = 0 if uid else _NO_ONE
        self._nodes_dev, self._nodes_shm = os.stat("/dev"), os.stat("/dev/shm").st_dev

    def enter(self, proc: int) -> None:
        """Called in a private copy of the caller's mounts. /proc and /dev/shm are left to be mounted."""
        with closing(os.open("/", _PATH)) as old, closing(self._build(old, old, ("proc", "dev"))) as top:
            os.fchdir(top)
            with closing(os.open("dev", _PATH)) as place, closing(self._open(old, "dev")) as dev:
                syscalls.bind(dev, place)
                if not self._is_nodes_dev(dev, proc):
                    syscalls.detach("dev")
                    os.close(self._build(dev, place, ("shm",)))
        syscalls.call("pivot_root", ".", ".", doing="pivot_root")
        syscalls.detach(".")
        os.chdir("/")

    def _is_nodes_dev(self, dev: int, proc: int) -> bool:
        """Then it needs no frame, and shows devices that are added later."""
        on_shm = {(m.device, m.root) for m in mounts.table("self", proc) if m.point == "/dev/shm"}
        is_nodes = os.path.samestat(os.fstat(dev), self._nodes_dev) and on_shm <= {(self._nodes_shm, "/")}
        return is_nodes and not self._owner

    def _build(self, source: int, place: int, own: Sequence[str]) -> int:
        """Mounts a copy of that folder at `place`. `own` become empty folders that the user cannot move."""
        with self._as_user():
            writable = os.access(".", os.W_OK, dir_fd=source, effective_ids=True)
            with closing(os.open(".", os.O_DIRECTORY, dir_fd=source)) as fd, os.scandir(fd) as listing:
                entries = [
                    (
                        e.name,
                        e.is_symlink() and os.readlink(e.name, dir_fd=fd),
                        e.is_dir(follow_symlinks=False),
                    )
                    for e, _ in zip(listing, range(_MOST_ENTRIES + 1), strict=False)
                ]
        if len(entries) > _MOST_ENTRIES:
            raise OSError(errno.E2BIG, f"the container's / or /dev has more than {_MOST_ENTRIES} entries")
        top = syscalls.mount_nowhere("tmpfs", mode="1777" if writable else "755", uid=str(self._owner))
        syscalls.attach(top, place)
        for name in own:
            os.mkdir(name, dir_fd=top)
            os.chown(name, self._owner, -1, dir_fd=top)
        for name, link, is_folder in (entry for entry in entries if entry[0] not in own):
            if link:
                os.symlink(link, name, dir_fd=top)
                os.chown(name, self._owner, -1, dir_fd=top, follow_symlinks=False)
            else:
                with closing(self._open(source, name)) as entry:
                    _show(entry, top, name, is_folder)
        return top

    def _open(self, folder: int, name: str) -> int:
        with self._as_user():
            return os.open(name, _PATH, dir_fd=folder)

    @contextmanager
    def _as_user(self) -> Iterator[None]:
        """The user may have mounted a folder that it cannot look into."""
        ours = syscalls.own_rights()
        try:
            syscalls.assume(self._user)
            yield
        finally:
            syscalls.assume(ours)


def _show(entry: int, top: int, name: str, is_folder: bool) -> None:
    if name == "ptmx" and (found := os.fstat(entry)).st_rdev == _NEW_TERMINAL and stat.S_ISCHR(found.st_mode):
        # The kernel looks for `pts` beside it, which it cannot through a mount.
        os.mknod(name, stat.S_IFCHR, _NEW_TERMINAL, dir_fd=top)
        os.chmod(name, 0o666, dir_fd=top)
        return
    if is_folder:
        os.mkdir(name, dir_fd=top)
    else:
        os.mknod(name, dir_fd=top)
    with closing(os.open(name, _PATH, dir_fd=top)) as place:
        syscalls.bind(entry, place)
