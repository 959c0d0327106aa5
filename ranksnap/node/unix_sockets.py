"""The other end of each Unix connection on the node, which only the kernel's `sock_diag` tells."""

import socket
import struct

_NETLINK_SOCK_DIAG, _SOCK_DIAG_BY_FAMILY = 4, 20
_REQUEST_DUMP, _LAST = 0x301, (2, 3)
_ESTABLISHED, _SHOW_PEER, _PEER = 1 << 1, 4, 2
_HEADER = struct.Struct("=IHHII")
_REQUEST = struct.Struct("=BBxxIIIQ")
_SOCKET = struct.Struct("=xxxxIxxxxxxxx")
_ATTRIBUTE = struct.Struct("=HHI")


def peers() -> dict[int, int]:
    """By inode. A connection whose peer has closed, or has not been accepted yet, is left out."""
    found: dict[int, int] = {}
    with socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, _NETLINK_SOCK_DIAG) as link:
        request = _REQUEST.pack(socket.AF_UNIX, 0, _ESTABLISHED, 0, _SHOW_PEER, 0)
        link.send(
            _HEADER.pack(_HEADER.size + len(request), _SOCK_DIAG_BY_FAMILY, _REQUEST_DUMP, 0, 0) + request
        )
        while data := link.recv(1 << 16):
            at = 0
            while at < len(data):
                length, kind, *_ = _HEADER.unpack_from(data, at)
                if kind in _LAST:
                    return found
                (inode,) = _SOCKET.unpack_from(data, at + _HEADER.size)
                _, attribute, peer = _ATTRIBUTE.unpack_from(data, at + _HEADER.size + _SOCKET.size)
                if attribute == _PEER and peer:
                    found[inode] = peer
                at += length
    return found
