"""Reads what a CRIU image says of files and sockets, and edits it for the node that restores it."""

import os
import socket
import stat
import struct
from collections.abc import Collection, Iterator, Mapping
from ipaddress import ip_address
from pathlib import Path
from typing import Any

from ranksnap.model.errors import StepError
from ranksnap.model.host import Endpoint, Footprint, OpenFile, TcpSocket
from ranksnap.node import criu_schema, files, tcp
from ranksnap.node.image import Image

_MAGIC_SIZE = 8
_LENGTH = struct.Struct("=I")
_SHUT_BOTH = 3
_LINKED = 0


class CriuImages:
    def __init__(self, tools: Path, folder: Path) -> None:
        self._tools = tools
        self._folder = folder
        self._path = folder / "files.img"
        self.files = list(self.read("files.img", "file_entry"))

    def sockets(self) -> tuple[TcpSocket, ...]:
        found = (_tcp_socket(entry.isk) for entry in self.files if entry.HasField("isk"))
        return tuple(filter(None, found))

    def open_files(self, root: Path) -> tuple[OpenFile, ...]:
        """Those that a restore opens again by name."""
        descriptors = self.descriptor_ids()
        remaps = list(self.read("remap-fpath.img", "remap_file_path_entry"))
        linked = {remap.orig_id for remap in remaps if remap.remap_type == _LINKED}
        saved = {number for remap in remaps for number in (remap.orig_id, remap.remap_id)}
        found = []
        for file in (entry.reg for entry in self.files if entry.HasField("reg")):
            if file.id in linked and not os.fsdecode(file.name).startswith("/dev/shm/"):
                raise StepError(
                    f"{file.name!r} was removed but lives on under another name, as on NFS, so it is "
                    "neither saved nor found again. Close the file, or see docs/limits.md."
                )
            if file.id in saved or not isinstance(file.name, str):
                continue
            if stat.S_ISDIR(file.mode) or stat.S_ISREG(file.mode):
                flags = file.flags if file.id in descriptors else None
                found.append(files.describe(root, file.name, file.mode, file.size, flags))
        return files.merge(found)

    def prepare(self, addresses: Mapping[str, str], outside: Collection[TcpSocket]) -> None:
        """Moves sockets to their new addresses, closes those that lead outside, and lets logs grow."""
        descriptors = self.descriptor_ids()
        for entry in self.files:
            if entry.HasField("isk"):
                if _tcp_socket(entry.isk) in outside:
                    _disconnect(entry.isk)
                _move(entry.isk.src_addr, addresses)
                _move(entry.isk.dst_addr, addresses)
            elif entry.HasField("reg") and entry.id in descriptors:
                entry.reg.ClearField("size")  # checked with the target, where growth is allowed
        parts = (entry.SerializeToString() for entry in self.files)
        magic = self._path.read_bytes()[:_MAGIC_SIZE]
        self._path.write_bytes(magic + b"".join(_LENGTH.pack(len(part)) + part for part in parts))

    def descriptor_ids(self) -> set[int]:
        """Of the entries in `files` that a process has open, rather than mapped or as its folder."""
        return {entry.id for entry in self.read("fdinfo-*.img", "fdinfo_entry")}

    def read(self, pattern: str, kind: str) -> Iterator[Any]:
        """The messages, all of type `kind`, in the files whose names match."""
        message = criu_schema.message(self._tools, kind)
        for path in sorted(self._folder.glob(pattern)):
            data, at = path.read_bytes(), _MAGIC_SIZE
            while at < len(data):
                (length,) = _LENGTH.unpack_from(data, at)
                at += _LENGTH.size + length
                yield message.FromString(data[at - length : at])


def saved_footprint(tools: Path, image: Image) -> Footprint:
    """What preflight found, with the sockets and files as they were at the dump."""
    if (saved := image.read()).footprint.files_only:
        return saved.footprint
    images = CriuImages(tools, image.criu)
    needed = files.without(images.open_files(saved.root), saved.launch.includes)
    return saved.footprint.model_copy(update={"sockets": images.sockets(), "files": needed})


def _tcp_socket(entry: Any) -> TcpSocket | None:
    if entry.proto != socket.IPPROTO_TCP or not (entry.dst_port or entry.state == tcp.LISTEN):
        return None
    local = Endpoint(ip=tcp.ip_of(entry.src_addr), port=entry.src_port)
    return tcp.describe(local, Endpoint(ip=tcp.ip_of(entry.dst_addr), port=entry.dst_port), entry.state)


def _disconnect(entry: Any) -> None:
    """The job then reads end-of-file from it, and a write fails with EPIPE."""
    entry.state, entry.shutdown = tcp.CLOSE, _SHUT_BOTH
    entry.src_port = entry.dst_port = 0


def _move(words: Any, addresses: Mapping[str, str]) -> None:
    if words and (new := addresses.get(tcp.ip_of(words))):
        packed = ip_address(new).packed
        # Only the last word changes where an IPv4 address is mapped into IPv6.
        words[-len(packed) // 4 :] = struct.unpack(f"={len(packed) // 4}I", packed)
