"""The files that a job has open or mapped, which a checkpoint does not save and a restore needs."""

import hashlib
import os
import stat
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path, PurePath

from ranksnap.model.host import OpenFile

_SAMPLE = 4096
_NOT_FILES = ("/dev/", "/proc/", "/sys/")


def describe(root: Path, path: str, mode: int, size: int, flags: int | None) -> OpenFile:
    """`root` is the job's. `flags` are those of its descriptor, and None for a mapping."""
    if stat.S_ISDIR(mode):
        return OpenFile(path=path, size=0, use="folder")
    if flags is None:
        return OpenFile(path=path, size=size, use="mapped")
    if flags & os.O_ACCMODE != os.O_RDONLY:
        return OpenFile(path=path, size=size, use="written")
    return OpenFile(path=path, size=size, use="read", sample=_sample(f"{root}{path}", size))


def merge(files: Iterable[OpenFile]) -> tuple[OpenFile, ...]:
    """One entry for each path. What the job itself writes may change, so that use wins over reading."""
    strictness = ("folder", "read", "written", "mapped")
    ordered = sorted(files, key=lambda file: strictness.index(file.use))
    return tuple({file.path: file for file in ordered if not file.path.startswith(_NOT_FILES)}.values())


def without(files: Iterable[OpenFile], folders: Sequence[str]) -> tuple[OpenFile, ...]:
    return tuple(file for file in files if not any(map(PurePath(file.path).is_relative_to, folders)))


def problems(root: Path, files: Iterable[OpenFile], node: str) -> Iterator[str]:
    for file in files:
        if change := _change(f"{root}{file.path}", file):
            yield f"{file.path} {change} on {node}. Put it back, or start the job with --include for it."


def _change(path: str, file: OpenFile) -> str | None:
    try:
        size = os.stat(path).st_size
    except OSError:
        return "is missing"
    if file.use != "folder" and (size < file.size or (size > file.size and file.use == "mapped")):
        return f"has {size} bytes, not {file.size},"
    if file.sample and file.sample != _sample(path, file.size):
        return "has changed"
    return None


def _sample(path: str, size: int) -> str | None:
    try:
        fd = os.open(path, os.O_RDONLY | os.O_NONBLOCK | os.O_NOFOLLOW)
    except OSError:
        return None
    try:
        if not stat.S_ISREG(os.fstat(fd).st_mode):
            return None
        length = min(size, _SAMPLE)
        return hashlib.sha256(os.pread(fd, length, 0) + os.pread(fd, length, size - length)).hexdigest()
    finally:
        os.close(fd)
