"""The paths that a job holds, and what it does with each: from /proc while it runs, or from its image."""

import mmap
import os
import socket
import stat
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Any

from ranksnap.model.errors import StepError
from ranksnap.model.host import Role
from ranksnap.node.criu.dropped.kernel_files import CGROUPS
from ranksnap.node.criu.folder import OUTSIDE_THE_JOB
from ranksnap.node.criu.images import CriuImages
from ranksnap.node.job_files.check import bound_names
from ranksnap.node.job_files.root import Found, JobRoot
from ranksnap.node.linux import mounts, processes, syscalls, tcp

Held = dict[str, set[Role]]

_NOT_FILES = ("/dev/", "/proc/", CGROUPS)
_LINKED, _SHARED_FILE = 0, 1 << 7  # in CRIU's images


def by_processes(root: JobRoot, pids: Iterable[int]) -> Held:
    names = bound_names()
    return _gathered(pair for pid in pids for pair in _of_process(root, pid, names))


def by_image(root: JobRoot, images: CriuImages) -> Held:
    """All that a restore opens by name."""
    pairs = [(os.fsdecode(file.name), role) for file, role in reopened(images)]
    pairs += [(path, "watched") for path in images.watched()]
    pairs += [pair for entry in images.of_kind("usk") for pair in _of_socket(root, entry)]
    return _gathered(pairs)


def reopened(images: CriuImages) -> Iterator[tuple[Any, Role]]:
    """The image's entries for files that it does not hold itself."""
    descriptors = images.descriptor_ids()
    remaps = images.remaps()
    linked = {remap.orig_id for remap in remaps if remap.remap_type == _LINKED}
    saved = {number for remap in remaps for number in (remap.orig_id, remap.remap_id)}
    areas = (area for memory in images.read("mm-*.img", "mm_entry") for area in memory.vmas)
    shared = {area.shmid for area in areas if area.status & _SHARED_FILE and area.prot & mmap.PROT_WRITE}
    for file in images.of_kind("reg"):
        name = os.fsdecode(file.name)
        if file.id in linked and not name.startswith("/dev/shm/"):
            raise StepError(
                f"{file.name!r} was removed but lives on under another name, as on NFS, so it is "
                "neither saved nor found again. Close the file, or see docs/limits.md."
            )
        if file.id in saved or name.startswith(_NOT_FILES):
            continue
        if stat.S_ISDIR(file.mode):
            yield file, "folder"
        elif file.id in descriptors or stat.S_ISFIFO(file.mode):
            yield file, _opened(file.flags)
        else:
            yield file, "shared" if file.id in shared else "mapped"


def _gathered(pairs: Iterable[tuple[str, Role]]) -> Held:
    held: Held = defaultdict(set)
    for path, role in pairs:
        if path.startswith("/") and not path.startswith(_NOT_FILES):
            held[path].add(role)
    return dict(held)


def _opened(flags: int) -> Role:
    if flags & os.O_PATH:
        return "folder"
    if flags & os.O_ACCMODE == os.O_RDONLY:
        return "read"
    return "written" if flags & (os.O_WRONLY | os.O_APPEND) else "updated"


def _of_socket(root: JobRoot, entry: Any) -> Iterator[tuple[str, Role]]:
    role: Role = "bound"
    if entry.uflags & OUTSIDE_THE_JOB:
        role = "peer"
    elif entry.deleted or (entry.type != socket.SOCK_DGRAM and entry.state == tcp.ESTABLISHED):
        role = "named"
    if name := os.fsdecode(entry.name.partition(b"\0")[0]):
        yield from _socket_paths(root, os.path.join("/", os.fsdecode(entry.name_dir), name), role)


def _socket_paths(root: JobRoot, name: str, role: Role) -> Iterator[tuple[str, Role]]:
    """A socket keeps its name as the program wrote it, links and all, and CRIU binds it by that."""
    if not name.startswith(_NOT_FILES):
        folder, last = os.path.split(name)
        yield (path := os.path.join(root.resolve(folder), last)), role
        if role == "bound" and path != os.path.normpath(name):
            yield name, "named"


def _of_process(root: JobRoot, pid: int, sockets: dict[int, str]) -> Iterator[tuple[str, Role]]:
    try:
        working = os.readlink(f"/proc/{pid}/cwd")
    except (FileNotFoundError, ProcessLookupError):
        return
    pairs: list[tuple[str, Role]] = [(working, "folder"), *_mapped(pid)]
    for fd, link in processes.descriptors(pid):
        if link.startswith("/") and not link.startswith(processes.DMABUF):
            flags = processes.read_fields(pid, f"fdinfo/{fd}").get("flags", "0")
            pairs.append((link, _opened(int(flags, 8))))
        elif link == "anon_inode:inotify":
            pairs += _watched(root, pid, fd)
        elif link.startswith("socket:[") and (name := sockets.get(int(link[8:-1]), "@"))[0] != "@":
            pairs += _socket_paths(root, os.path.join(working, name), "bound")
    yield from (pair for pair in pairs if not pair[0].endswith(processes.DELETED))


def _mapped(pid: int) -> Iterator[tuple[str, Role]]:
    for mapping in processes.mappings(pid, " /"):
        if "\\" in (name := mapping.name):  # which may stand for a line's end
            with suppress(OSError):
                name = os.readlink(mapping.link)
        yield name, "shared" if mapping.rights[1::2] == "ws" else "mapped"


def _watched(root: JobRoot, pid: int, fd: int) -> Iterator[tuple[str, Role]]:
    """A file's handle has a path on some mount of its device."""
    table = mounts.table(pid)
    for device, handle in processes.watches(pid, fd):
        paths = (_path(root, mount.point, handle) for mount in table if mount.device == device)
        if path := next(filter(None, paths), None):
            yield path, "watched"


def _path(root: JobRoot, point: str, handle: bytes) -> str | None:
    with (
        suppress(OSError),
        root.find(point) as top,
        Found(os.open(top.name, os.O_DIRECTORY)) as mount,
        Found(syscalls.open_handle(mount.fd, handle)) as watched,
        root.find(path := root.path_of(watched)) as named,
    ):
        if os.path.samestat(named.stat, watched.stat):
            return path
    return None
