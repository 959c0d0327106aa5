"""A replica: a job that begins as a copy of another's checkpoint, and must then keep out of its way."""

import os
from collections.abc import Iterable
from typing import Annotated

from pydantic import AfterValidator, Field

from ranksnap.model.includes import Includes
from ranksnap.model.names import short
from ranksnap.model.record import Record

MAX_PORTS = 64
_LONGEST_FILE_NAME = 255
_Port = Annotated[int, Field(ge=1, le=65_535)]


def _distinct(ports: dict[int, int]) -> dict[int, int]:
    numbers = [number for pair in ports.items() for number in set(pair)]
    if twice := next((number for number in numbers if numbers.count(number) > 1), None):
        raise ValueError(f"port {twice} is named twice")
    return ports


Ports = Annotated[dict[_Port, _Port], Field(max_length=MAX_PORTS), AfterValidator(_distinct)]
"""For ports that the job knows, those at which the replica is to be reached."""


class Terms(Record):
    """What a user may choose for a replica."""

    ports: Ports = Field(default_factory=dict)
    shared: Includes = ()
    """The files and folders that it is to write together with the original."""


class Pattern(Terms):
    """`run --from`: what to make a replica of."""

    name: str = Field(max_length=400)
    """Of a checkpoint, or of a job."""


class Source(Record):
    job: str
    checkpoint: str


class Replica(Terms):
    """What a restore is asked for, when it is to make a replica."""

    source: Source
    owner: str

    def __hash__(self) -> int:
        """An attempt is a key, and the ports cannot be hashed."""
        return hash(self.source)


class Apart(Record):
    """How a replica is kept apart on one node. Its checkpoints carry this, so it holds for all its life.

    Paths are in hexadecimal.
    """

    replica: Replica
    name: str
    family: str
    """The job that it descends from, and that is itself no replica."""
    tag: str
    """Tells it from every other replica, also from an earlier one of its name."""
    copies: tuple[str, ...] = ()
    """The paths that lead to its own copy of a file or a folder."""
    sockets: tuple[str, ...] = ()
    """Those that lead to a socket of its own."""
    windows: tuple[str, ...] = ()
    """The node's folders that show in its temporary ones, and that it uses."""

    def copy_of(self, path: str, spare: int = 0) -> str:
        """Beside the original, where the user looks for it, and on the same file system."""
        folder, name = os.path.split(path)
        ending = f".{short(self.name)}.{self.tag}"
        while len(os.fsencode(name + ending)) > _LONGEST_FILE_NAME - spare:
            name = name[:-1]
        return os.path.join(folder, name + ending)

    def behind(self, path: str) -> str:
        """Where the node has what the replica finds at that path."""
        top = next((top for top in from_hex(self.copies) if f"{path}/".startswith(f"{top}/")), None)
        return self.copy_of(top) + path[len(top) :] if top else path

    def socket_for(self, path: str) -> str:
        """A socket's name must be short."""
        return f"{path}.{self.tag}"


def apart_for(replica: Replica | None, job: str, operation: str, saved: Apart | None) -> Apart | None:
    """For a restore. `replica` is what it was asked for, and `saved` is what the checkpoint says."""
    if not replica:
        return saved
    family = saved.family if saved else replica.source.job
    return Apart(replica=replica, name=job, family=family, tag=operation[-8:])


def in_hex(paths: Iterable[str]) -> tuple[str, ...]:
    return tuple(os.fsencode(path).hex() for path in dict.fromkeys(paths))


def from_hex(paths: Iterable[str]) -> list[str]:
    return [os.fsdecode(bytes.fromhex(path)) for path in paths]
