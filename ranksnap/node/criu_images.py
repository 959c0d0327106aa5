"""Reads what a CRIU image says of files and sockets, and edits it for the node that restores it."""

import os
import socket
import stat
import struct
from collections.abc import Collection, Mapping, Sequence
from ipaddress import ip_address
from pathlib import Path
from typing import Any

from ranksnap.model.errors import StepError
from ranksnap.model.host import Endpoint, Footprint, OpenFile, TcpSocket
from ranksnap.model.process import Process
from ranksnap.node import dropped, files, tcp
from ranksnap.node.criu_folder import CriuFolder
from ranksnap.node.image import Image

_SHUT_BOTH = 3
_LINKED = 0


class CriuImages(CriuFolder):
    _repairs: Sequence[dropped.Repair] = ()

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
        """Moves sockets, closes those that lead outside, lets logs grow, and puts back what CRIU drops."""
        descriptors = self.descriptor_ids()
        for entry in self.files:
            if entry.HasField("isk"):
                if _tcp_socket(entry.isk) in outside:
                    _disconnect(entry.isk)
                _move(entry.isk.src_addr, addresses)
                _move(entry.isk.dst_addr, addresses)
            elif entry.HasField("reg") and entry.id in descriptors:
                entry.reg.ClearField("size")  # checked with the target, where growth is allowed
        self._repairs = dropped.edit(self)
        self.write("files.img", self.files)

    def repair(self, ranks: Sequence[Process]) -> None:
        """After `prepare` and CRIU's restore, with the ranks still stopped."""
        pids = {rank.job_pid: rank.pid for rank in ranks}
        for repair in self._repairs:
            repair(pids)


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
