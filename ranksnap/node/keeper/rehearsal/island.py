"""A network for a rehearsal, in which the job's sockets can be bound and connected, and reach nobody.

It has only a loopback link, which takes those of the node's addresses and link names that the image uses.
"""

import os
import socket
import struct
from collections.abc import Sequence
from ipaddress import IPv4Address, IPv6Address, ip_address

import psutil

from ranksnap.model.host import Address
from ranksnap.node.criu.images import CriuImages
from ranksnap.node.linux import netlink, syscalls, tcp

_LOOPBACK = 1
_NEW_LINK, _NEW_ADDRESS, _NEW_ROUTE, _NEW_LINK_PROPERTY = 16, 20, 24, 108
_REQUEST_WITH_ANSWER, _CREATE = 0x5, 0x400
_LINK, _ADDRESS, _ROUTE = struct.Struct("=BxHiII"), struct.Struct("=BBBBi"), struct.Struct("=BBBBBBBBI")
_UP, _NO_DUPLICATE_CHECK = 1, 2
_LOCAL_ADDRESS, _OUTGOING_LINK, _NESTED_PROPERTIES, _OTHER_NAME = 2, 4, 0x8000 | 52, 53
_MAIN_TABLE, _STATIC, _UNICAST = 254, 4, 1
_FAMILIES = {4: socket.AF_INET, 6: socket.AF_INET6}


def move_to(images: CriuImages, of_pod: Sequence[Address] = ()) -> None:
    """Takes this process there. What both the node and the pod lack is lacking there too, as in a restore."""
    sockets = images.of_kind("isk")
    found = psutil.net_if_addrs()
    links = {*found, *(address.interface for address in of_pod)}
    nodes = {a.address.partition("%")[0] for own in found.values() for a in own} | {a.ip for a in of_pod}
    addresses = {ip_address(ip) for ip in nodes & {tcp.ip_of(s.src_addr) for s in sockets if s.src_addr}}
    names = {name for s in sockets for name in (s.ifname, s.opts.so_bound_dev)} & links - {"lo"}
    syscalls.unshare(syscalls.CLONE_NEWNET)
    _ask(_NEW_LINK, 0, _LINK.pack(socket.AF_UNSPEC, 0, _LOOPBACK, _UP, _UP))
    for name in names:
        other = netlink.packed(_NESTED_PROPERTIES, netlink.packed(_OTHER_NAME, os.fsencode(name) + b"\0"))
        _ask(_NEW_LINK_PROPERTY, _CREATE, _LINK.pack(socket.AF_UNSPEC, 0, _LOOPBACK, 0, 0) + other)
    addresses = {address for address in addresses if not address.is_loopback}
    for address in addresses:
        _ask(_NEW_ADDRESS, _CREATE, _address(address))
    for version in {address.version for address in addresses}:
        _ask(_NEW_ROUTE, _CREATE, _route_to_anywhere(version))


def _address(address: IPv4Address | IPv6Address) -> bytes:
    prefix = 64 if address.version == 6 and address.is_link_local else address.max_prefixlen
    fixed = _ADDRESS.pack(_FAMILIES[address.version], prefix, _NO_DUPLICATE_CHECK, 0, _LOOPBACK)
    return fixed + netlink.packed(_LOCAL_ADDRESS, address.packed)


def _route_to_anywhere(version: int) -> bytes:
    fixed = _ROUTE.pack(_FAMILIES[version], 0, 0, 0, _MAIN_TABLE, _STATIC, 0, _UNICAST, 0)
    return fixed + netlink.packed(_OUTGOING_LINK, struct.pack("=i", _LOOPBACK))


def _ask(kind: int, flags: int, body: bytes) -> None:
    list(netlink.ask(socket.NETLINK_ROUTE, kind, _REQUEST_WITH_ANSWER | flags, body, "its network: {}"))
