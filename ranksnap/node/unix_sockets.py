"""The other end of each Unix connection on the node, which /proc does not tell."""

import socket
import struct

from ranksnap.node import sock_diag

_ESTABLISHED, _SHOW_PEER, _PEER = 1 << 1, 4, 2
_REQUEST = struct.Struct("=BBxxIIIQ")
_SOCKET = struct.Struct("=4xI8x")


def peers() -> dict[int, int]:
    """By inode. A connection whose peer has closed, or has not been accepted yet, is left out."""
    found = {}
    for message in sock_diag.dump(_REQUEST.pack(socket.AF_UNIX, 0, _ESTABLISHED, 0, _SHOW_PEER, 0)):
        if (peer := sock_diag.attribute(message[_SOCKET.size :], _PEER)) and (inode := peer.cast("I")[0]):
            found[_SOCKET.unpack_from(message)[0]] = inode
    return found
