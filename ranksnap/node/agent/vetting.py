"""An imported image comes back with its owner's rights on this node, or not at all.

CRIU gives a process whatever ids and capabilities the image names, and leaves it root's if it names none.
For a checkpoint of this cluster, the kernel gave those. For an imported one, they are only somebody's word.
"""

import os
import pwd
import re
import socket
import stat
import struct
import tarfile
from collections.abc import Iterable, Iterator
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple

from google.protobuf.message import DecodeError

from ranksnap.model.errors import Refused
from ranksnap.model.host import Footprint, Owner
from ranksnap.node.criu.folder import message_types
from ranksnap.node.job_files.archive import Archive
from ranksnap.node.linux.caller import Caller
from ranksnap.node.state.image import Image

_MAGIC, _LENGTH = struct.Struct("=II"), struct.Struct("=I")
_COMMON_MAGIC = 0x54564319
_ZOMBIE = 2
_LONGEST_MESSAGE = 64 << 20
_NEVER_SAVED = re.compile(
    r"(creds|mountpoints|netdev|netns|ifaddr|route6?|rule|ip6?tables|nftables|tmpfs|autofs|binfmt|userns|bpfmap"
    r"|tunfile|reg-files|ext-files|ns-files|inetsk|packetsk|netlinksk|unixsk|fanotify|inotify|vmas)[-.]"
)
"""Namespaces that CRIU would build as root, and its old formats, which would pass by the checks below."""
_PRIVILEGED = {
    "psk": "a packet socket",
    "tunf": "a TUN device",
    "bpf": "a BPF map",
    "ffy": "a fanotify group",
}


class _Rights(NamedTuple):
    uid: int
    gids: frozenset[int]
    container: bool
    capabilities: int = 0
    """The most that a process in a container may come to have."""
    no_new_privileges: bool = False

    def covers(self, uids: Iterable[int], gids: Iterable[int]) -> bool:
        """Root can take any id, in a container too."""
        return not self.uid or (set(uids) <= {self.uid} and set(gids) <= self.gids)


def demand_owner(footprint: Footprint, node: str) -> None:
    """By the manifest alone, before any file is examined with the rights that it names."""
    if footprint.imported and not footprint.container:
        _demand_account(footprint.user, footprint.owner, node)


def vet(tools: Path, image: Image, footprint: Footprint, waiting: Caller | None, node: str) -> None:
    """Before a keeper, tar or CRIU reads the image. `waiting` is the `run` that will take the job over."""
    if not footprint.imported:
        return
    try:
        saved = image.read()
        rights = _rights(footprint, saved.caller, waiting, node)
        Archive(image).read_index()
        if rights.container or rights.uid:
            only_files = footprint.files_only and saved.footprint.files_only
            faults = () if only_files else _faults(message_types(tools), image, rights)
            if fault := next(iter(faults), None):
                raise _refusal(footprint.user, node, fault)
        # The other cluster's cgroups and CPUs are not this job's to ask for.
        image.write(saved.replace(caller=saved.caller.remote()))
    except (ValueError, OSError, DecodeError, struct.error, tarfile.TarError, RecursionError) as error:
        raise _refusal(
            footprint.user, node, f"a part of it cannot be read ({type(error).__name__})"
        ) from None


def _refusal(owner: str, node: str, fault: str) -> Refused:
    return Refused(
        f"the checkpoint was imported for {owner}, and cannot run as {owner} on {node}: {fault}. "
        "Nothing was started. See docs/export.md."
    )


def _demand_account(user: str, ran: Owner | Caller | None, node: str) -> _Rights:
    try:
        account = pwd.getpwnam(user)
    except KeyError:
        raise _refusal(user, node, "there is no such user") from None
    rights = _Rights(account.pw_uid, frozenset(os.getgrouplist(user, account.pw_gid)), container=False)
    if ran and (ran.uid != rights.uid or ran.container):
        was = f"uid {ran.uid}" + (" in a container" if ran.container else "")
        raise _refusal(user, node, f"the job ran as {was}, and {user} is uid {rights.uid}")
    if ran and not rights.covers((), groups := {ran.gid, *ran.groups}):
        lacking = ", ".join(map(str, sorted(groups - rights.gids)[:8]))
        raise _refusal(user, node, f"the job ran in group {lacking}, which {user} is not in")
    return rights


def _rights(footprint: Footprint, saved: Caller, waiting: Caller | None, node: str) -> _Rights:
    if not footprint.container:
        if saved.pod or saved.user_namespace:
            raise _refusal(footprint.user, node, "the job ran in a container")
        return _demand_account(footprint.user, saved, node)
    if not saved.container or saved.user != footprint.user:
        raise _refusal(footprint.user, node, f"the job ran as {saved.user[:80]!r}")
    # Only a rehearsal has no new container to go by, and it lets nothing run.
    now = waiting or saved
    return _Rights(now.uid, frozenset({now.gid, *now.groups}), True, now.capabilities, now.no_new_privileges)


def _faults(types: dict[str, Any], image: Image, rights: _Rights) -> Iterator[str]:
    for file in sorted(image.criu.iterdir()):
        if file.is_dir() or _NEVER_SAVED.match(file.name):
            yield f"it has {file.name[:60]!r}, which ranksnap never saves"
        elif file.name.startswith("core-"):
            yield from _of_threads(_settled(file, types["core_entry"]), rights)
        elif file.name == "files.img":
            yield from _of_descriptors(_settled(file, types["file_entry"]), rights)
        elif file.name == "memfd.img":
            for memfd in _messages(file, types["memfd_inode_entry"]):
                yield from _of_file(stat.S_IFREG | stat.S_IMODE(memfd.mode), memfd.uid, memfd.gid, rights)
        elif file.name.startswith("ghost-file-"):
            ghost = next(_messages(file, types["ghost_file_entry"]), None)
            yield from _of_file(ghost.mode, ghost.uid, ghost.gid, rights) if ghost else ()
    yield from _of_shared_memory(image.shm, rights)


def _messages(file: Path, kind: Any) -> Iterator[Any]:
    with file.open("rb") as stream:
        if _MAGIC.unpack(stream.read(_MAGIC.size))[0] != _COMMON_MAGIC:
            raise ValueError(file.name)
        while head := stream.read(_LENGTH.size):
            if (length := _LENGTH.unpack(head)[0]) > _LONGEST_MESSAGE:
                raise ValueError(file.name)
            yield kind.FromString(stream.read(length))


def _settled(file: Path, kind: Any) -> list[Any]:
    """Written again, so that CRIU's parser cannot find in it what this one did not."""
    messages = list(_messages(file, kind))
    if not all(message.IsInitialized() for message in messages):
        raise ValueError(file.name)
    for message in messages:
        message.DiscardUnknownFields()
    parts = (message.SerializeToString() for message in messages)
    file.write_bytes(file.read_bytes()[: _MAGIC.size] + b"".join(_LENGTH.pack(len(p)) + p for p in parts))
    return messages


def _of_threads(cores: list[Any], rights: _Rights) -> Iterator[str]:
    for core in cores:
        if not core.thread_core.HasField("creds"):
            if core.tc.task_state != _ZOMBIE:
                yield "a thread has no credentials"
            continue
        creds = core.thread_core.creds
        uids = {creds.uid, creds.euid, creds.suid, creds.fsuid}
        gids = {creds.gid, creds.egid, creds.sgid, creds.fsgid, *creds.groups}
        if not rights.covers(uids, ()):
            yield f"a thread has uid {min(uids - {rights.uid})}"
        if not rights.covers((), gids):
            yield f"a thread is in group {min(gids - rights.gids)}"
        held = _mask(creds.cap_prm) | _mask(creds.cap_eff) | _mask(creds.cap_amb)
        latent = _mask(creds.cap_inh) | (_mask(creds.cap_bnd) if rights.container else 0)
        if (held | latent) & ~rights.capabilities or (held and rights.uid):
            yield "a thread has capabilities that its owner lacks"
        if rights.no_new_privileges and not creds.no_new_privs:
            yield "a thread could gain privileges, which its container cannot"


def _mask(words: Iterable[int]) -> int:
    return sum(word << 32 * number for number, word in enumerate(words))


def _of_descriptors(entries: list[Any], rights: _Rights) -> Iterator[str]:
    for entry in entries:
        yield from (f"it holds {what}" for field, what in _PRIVILEGED.items() if entry.HasField(field))
        if entry.HasField("isk") and entry.isk.type not in (socket.SOCK_STREAM, socket.SOCK_DGRAM):
            yield "it holds a raw socket"


def _of_file(mode: int, uid: int, gid: int, rights: _Rights) -> Iterator[str]:
    uids, gids = [uid] if mode & stat.S_ISUID else [], [gid] if mode & stat.S_ISGID else []
    if stat.S_ISCHR(mode) or stat.S_ISBLK(mode):
        yield "it would make a device file"
    elif not stat.S_ISDIR(mode) and not rights.covers(uids, gids):
        yield "it would make a program that runs as another user or group"


def _of_shared_memory(archive: Path, rights: _Rights) -> Iterator[str]:
    links: set[PurePosixPath] = set()
    with tarfile.open(archive, "r:", ignore_zeros=True) as members:
        for member in members:
            for path in map(PurePosixPath, [member.name, *([member.linkname] if member.islnk() else [])]):
                if path.is_absolute() or ".." in path.parts or not links.isdisjoint(path.parents):
                    yield f"its /dev/shm has {str(path)[:60]!r}, which leads outside"
            if member.issym():
                links.add(PurePosixPath(member.name))
            kind = stat.S_IFCHR if member.ischr() or member.isblk() else stat.S_IFDIR * member.isdir()
            yield from _of_file(kind | stat.S_IMODE(member.mode), member.uid, member.gid, rights)
