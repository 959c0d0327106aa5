"""The files that a job has open or mapped, which a checkpoint does not save and a restore needs."""

import os
import stat
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path, PurePath

from ranksnap.model.host import OpenFile
from ranksnap.node.job_files import digests
from ranksnap.node.job_files.root import JobRoot, owner_named

_NOT_FILES = ("/dev/", "/proc/", "/sys/")


def describe(root: Path, path: str, mode: int, size: int, flags: int | None) -> OpenFile:
    """`root` is the job's. `flags` are those of its descriptor, and None for a mapping."""
    if stat.S_ISDIR(mode):
        return OpenFile(path=path, size=0, use="folder")
    if flags is None:
        return OpenFile(path=path, size=size, use="mapped")
    if flags & os.O_ACCMODE != os.O_RDONLY:
        return OpenFile(path=path, size=size, use="written")
    job = JobRoot(root, owner_named("root"))
    with suppress(OSError), job.find(path) as found, job.reading(found) as fd:
        return OpenFile(path=path, size=size, use="read", sample=digests.of_ends(fd, size))
    return OpenFile(path=path, size=size, use="read")


def merge(files: Iterable[OpenFile]) -> tuple[OpenFile, ...]:
    """One entry for each path. What the job itself writes may change, so that use wins over reading."""
    strictness = ("folder", "read", "written", "mapped")
    ordered = sorted(files, key=lambda file: strictness.index(file.use))
    return tuple({file.path: file for file in ordered if not file.path.startswith(_NOT_FILES)}.values())


def without(files: Iterable[OpenFile], folders: Sequence[str]) -> tuple[OpenFile, ...]:
    return tuple(file for file in files if not any(map(PurePath(file.path).is_relative_to, folders)))
