"""What a job has added to its log since a reader last looked.

A *mark* says how far the reader came: a file's inode, an offset, and a checksum of the file's beginning.
The checksum is there because a log that is started again may get the inode of an earlier one.
"""

import codecs
import os
import zlib
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import BinaryIO, NamedTuple

from ranksnap.node.sandbox.streams import older_part

_SAMPLE = 4096
_LONGEST_CHARACTER = 4


class Tail(NamedTuple):
    data: bytes
    mark: str
    skipped: bool
    """The log no longer reaches back to the mark that was given."""


def read_since(log: Path, mark: str, *, growing: bool) -> Tail:
    """From the beginning if the mark is empty. While it is `growing`, half a character is left for later."""
    with ExitStack() as stack:
        opened: dict[int, BinaryIO] = {}
        for path in (log, older_part(log)):  # in this order, so that none is missed as it is renamed
            with suppress(FileNotFoundError):
                file = stack.enter_context(path.open("rb"))
                opened[os.fstat(file.fileno()).st_ino] = file
        if not (parts := list(opened.values())[::-1]):
            return Tail(b"", mark, skipped=False)
        digits = mark.partition("-")[0]
        offset = int(digits) if digits.isdecimal() else 0
        found = next((place for place, part in enumerate(parts) if _mark(part, offset) == mark), None)
        if found is not None:
            parts = parts[found:]
            parts[0].seek(offset)
        data = b"".join(part.read() for part in parts)
        end = parts[-1].tell()
        held = min(_unfinished(data), end) if growing else 0
        return Tail(data[: len(data) - held], _mark(parts[-1], end - held), bool(mark) and found is None)


def _mark(file: BinaryIO, offset: int) -> str:
    beginning = os.pread(file.fileno(), min(offset, _SAMPLE), 0)
    return f"{offset}-{os.fstat(file.fileno()).st_ino}-{zlib.crc32(beginning):x}"


def _unfinished(data: bytes) -> int:
    decoder = codecs.getincrementaldecoder("utf-8")("replace")
    decoder.decode(data[-_LONGEST_CHARACTER:])
    return len(decoder.getstate()[0])
