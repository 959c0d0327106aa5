"""Sorts a job's descriptors by kind, and judges those that are neither files, pipes nor sockets."""

import ctypes
import os
import re
import select
import socket
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress

from ranksnap.node.criu.dropped import eventfds, timers
from ranksnap.node.job_files.root import Found
from ranksnap.node.keeper.preflight import named, network, pipes, unix
from ranksnap.node.keeper.preflight.look import CLOSE_IT, SEE_LIMITS, Descriptor, Faults, Look, examine
from ranksnap.node.linux import processes, syscalls

_PLAIN = (eventfds.LINK, timers.TIMERFD, "anon_inode:[signalfd]", "anon_inode:[infinibandevent]")
_SAME_FILE, _SAME_TARGET = 0, 7


def faults(look: Look) -> Faults:
    queues = unix.Queues(look)
    yield from queues.faults()
    sockets = set()  # one that many ranks have inherited is judged once
    for held in look.descriptors:
        if held.link not in sockets:
            yield from examine(held.rank, held, _of(look, queues, held))
        if held.link.startswith("socket:"):
            sockets.add(held.link)
    yield from pipes.faults(look)


def _of(look: Look, queues: unix.Queues, held: Descriptor) -> Iterator[str]:
    kind, _, name = held.link.partition(":")
    if held.link.startswith(processes.DMABUF) and not (look.frozen or held.in_flight):
        return  # the verbs library answers for it, and has set it aside by the time of the dump
    if held.link.startswith("/"):
        yield from named.of_descriptor(look, held)
    elif kind == "socket":
        with processes.borrowed_socket(held.pid, held.fd) as sock:
            if sock.family == socket.AF_UNIX:
                yield from unix.faults(look, queues, held, sock)
            else:
                yield from network.faults(look, held, sock)
    elif held.in_flight and held.link in (eventfds.LINK, timers.TIMERFD):
        yield f"has not yet received the {name.strip('[]')} that was sent to it. Receive it, {SEE_LIMITS}"
    elif name == "[eventpoll]":
        yield from _epoll(look, held)
    elif name == "inotify":
        yield from _inotify(look, held)
    elif "pidfd" in held.link:
        if held.flags & os.O_EXCL or int(held.field("Pid")) not in (-1, *look.pids):
            yield f"has a pidfd ({held}) for a thread, or for a process outside the job. {CLOSE_IT}"
    elif name == "[io_uring]":
        yield named.IO_URING
    elif os.path.lexists(jobs := f"/proc/{look.ranks[0].pid}/ns/{kind}"):
        if held.link != os.readlink(jobs):
            yield f"holds a {kind} namespace ({held}) that is not the job's. {CLOSE_IT}"
    elif kind != "pipe" and held.link not in _PLAIN:
        yield f"has a {name.strip('[]') or kind} descriptor, which cannot be saved. {CLOSE_IT}"


def _epoll(look: Look, held: Descriptor) -> Iterator[str]:
    """CRIU adds each file again by its descriptor, in the first process that has the set."""
    seen, own = Counter[int](), [other.fd for other in look.descriptors if other.pid == held.pid]
    for target in map(int, re.findall(r"^tfd:\s*(\d+)", held.text, re.MULTILINE)):
        slot = (ctypes.c_uint32 * 3)(held.fd, target, seen[target])
        seen[target] += 1
        if not any(
            _same(held.pid, held.pid, _SAME_TARGET, fd, ctypes.addressof(slot)) for fd in (target, *own)
        ):
            if not held.in_flight and not _inherited(look, held):
                yield (
                    f"has an epoll set ({held}) with a file that it has closed, or never had (as descriptor "
                    f"{target}). Take files out of the set before closing them, {SEE_LIMITS}"
                )
            return


def _inherited(look: Look, held: Descriptor) -> bool:
    return any(
        _same(other.pid, held.pid, _SAME_FILE, other.fd, held.fd)
        for other in look.descriptors[: look.descriptors.index(held)]
        if other.link == held.link and other.rank.job_pid < held.rank.job_pid
    )


def _same(first: int, second: int, kind: int, index: int, other: int) -> bool:
    with suppress(OSError):  # one of them is closed
        return syscalls.kcmp(first, second, kind, index, other)
    return False


def _inotify(look: Look, held: Descriptor) -> Iterator[str]:
    if held.events() & select.POLLIN:
        yield f"has unread inotify events ({held}), which would be lost. Read them, {SEE_LIMITS}"
    for device, handle in processes.watches(held.pid, held.fd) if not look.frozen else ():
        if not _has_name(look, device, handle):
            yield (
                f"has an inotify watch ({held}) on a file whose name cannot be found, as on overlayfs "
                f"and in /proc. Have the program poll, {SEE_LIMITS}"
            )
            return


def _has_name(look: Look, device: int, handle: bytes) -> bool:
    """The kernel tells only a watched file's handle, which means nothing on another node."""
    for mount in (mount for mount in look.mounts.values() if mount.device == device):
        with (
            suppress(OSError),
            Found(os.open(f"{look.root}{mount.point}", os.O_DIRECTORY | os.O_NOFOLLOW)) as top,
            Found(syscalls.open_handle(top.fd, handle)) as file,
        ):
            if look.is_at(os.readlink(file.name), file.stat) or _is_removed_and_open(look, file.stat):
                return True
    return False


def _is_removed_and_open(look: Look, file: os.stat_result) -> bool:
    """CRIU then watches its own copy."""
    removed = (held for held in look.descriptors if held.link.endswith(processes.DELETED))
    return not file.st_nlink and any(os.path.samestat(os.stat(held.path), file) for held in removed)
