"""The file in which an MPI job's hosts are listed."""

from collections.abc import Iterator
from pathlib import Path

from ranksnap import text_file

_MOST_BYTES = 4 << 20


def entries(file: Path) -> Iterator[str]:
    """The first word of each line, such as `n1:4`."""
    lines = (line.partition("#")[0].split() for line in text_file.lines(file, "hostfile", _MOST_BYTES))
    return (fields[0] for fields in lines if fields)
