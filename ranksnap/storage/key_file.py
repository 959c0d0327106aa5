"""The operator's keys: a file with one on each line, the newest last. Errors never quote a line."""

import os
import re
from pathlib import Path

from ranksnap import text_file
from ranksnap.model.errors import BadUsage
from ranksnap.storage._cipher import SECRET, Key

_MOST_BYTES = 1 << 16
_KEY = re.compile(rf"[0-9a-fA-F]{{{2 * SECRET}}}")


def read(file: Path) -> list[Key]:
    keys = []
    for number, line in enumerate(text_file.lines(file, "key file", _MOST_BYTES), 1):
        if text := line.partition("#")[0].strip():
            if not _KEY.fullmatch(text):
                raise BadUsage(
                    f"{file}, line {number}: a key is {2 * SECRET} hexadecimal digits. "
                    "Put the file back from a backup."
                )
            keys.append(Key(bytes.fromhex(text)))
    if not keys:
        raise BadUsage(f"{file} holds no key. Put it back from a backup, or run `ranksnap keys add`.")
    return keys


def add(file: Path) -> str:
    """Appends a new key, and returns its id. No key that the file has is ever written again."""
    key = Key.new()
    try:
        with open(os.open(file, os.O_RDWR | os.O_CREAT | os.O_APPEND, 0o600), "ab+") as stream:
            start = b""
            if stream.tell():
                read(file)
                stream.seek(0)
                if b"\0" in (old := stream.read()):
                    raise BadUsage(f"{file} is not in UTF-8. Save it as UTF-8, and try again.")
                start = b"" if old.endswith(b"\n") else b"\n"
            stream.write(start + f"{key.secret.hex()}  # ranksnap key {key.id}\n".encode())
            stream.flush()
            os.fsync(stream.fileno())
    except OSError as error:
        raise BadUsage(f"cannot write the key file {file}: {error.strerror}.") from None
    return key.id
