"""Pipes, with or without a name. Both ends must be the job's, unless the other has been closed."""

import os
import select
import stat
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress

from ranksnap.node.job_files.description import shown
from ranksnap.node.keeper.preflight.look import CLOSE_IT, SEE_LIMITS, Descriptor, Faults, Look, examine
from ranksnap.node.linux import processes, syscalls

_MOST_READ = 1024
"""CRIU has room for this many pipes, and as many FIFOs."""
_STREAMS = 3
_SAME_DESCRIPTORS = 2


def faults(look: Look) -> Faults:
    ends = defaultdict[str, list[tuple[Descriptor, int]]](list)
    for held in look.descriptors:
        with suppress(OSError):
            is_fifo = held.link.startswith("/") and stat.S_ISFIFO(os.stat(held.path).st_mode)
            if (is_fifo or held.link.startswith("pipe:")) and not held.flags & os.O_PATH:
                ends[held.link].append((held, held.flags))
    for holders in ends.values():
        yield from examine(holders[0][0].rank, holders[0][0], _of(look, holders))
    for kind in ("pipe:", "/"):
        read = [link for link, all in ends.items() if link.startswith(kind) and _modes(all) != {os.O_WRONLY}]
        if len(read) > _MOST_READ:
            yield look.ranks[-1], f"is in a job that reads over {_MOST_READ} pipes. Close some, {SEE_LIMITS}"


def _modes(holders: list[tuple[Descriptor, int]]) -> set[int]:
    return {flags & os.O_ACCMODE for _, flags in holders}


def _of(look: Look, holders: list[tuple[Descriptor, int]]) -> Iterator[str]:
    first = holders[0][0]
    if any(flags & os.O_DIRECT for _, flags in holders):
        yield f"has a pipe in packet mode ({first}), which cannot be saved. Use a socket pair, {SEE_LIMITS}"
    elif first.rank == look.ranks[0] and first.fd < _STREAMS:
        return  # a restore gives the job new ones
    elif (
        _modes(holders) in ({os.O_RDONLY}, {os.O_WRONLY})
        and not first.events() & (select.POLLHUP | select.POLLERR)
        and _held_outside(look, first.link)
    ):
        name = shown(first.link) if first.link.startswith("/") else first
        yield f"has a pipe ({name}) that leads outside the job. {CLOSE_IT}"


def _held_outside(look: Look, link: str) -> bool:
    """The other end could also be on its way through a socket, or, for a FIFO, not have been opened yet."""
    inside = {os.getpid(), *processes.descendants(look.ranks[0].pid), *look.pids}
    for pid in {int(name) for name in os.listdir("/proc") if name.isdecimal()} - inside:
        with suppress(PermissionError, ProcessLookupError):
            holds = any(found == link for _, found in processes.descriptors(pid))
            # The deputy has all of the keeper's descriptors, its copies of those on their way too.
            if holds and not syscalls.kcmp(os.getpid(), pid, _SAME_DESCRIPTORS):
                return True
    return False
