"""Reads what a CRIU image says of files and sockets, and edits it for the node that restores it."""

import socket
import struct
from collections.abc import Collection, Mapping
from ipaddress import ip_address
from pathlib import Path
from typing import Any

from ranksnap.model.host import Endpoint, TcpSocket
from ranksnap.model.relocation import View
from ranksnap.model.whereabouts import Port, Protocol
from ranksnap.node.criu import dropped
from ranksnap.node.criu.folder import CriuFolder
from ranksnap.node.linux import tcp

_SHUT_BOTH = 3
_PROTOCOLS: dict[int, Protocol] = {socket.IPPROTO_TCP: "tcp", socket.IPPROTO_UDP: "udp"}


class CriuImages(CriuFolder):
    repair: dropped.Repairs
    """For after `prepare` and CRIU's restore."""

    def sockets(self) -> tuple[TcpSocket, ...]:
        return tuple(filter(None, map(_tcp_socket, self.of_kind("isk"))))

    def bound(self) -> set[Port]:
        """The ports that must be free. A TCP connection is restored beside whatever else has its port."""
        found = ((_PROTOCOLS.get(entry.proto), entry) for entry in self.of_kind("isk") if entry.src_port)
        return {(kind, e.src_port) for kind, e in found if kind == "udp" or (kind and not e.dst_port)}

    def prepare(
        self, addresses: Mapping[str, str], outside: Collection[TcpSocket], root: Path | None = None
    ) -> None:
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
        self.repair = dropped.edit(self, root)
        self.write("files.img", self.files)

    def carry(self, view: View) -> None:
        """After a `prepare` that moved nothing: takes both ends of each socket to where they now belong."""
        for entry in self.of_kind("isk"):
            entry.src_port = _carry(view, entry.proto, entry.src_addr, entry.src_port, remote=False)
            entry.dst_port = _carry(view, entry.proto, entry.dst_addr, entry.dst_port, remote=True)
        self.write("files.img", self.files)


def _carry(view: View, number: int, words: Any, port: int, *, remote: bool) -> int:
    """Edits the address, and returns the port. Only TCP and UDP have ports that can have been swapped."""
    if not words:
        return port
    protocol = _PROTOCOLS.get(number)
    old = Endpoint(ip=tcp.ip_of(words), port=port if protocol else 0)
    new = view.carry(protocol or "tcp", old, remote=remote)
    _move(words, {old.ip: new.ip})
    return new.port if protocol else port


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
