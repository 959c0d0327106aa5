"""The part of an image that holds the job's temporary files, and says which others it needs."""

import errno
import os
import shutil
import stat
from collections.abc import Collection, Iterator
from contextlib import ExitStack

from pydantic import Field

from ranksnap.model.host import OpenFile
from ranksnap.model.record import Record
from ranksnap.node.job_files.root import Found, JobRoot
from ranksnap.node.linux.syscalls import closing
from ranksnap.node.state.image import Image

_OWN_FILE_ABOVE = 1 << 20
"""A larger file is kept by itself, so that the store knows it again whatever has changed around it."""
_PIECE = 1 << 20
_SMALL = "small"


class Carried(Record):
    file: OpenFile
    gid: int
    target: str = ""
    """Of a symbolic link, in hexadecimal."""
    data: str = Field(default=_SMALL, pattern=r"^[^/]+$")
    """A file of the archive. Root opens it, and an imported image may name anything."""
    at: int = 0
    extents: tuple[tuple[int, int], ...] = ()
    """The start and length of each stretch between holes. They follow each other in `data`, from `at`."""


class SavedFiles(Record):
    needed: tuple[OpenFile, ...]
    carried: tuple[Carried, ...]
    """Each folder comes before what is in it."""
    folders: tuple[str, ...]
    """The temporary ones. These and `working` are in hexadecimal."""
    working: str
    part: str
    at: int | None = None
    """A moment of the pause, in nanoseconds by the wall clock."""


class Archive(ExitStack):
    def __init__(self, image: Image, name: str = "temporary") -> None:
        super().__init__()
        self._folder = image.folder / name
        self._index = image.folder / "files.json"
        self._small: int | None = None
        self._added: dict[tuple[int, int], Carried] = {}

    def clear(self) -> None:
        shutil.rmtree(self._folder, ignore_errors=True)
        self._index.unlink(missing_ok=True)

    def keep_only(self, data: Collection[str]) -> None:
        for file in self._folder.glob("*"):
            if file.name not in data:
                file.unlink()

    def write_index(self, saved: SavedFiles) -> None:
        self._index.write_text(saved.model_dump_json(exclude_defaults=True))

    def read_index(self) -> SavedFiles | None:
        """None for the image of a keeper that saved no temporary files."""
        return SavedFiles.model_validate_json(self._index.read_bytes()) if self._index.exists() else None

    def add(self, root: JobRoot, file: OpenFile, found: Found) -> Carried:
        now = found.stat
        if stat.S_ISLNK(now.st_mode):
            return Carried(file=file, gid=now.st_gid, target=os.readlink(b"", dir_fd=found.fd).hex())
        if not file.size:
            return Carried(file=file, gid=now.st_gid)
        if twin := self._added.get((now.st_dev, now.st_ino)):
            return twin.replace(file=file)
        with root.reading(found) as source, ExitStack() as stack:
            name = f"{now.st_dev}-{now.st_ino}" if file.size > _OWN_FILE_ABOVE else _SMALL
            if name == _SMALL:
                sink = self._small = self._small or self._create(name, self)
            else:
                sink = self._create(name, stack)
            at = os.lseek(sink, 0, os.SEEK_CUR)
            extents = tuple(
                (start, _copy(source, start, size, sink)) for start, size in _extents(source, file.size)
            )
        entry = Carried(file=file, gid=now.st_gid, data=name, at=at, extents=extents)
        self._added[now.st_dev, now.st_ino] = entry
        return entry

    def extract(self, root: JobRoot, entry: Carried, sink: int) -> None:
        """As the user, whose quota holds."""
        if entry.extents:
            with open(self._folder / entry.data, "rb") as source, root.as_user():
                at = entry.at
                for start, size in entry.extents:
                    os.lseek(sink, start, os.SEEK_SET)
                    at += _copy(source.fileno(), at, size, sink)
        os.ftruncate(sink, entry.file.size)

    def begins(self, entry: Carried, fd: int) -> bool:
        """Whether that file begins with all that was saved."""
        at, done = entry.at, 0
        for start, size in (*entry.extents, (entry.file.size, 0)):
            for piece in _pieces(fd, done, start - done) if _has_data(fd, done, start) else ():
                if piece.strip(b"\0"):
                    return False
            if size:
                with open(self._folder / entry.data, "rb") as source:
                    if any(map(bytes.__ne__, _pieces(source.fileno(), at, size), _pieces(fd, start, size))):
                        return False
            at, done = at + size, start + size
        return True

    def _create(self, name: str, stack: ExitStack) -> int:
        self._folder.mkdir(exist_ok=True)
        flags = os.O_WRONLY | os.O_CREAT | os.O_EXCL
        return stack.enter_context(closing(os.open(self._folder / name, flags, 0o600)))


def copy_start(root: JobRoot, source: int, size: int, sink: int) -> None:
    """That many bytes of a file, with their holes. As the user, whose quota holds."""
    with root.as_user():
        for start, length in _extents(source, size):
            os.lseek(sink, start, os.SEEK_SET)
            _copy(source, start, length, sink)
    os.ftruncate(sink, size)


def _next_data(fd: int, start: int) -> int | None:
    try:
        return os.lseek(fd, start, os.SEEK_DATA)
    except OSError as error:
        if error.errno != errno.ENXIO:
            raise
        return None


def _has_data(fd: int, start: int, end: int) -> bool:
    return start < end and (first := _next_data(fd, start)) is not None and first < end


def _extents(fd: int, size: int) -> Iterator[tuple[int, int]]:
    end = 0
    while end < size and (start := _next_data(fd, end)) is not None and start < size:
        end = min(os.lseek(fd, start, os.SEEK_HOLE), size)
        yield start, end - start


def _pieces(fd: int, start: int, size: int) -> Iterator[bytes]:
    for at in range(start, start + size, _PIECE):
        yield os.pread(fd, min(_PIECE, start + size - at), at)


def _copy(source: int, start: int, size: int, sink: int) -> int:
    """Returns how much there was: someone outside the job may have cut the file short."""
    done = 0
    while done < size and (sent := os.sendfile(sink, source, start + done, size - done)):
        done += sent
    return done
