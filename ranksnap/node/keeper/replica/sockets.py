"""Other names for a replica's Unix sockets. CRIU would remove the original's, or find them in use."""

import os
import socket
from collections.abc import Callable, Mapping

from ranksnap.model.errors import Refused
from ranksnap.model.replica import Apart
from ranksnap.node.criu.folder import OUTSIDE_THE_JOB, CriuFolder
from ranksnap.node.job_files.description import shown
from ranksnap.node.job_files.root import JobRoot
from ranksnap.node.linux import tcp

_MARK = b"~rs"
_LONGEST_NAME = 108


def ending(apart: Apart) -> bytes:
    return _MARK + apart.tag.encode()


def with_ending(name: bytes, end: bytes) -> bytes:
    """The rule of `native/abstract`, which applies it to the names that the replica uses from now on."""
    if len(name) > len(end) and name[-len(end) :].startswith(_MARK):
        name = name[: -len(end)]
    return name[: _LONGEST_NAME - len(end)] + end


def rename_abstract(images: CriuFolder, apart: Apart) -> None:
    for entry in images.of_kind("usk"):
        if entry.name.startswith(b"\0") and not entry.uflags & OUTSIDE_THE_JOB:
            entry.name = with_ending(entry.name, ending(apart))


def rename_paths(
    images: CriuFolder, root: JobRoot, apart: Apart, earlier: Mapping[str, str], is_own: Callable[[str], bool]
) -> list[str]:
    """Returns the paths that must lead to the new names. `earlier` has those of a replica that was saved."""
    bound = []
    for entry in images.of_kind("usk"):
        name = os.fsdecode(entry.name.partition(b"\0")[0])
        if not name or entry.uflags & OUTSIDE_THE_JOB:
            continue
        folder, last = os.path.split(os.path.join("/", os.fsdecode(entry.name_dir), name))
        if is_own(path := os.path.join(root.resolve(folder), last)):
            continue
        path = earlier.get(path, path)
        own = os.fsencode(os.path.join(os.path.dirname(name), os.path.basename(apart.socket_for(path))))
        if len(own) >= _LONGEST_NAME:
            raise Refused(
                f"the job has bound a socket to {shown(path)}, which is too long for a replica to have its "
                "own beside it. Give the job a shorter path, or one directly in /tmp."
            )
        entry.name = own + b"\0"
        if not entry.deleted and (entry.type == socket.SOCK_DGRAM or entry.state != tcp.ESTABLISHED):
            bound.append(path)
    return bound
