"""Silences a job's TCP connections, so that both ends of each stay as they were saved."""

import secrets
import socket
import struct
from collections.abc import Iterator, Sequence
from ipaddress import ip_address
from typing import NamedTuple

from ranksnap.model.errors import StepError
from ranksnap.model.host import Endpoint, TcpSocket
from ranksnap.node.linux import nftables as nft

_CRIU_MARK = 0xC114  # on the packets that CRIU sends to a socket while it restores it
_SOURCE_PORT, _DESTINATION_PORT, _FLAGS = 0, 2, 13
_SYN, _ACK = 0x02, 0x10
_PORT_TYPE, _TYPE_BITS = 13, 6
_TCP = nft.meta(nft.PROTOCOL) + nft.equals(bytes([socket.IPPROTO_TCP]))


class _Family(NamedTuple):
    number: int
    source: int
    """Where a packet's source address is. Its destination follows that."""
    size: int
    address_type: int

    @property
    def matches(self) -> bytes:
        return nft.meta(nft.FAMILY) + nft.equals(bytes([self.number]))

    @property
    def flow_type(self) -> int:
        end = self.address_type << _TYPE_BITS | _PORT_TYPE
        return end << 2 * _TYPE_BITS | end

    @property
    def loads_flow(self) -> bytes:
        """As two of `_end`."""
        return (
            nft.payload(nft.NETWORK, self.source, self.size)
            + nft.payload(nft.TRANSPORT, _SOURCE_PORT, 2, at=self.size)
            + nft.payload(nft.NETWORK, self.source + self.size, self.size, at=self.size + 4)
            + nft.payload(nft.TRANSPORT, _DESTINATION_PORT, 2, at=2 * self.size + 4)
        )


_FAMILIES = {4: _Family(socket.AF_INET, 12, 4, 7), 6: _Family(socket.AF_INET6, 8, 16, 8)}


def _end(endpoint: Endpoint) -> bytes:
    return ip_address(endpoint.ip).packed + struct.pack("!Hxx", endpoint.port)


def _no_new_connections(listener: Endpoint) -> bytes:
    address, to = ip_address(listener.ip), b""
    if not address.is_unspecified:
        family = _FAMILIES[address.version]
        destination = nft.payload(nft.NETWORK, family.source + family.size, family.size)
        to = family.matches + destination + nft.equals(address.packed)
    port = nft.payload(nft.TRANSPORT, _DESTINATION_PORT, 2) + nft.equals(struct.pack("!H", listener.port))
    first = (
        nft.payload(nft.TRANSPORT, _FLAGS, 1) + nft.masked(bytes([_SYN | _ACK])) + nft.equals(bytes([_SYN]))
    )
    return to + _TCP + port + first + nft.verdict(nft.DROP)


def _contents(table: nft.Table, sockets: Sequence[TcpSocket]) -> Iterator[bytes]:
    flows: dict[int, set[bytes]] = {4: set(), 6: set()}
    for s in sockets:
        if s.peer:
            local, peer = _end(s.local), _end(s.peer)
            flows[ip_address(s.local.ip).version] |= {local + peer, peer + local}
    rules = [nft.meta(nft.MARK) + nft.equals(struct.pack("=I", _CRIU_MARK)) + nft.verdict(nft.ACCEPT)]
    for version, family in _FAMILIES.items():
        if flows[version]:
            yield from table.set(name := f"flows{version}", family.flow_type, list(flows[version]))
            rules.append(family.matches + _TCP + family.loads_flow + nft.is_in(name) + nft.verdict(nft.DROP))
    listeners = [_no_new_connections(s.local) for s in sockets if not s.peer]
    yield from table.chain("input", nft.INPUT, rules + listeners)
    yield from table.chain("output", nft.OUTPUT, rules)


class NetworkLock:
    def __init__(self) -> None:
        self._table = nft.Table(f"ranksnap_{secrets.token_hex(6)}")
        self._held = False

    def take(self, sockets: Sequence[TcpSocket]) -> None:
        """In place of those that it held, with no moment between."""
        if not sockets:
            self.release()
            return
        old = [self._table.delete()] if self._held else []
        self._commit(*old, self._table.create(), *_contents(self._table, sockets))
        self._held = True

    def release(self) -> None:
        if self._held:
            self._commit(self._table.delete())
            self._held = False

    def _commit(self, *changes: bytes) -> None:
        try:
            self._table.commit(changes)
        except OSError as error:
            raise StepError(f"nftables refused the job's TCP lock: {error.strerror}") from None
