"""The files of one node's image, on that node."""

import errno
import os
import stat
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from ranksnap.model.errors import StepError


class File(NamedTuple):
    name: str
    """Relative to the image's folder."""
    size: int
    path: Path
    identity: tuple[int, int]

    @contextmanager
    def opened(self, flags: int) -> Iterator[int]:
        """The very file that was listed, whatever has been put at its path since."""
        with local_errors(self.path):
            descriptor = os.open(self.path, flags | os.O_NOFOLLOW | os.O_NONBLOCK)
            try:
                if _identity(os.fstat(descriptor)) != self.identity:
                    raise StepError(f"{self.path} was replaced during the transfer")
                yield descriptor
            finally:
                os.close(descriptor)


@contextmanager
def local_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        advice = " Free some room on this node." if error.errno in (errno.ENOSPC, errno.EDQUOT) else ""
        raise StepError(f"cannot use {error.filename or path}: {error.strerror}.{advice}") from error


def survey(root: Path) -> tuple[list[str], list[File]]:
    """An image's folders, parents first, and its files."""
    folders, files = [""], []
    with local_errors(root):
        for folder in folders:
            for entry in sorted(os.listdir(root / folder)):
                name = os.path.join(folder, entry)
                status = (path := root / name).lstat()
                if stat.S_ISDIR(status.st_mode):
                    folders.append(name)
                else:
                    files.append(File(name, _regular(path, status).st_size, path, _identity(status)))
    return folders[1:], files


def make_folders(root: Path, folders: list[str]) -> None:
    with local_errors(root):
        root.mkdir(0o700, parents=True, exist_ok=True)
        for name in folders:
            (root / name).mkdir(0o700, exist_ok=True)
            if (root / name).is_symlink():
                raise StepError(f"{root / name} is a link, where the image has a folder")


def make_file(root: Path, name: str, size: int) -> tuple[File, bool]:
    """Also says whether the file already had contents, which are kept."""
    with local_errors(path := root / name):
        descriptor = os.open(path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW | os.O_NONBLOCK, 0o600)
        try:
            status = _regular(path, os.fstat(descriptor))
            os.fchmod(descriptor, 0o600)
            os.ftruncate(descriptor, size)
        finally:
            os.close(descriptor)
    return File(name, size, path, _identity(status)), status.st_size > 0


def next_data(descriptor: int, offset: int, end: int) -> int:
    """The first offset from this one on that is not in a hole, or `end`."""
    try:
        return min(os.lseek(descriptor, offset, os.SEEK_DATA), end)
    except OSError as error:
        if error.errno == errno.ENXIO and os.fstat(descriptor).st_size >= end:
            return end
        return offset


def read_into(descriptor: int, buffer: memoryview, offset: int) -> None:
    while buffer:
        count = os.preadv(descriptor, [buffer], offset)
        if count == 0:
            raise OSError(errno.EIO, "it shrank during the transfer")
        buffer, offset = buffer[count:], offset + count


def write_all(descriptor: int, data: bytes | memoryview, offset: int) -> None:
    view = memoryview(data)
    while view:
        count = os.pwrite(descriptor, view, offset)
        view, offset = view[count:], offset + count


def _regular(path: Path, status: os.stat_result) -> os.stat_result:
    if not stat.S_ISREG(status.st_mode):
        raise StepError(f"{path} is not a regular file, so it cannot be part of an image")
    return status


def _identity(status: os.stat_result) -> tuple[int, int]:
    return status.st_dev, status.st_ino
