"""Host memory for copies of the GPU's."""

import shutil
from contextlib import suppress
from pathlib import Path

import psutil

from ranksnap.node.linux import cgroups, syscalls

HUGE_PAGE = 2 << 20
_SHARE = 0.8
"""The rest is for the dump, and for the job, which must not be the one to run short."""


def spare(pid: int) -> int:
    """How much a process may take, of what the node and its cgroups have left."""
    rooms = [psutil.virtual_memory().available]
    with suppress(FileNotFoundError, ProcessLookupError):
        if (allowed := cgroups.memory_headroom(pid)) is not None:
            rooms.append(allowed)
    return max(0, int(min(rooms) * _SHARE))


def mount(folder: Path, size: int) -> None:
    """A folder in memory for at most `size` bytes, in huge pages. Does nothing if it is mounted already."""
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    if not folder.is_mount():
        flags = syscalls.MS_NOSUID | syscalls.MS_NODEV | syscalls.MS_NOEXEC
        syscalls.mount("tmpfs", str(folder), flags, f"huge=always,mode=700,size={size + HUGE_PAGE}")


def free(folder: Path) -> None:
    """For a folder that no process depends on. Its memory goes once no file is open or mapped."""
    if folder.is_mount():
        syscalls.detach(str(folder))
    with suppress(FileNotFoundError):
        shutil.rmtree(folder)
