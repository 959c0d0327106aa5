"""Which devices a job can open. None is opened to find out, since that can take a GPU seconds."""

import os
import stat
from collections.abc import Iterable, Mapping
from contextlib import ExitStack, suppress

from ranksnap.node.job_files.root import Found, JobRoot
from ranksnap.node.linux import cgroups


def openable(root: JobRoot, groups: Iterable[str], wanted: Mapping[str, int]) -> list[str]:
    """`groups` are the job's cgroups, and `wanted` has the number of each path's character device."""
    held = {}
    with ExitStack() as stack:
        for path, number in wanted.items():
            with suppress(OSError):
                found = stack.enter_context(root.find(path))
                if _is_device(found, number) and root.permits(found, os.R_OK | os.W_OK):
                    held[f"/proc/{os.getpid()}/fd/{found.fd}"] = path
        return [held[name] for name in cgroups.allowed_devices(groups, list(held))]


def _is_device(found: Found, number: int) -> bool:
    usable = not os.fstatvfs(found.fd).f_flag & os.ST_NODEV
    return usable and stat.S_ISCHR(found.stat.st_mode) and found.stat.st_rdev == number
