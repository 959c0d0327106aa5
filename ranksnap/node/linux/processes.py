"""A job's processes on this node, as /proc shows them. Any of them may exit while it is being read."""

import os
import re
import select
import signal
import socket
import struct
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from typing import NamedTuple

from ranksnap.model.errors import NotQuiet
from ranksnap.model.process import Process
from ranksnap.node.linux import syscalls

_RANK_VARIABLES = ("RANK", "OMPI_COMM_WORLD_RANK", "PMIX_RANK", "PMI_RANK", "SLURM_PROCID")
DELETED = " (deleted)"
"""What follows the path of a removed file."""
DMABUF = "/dmabuf:"
"""How the link of a dma-buf's descriptor begins. It is no path."""

_WATCH = re.compile(rb"^inotify .*sdev:(\w+) (?:.*fhandle-type:(\w+) f_handle:(\w+))?", re.MULTILINE)
_GONE = (FileNotFoundError, ProcessLookupError)


def read(pid: int, name: str) -> bytes:
    """One of a process's files, which is empty once the process is gone."""
    try:
        with open(f"/proc/{pid}/{name}", "rb", buffering=0) as file:
            return file.readall()
    except _GONE:
        return b""


def read_fields(pid: int, name: str) -> dict[str, str]:
    lines = read(pid, name).decode(errors="replace").split("\n")
    return {key: value.strip() for key, _, value in (line.partition(":") for line in lines) if key}


def read_status(pid: int) -> dict[str, str]:
    return read_fields(pid, "status")


def stat_fields(tid: int) -> list[str]:
    """Those after the name, so the first is the state. There are none once the thread is gone."""
    return read(tid, f"task/{tid}/stat").rpartition(b") ")[2].decode().split()


def environment(pid: int) -> dict[str, str]:
    entries = read(pid, "environ").decode(errors="replace").split("\0")
    return dict(entry.partition("=")[::2] for entry in entries)


def _numbers(pid: int, folder: str) -> list[int]:
    try:
        return [int(name) for name in os.listdir(f"/proc/{pid}/{folder}")]
    except _GONE:
        return []


def threads(pid: int) -> list[int]:
    return _numbers(pid, "task")


def children(pid: int) -> list[int]:
    return [int(child) for tid in threads(pid) for child in read(pid, f"task/{tid}/children").split()]


def descriptors(pid: int) -> Iterator[tuple[int, str]]:
    """Each open descriptor, with what it leads to."""
    for fd in _numbers(pid, "fd"):
        with suppress(*_GONE):
            yield fd, os.readlink(f"/proc/{pid}/fd/{fd}")


def own_descriptors() -> set[int]:
    return {fd for fd, _ in descriptors(os.getpid())}


def borrowed(pid: int, fd: int) -> AbstractContextManager[int]:
    """A descriptor of this process for the same open file, whose flags and offset are the job's too."""
    with syscalls.closing(os.pidfd_open(pid)) as process:
        return syscalls.closing(syscalls.pidfd_getfd(process, fd))


@contextmanager
def borrowed_socket(pid: int, fd: int) -> Iterator[socket.socket]:
    with borrowed(pid, fd) as copy:
        sock = socket.socket(fileno=copy)
        try:
            yield sock
        finally:
            sock.detach()


class Mapping(NamedTuple):
    start: int
    end: int
    rights: str
    offset: int
    device: str
    inode: str
    name: str
    link: str
    """For a file: what leads to it in /proc."""


def mappings(pid: int, having: str) -> Iterator[Mapping]:
    """Those with a name whose line has that text. A rank has thousands, so the others are not parsed."""
    for line in os.fsdecode(read(pid, "maps")).split("\n"):
        if having in line and len(row := line.split(maxsplit=5)) == 6:
            span, rights, offset, device, inode, name = row
            start, end = (int(address, 16) for address in span.split("-"))
            link = f"/proc/{pid}/map_files/{start:x}-{end:x}"
            yield Mapping(start, end, rights, int(offset, 16), device, inode, name, link)


def watches(pid: int, fd: int) -> Iterator[tuple[int, bytes]]:
    """The kernel tells only the device and the handle of each file that an inotify descriptor watches."""
    for device, kind, text in _WATCH.findall(read(pid, f"fdinfo/{fd}")):
        handle = struct.pack("=Ii", len(text) // 2, int(kind or "0", 16)) + bytes.fromhex(text.decode())
        yield os.makedev(*divmod(int(device, 16), 1 << 20)), handle


def socket_inodes(pid: int) -> dict[int, int]:
    """The descriptor of each open socket, by inode."""
    return {int(link[8:-1]): fd for fd, link in descriptors(pid) if link.startswith("socket:[")}


def descendants(pid: int) -> list[int]:
    found = children(pid)
    for parent in found:
        found += children(parent)
    return found


def inner_pid(status: dict[str, str]) -> int:
    return int(status["NSpid"].split()[-1])


def describe(pid: int, node: str) -> Process | None:
    """None for a process that has exited."""
    status = read_status(pid)
    if "VmSize" not in status:
        return None
    variables = environment(pid)
    numbers = (variables.get(name, "") for name in _RANK_VARIABLES)
    rank = next((int(number) for number in numbers if number.isdecimal() and len(number) < 10), None)
    return Process(node=node, pid=pid, job_pid=inner_pid(status), name=status["Name"], rank=rank)


def alive(process: Process) -> bool:
    """A dying process loses its memory well before it is a zombie."""
    return "VmSize" in read_status(process.pid)


def dead(ranks: Iterable[Process]) -> list[Process]:
    return [rank for rank in ranks if not alive(rank)]


def ends_within(pidfd: int, seconds: float | None) -> bool:
    """The process need not be a child. None waits for ever."""
    (poll := select.poll()).register(pidfd, select.POLLIN)
    return bool(poll.poll(None if seconds is None else max(0, seconds) * 1000))


def state(tid: int) -> str:
    """Its letter. A thread that is gone has that of the dead."""
    return next(iter(stat_fields(tid)), "X")


def _at_rest(pid: int) -> bool:
    return all(state(tid) in "TtZX" for tid in threads(pid))


def send_signal(pids: Iterable[int], number: int) -> None:
    for pid in pids:
        with suppress(ProcessLookupError):
            os.kill(pid, number)


def stop_descendants(init: int, node: str, timeout: float, note: Callable[[list[int]], None]) -> None:
    """Stops all that runs below `init`, and gives each process to `note` before it is signalled.

    Parents stop before their children are listed. So none can fork, or reap a child whose number is
    then reused; and one that is in `vfork` is not left waiting for a stopped child. A process that its
    user had stopped is left out, so that it stays stopped afterwards.
    """
    deadline = time.monotonic() + timeout
    seen = {init}
    while level := [child for pid in seen for child in children(pid) if child not in seen]:
        seen.update(level)
        running = [pid for pid in level if not _at_rest(pid)]
        note(running)
        send_signal(running, signal.SIGSTOP)
        while running := [pid for pid in running if not _at_rest(pid)]:
            if time.monotonic() > deadline:
                raise NotQuiet(f"{describe(running[0], node)} did not stop within {timeout:g} s")
            time.sleep(0.001)
