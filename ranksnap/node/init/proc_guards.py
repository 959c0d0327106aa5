"""The mounts with which a container's runtime guards parts of /proc, such as /proc/sys.

A job gets a /proc of its own PID namespace, which would cover them. So they are carried over. A mount that
the user has chosen could mislead CRIU, so in its place that part of the job's own /proc is made read-only.
"""

import os
from pathlib import PurePath

from ranksnap.node.linux import syscalls
from ranksnap.node.linux.mounts import Mount


class ProcGuards:
    def __init__(self, mounts: list[Mount], trusted: bool) -> None:
        """Called while the container's /proc is still uncovered."""
        below = {PurePath(mount.point) for mount in mounts if mount.point.startswith("/proc/")}
        outermost = [str(point) for point in below if not below.intersection(point.parents)]
        self._old = {point: os.open(point, os.O_PATH) for point in outermost if trusted}
        self._read_only = [] if trusted else outermost

    def put_on(self) -> None:
        for point, fd in self._old.items():
            syscalls.mount(f"/proc/self/fd/{fd}", point, syscalls.MS_BIND | syscalls.MS_REC)
        self._read_only = [p for p in self._read_only if os.path.exists(p) and os.path.realpath(p) == p]
        for point in self._read_only:
            with syscalls.closing(os.open(point, os.O_PATH)) as fd:
                syscalls.bind(fd, fd, syscalls.MOUNT_ATTR_RDONLY)

    def take_off(self) -> None:
        """For CRIU, which restores an IPC namespace through /proc/sys."""
        for point in (*self._old, *self._read_only):
            syscalls.detach(point)
