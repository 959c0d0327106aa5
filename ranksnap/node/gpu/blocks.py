"""The pieces of GPU memory that a node's ranks own, each once, with all who share it."""

import os
import re
import uuid
from collections.abc import Collection, Iterator, Sequence
from functools import cmp_to_key
from pathlib import Path
from typing import Literal, NamedTuple

from ranksnap.model.errors import StepError
from ranksnap.model.process import Process
from ranksnap.model.record import Record
from ranksnap.node.linux import syscalls

_LINE = re.compile(
    r"(\d{1,20}) (device|host|multicast|open) (\d{1,15}) (\w{1,32}) ([-,a-z]+) (\d{1,4}) (\d{1,4})"
)
_PAGE = 2 << 20


class Listed(NamedTuple):
    """What one process says of one of its blocks, or of an exported descriptor that the job has open."""

    process: Process
    fd: int
    name: int
    kind: str
    size: int
    place: str
    flags: frozenset[str]
    wanted: int
    added: int

    @classmethod
    def parse(cls, process: Process, line: str, fd: int) -> "Listed":
        if match := _LINE.fullmatch(line):
            name, kind, size, place, flags, wanted, added = match.groups()
            if not int(size) % _PAGE and re.fullmatch(
                "[0-9a-f]{32}" if kind == "device" else "[0-9]+", place
            ):
                facts = (
                    int(name),
                    kind,
                    int(size),
                    place,
                    frozenset(flags.split(",")),
                    int(wanted),
                    int(added),
                )
                return cls(process, fd, *facts)
        raise StepError(f"{process} answered {line[:80]!r}, which describes no GPU memory")


class Member(NamedTuple):
    job_pid: int
    name: int
    is_open: bool
    """It is no block, but a descriptor of one that the job has open."""
    devices: int
    """How many it has added, to a multicast object."""


class Block(NamedTuple):
    kind: Literal["device", "host", "multicast"]
    size: int
    gpu: str
    """Where it lies. For host memory, the GPU whose holder copies it."""
    numa: int | None
    members: tuple[Member, ...]
    """The first has created it, if any has."""
    renews: bool
    """Its creator needs it to be its own, and not an import."""
    devices: int
    """How many a multicast object waits for."""


class Index(Record):
    """Stored in the image. The files of the GPU `gpus[N]` are `N.map` and `N.pages`."""

    version: Literal[1] = 1
    blocks: tuple[Block, ...] = ()

    @property
    def gpus(self) -> list[str]:
        return sorted({block.gpu for block in self.blocks if block.kind != "multicast"})

    def on(self, gpu: str) -> dict[int, Block]:
        """By their numbers, in the order of that GPU's files."""
        return {
            n: block for n, block in enumerate(self.blocks) if block.gpu == gpu and block.kind != "multicast"
        }

    @property
    def size(self) -> int:
        return sum(block.size for block in self.blocks if block.kind != "multicast")

    def write(self, folder: Path) -> None:
        (folder / "index.json").write_text(self.model_dump_json())

    @classmethod
    def read(cls, folder: Path) -> "Index":
        return cls.model_validate_json((folder / "index.json").read_bytes())


def group(listed: Sequence[Listed]) -> list[list[Listed]]:
    """Those that are the same memory come together, its creator first and open descriptors last."""
    groups = [[item] for item in listed if "private" in item.flags]
    shared = sorted((item for item in listed if "private" not in item.flags), key=cmp_to_key(_compare))
    for place, item in enumerate(shared):
        if not place or _compare(shared[place - 1], item):
            groups.append([])
        groups[-1].append(item)
    for same in groups:
        same.sort(key=lambda item: ("created" not in item.flags, item.kind == "open"))
    # Ranks give their blocks rising names. A steady order lets one checkpoint share chunks with the last.
    return sorted(groups, key=lambda same: (same[0].process.job_pid, same[0].name))


def _compare(one: Listed, other: Listed) -> int:
    return syscalls.file_order(os.getpid(), one.fd, other.fd)


def problems(groups: Sequence[Sequence[Listed]]) -> Iterator[tuple[Process, str]]:
    for same in groups:
        first, flags = same[0], frozenset().union(*(item.flags for item in same))
        if "escaped" in flags:
            yield (
                first.process,
                "has exported GPU memory as a fabric handle, or bound it to memory that is not owned. "
                "NVLink between nodes cannot be carried: start the job with NCCL_MNNVL_ENABLE=0",
            )
        elif "unclaimed" in flags and len(same) == 1:
            yield (
                first.process,
                "has exported GPU memory that no process of the job has imported. Memory that is shared with "
                "a process outside the job cannot be carried. Start that process inside the job",
            )
        elif not any(item.size for item in same):
            yield first.process, "holds shared GPU memory that it has yet to map. Try again once it has"
        elif first.kind == "multicast" and (
            not first.wanted or ("bound" in flags and sum(item.added for item in same) < first.wanted)
        ):
            yield first.process, "uses a multicast object that others have left. Try again once it has too"


def index_of(groups: Sequence[Sequence[Listed]], renewing: Collection[Process], any_gpu: str) -> Index:
    """`renewing` are the processes that may register their memory with a NIC."""
    homes = {same[0].process: same[0].place for same in groups if same[0].kind == "device"}

    def describe(same: Sequence[Listed]) -> Block:
        first, size = same[0], max(item.size for item in same)
        members = tuple(Member(i.process.job_pid, i.name, i.kind == "open", i.added) for i in same)
        if first.kind == "multicast":
            return Block("multicast", size, "", None, members, False, first.wanted)
        if first.kind == "host":
            gpu = _gpu(homes[first.process]) if first.process in homes else any_gpu
            return Block("host", size, gpu, int(first.place), members, False, 0)
        renews = "created" in first.flags and ("special" in first.flags or first.process in renewing)
        return Block("device", size, _gpu(first.place), None, members, renews, 0)

    return Index(blocks=tuple(map(describe, groups)))


def _gpu(digits: str) -> str:
    return f"GPU-{uuid.UUID(digits)}"
