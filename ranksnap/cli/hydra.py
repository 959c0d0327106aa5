"""The command line of Hydra, which is MPICH's `mpirun`, as far as it decides which nodes take part."""

import os
import shutil
from collections import deque
from collections.abc import Iterator, Sequence
from itertools import groupby
from pathlib import Path
from typing import NamedTuple

from ranksnap.cli import hostfile
from ranksnap.model.errors import BadUsage

_LISTS = ("host", "hosts", "hostlist", "machine", "machines", "machinelist")
_FILES = ("f", "hostfile", "machinefile")
_FLAG_ENDINGS = ("envnone", "envall", "-x", "-auto-cleanup", "-hostname-propagation")
_FLAGS = (
    *("h", "help", "v", "verbose", "debug", "version", "info", "profile", "l", "prepend-rank"),
    *("report-bindings", "print-all-exitcodes", "skip-launch-node"),
)
_UNREAD = ("configfile", "order-nodes", "rankmap", "skip-launch-node")
"""These change which hosts get a rank, in ways that are not followed here."""


class _Host(NamedTuple):
    name: str
    slots: int


def is_the(program: str) -> bool:
    return (found := shutil.which(program)) is not None and Path(found).resolve().name == "mpiexec.hydra"


def hosts(arguments: Sequence[str]) -> list[str]:
    """Those that get a rank. Hydra fills them in order, and starts nothing on the rest."""
    programs = list(_programs(arguments))
    options = {name: value for program in programs for name, value in program.items()}
    named = _named(options)
    if named and (unread := [name for name in _UNREAD if name in options]):
        raise BadUsage(
            f"with -{unread[0]}, ranksnap cannot tell which of the hosts the job will have. "
            "Leave it out, and name the hosts in the order in which they are to be filled."
        )
    if per_host := _count(options.get("ppn")):
        named = [host._replace(slots=per_host) for host in named]
    everywhere = sum(host.slots for host in named)
    ranks = sum(_count(program.get("n") or program.get("np")) or everywhere for program in programs)
    used: list[str] = []
    for host in named:
        if ranks > 0:
            if host.name in used:
                raise BadUsage(
                    f"{host.name} is named twice with other hosts between, and would join the job twice. "
                    f"Name it once, as {host.name}:SLOTS."
                )
            used.append(host.name)
            ranks -= host.slots
    return used


def _programs(arguments: Sequence[str]) -> Iterator[dict[str, str]]:
    """The options before each program. Its own arguments last until a lone colon."""
    words = deque(arguments)
    while words:
        options = {}
        while words and words[0].startswith("-"):
            name, attached, value = words.popleft().lstrip("-").partition("=")
            name = name.lower()
            if words and not (attached or name in _FLAGS or name.endswith(_FLAG_ENDINGS)):
                value = words.popleft()
            if words and name in ("genv", "env") and "=" not in value:
                words.popleft()
            options[name] = value
        while words and words.popleft() != ":":
            pass
        yield options


def _named(options: dict[str, str]) -> list[_Host]:
    file = next((options[name] for name in _FILES if name in options), os.environ.get("HYDRA_HOST_FILE"))
    entries = [entry for name in _LISTS for entry in options.get(name, "").split(",") if entry]
    if file and not entries:
        entries = list(hostfile.entries(Path(file)))
    return [
        _Host(name, sum(_count(entry.partition(":")[2]) or 1 for entry in adjacent))
        for name, adjacent in groupby(entries, lambda entry: entry.partition(":")[0])
    ]


def _count(text: str | None) -> int:
    return int(text) if text and text.isdecimal() else 0
