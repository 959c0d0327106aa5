"""Changes to one table of nftables, as the kernel takes them. The numbers are those of `nf_tables.h`.

libnftables would first read every other table. That takes long on a node with many Services, and it crashes
on sets that a newer release has made, such as kube-proxy's.
"""

import os
import socket
import struct
import sys
from collections.abc import Iterator, Sequence
from contextlib import suppress

from ranksnap.node.linux.netlink import packed

INPUT, OUTPUT = 1, 3
DROP, ACCEPT = 0, 1
MARK, FAMILY, PROTOCOL = 3, 15, 16
"""What `meta` can load."""
NETWORK, TRANSPORT = 1, 2
"""The headers from which `payload` can load."""

_NETLINK_NETFILTER, _SUBSYSTEM, _INET = 12, 10, 1
_BEGIN, _END, _ERROR = 16, 17, 2
_NEW_TABLE, _DELETE_TABLE, _NEW_CHAIN, _NEW_RULE, _NEW_SET, _NEW_ELEMENTS = 0, 2, 3, 6, 9, 12
_REQUEST, _CREATE, _APPEND = 0x1, 0x400, 0x800
_NESTED = 0x8000
_OWNED = 2
_RAW_PRIORITY = -300
_FIRST_WORD = 8
"""The register that holds the first four bytes of what is loaded."""
_MOST_ELEMENTS = 1000
"""In one message, since an attribute holds 64 KiB."""
_SO_SNDBUFFORCE = 32
_HEADER = struct.Struct("=IHHII")


def meta(key: int) -> bytes:
    return _expression("meta", _number(1, _FIRST_WORD), _number(2, key))


def payload(header: int, offset: int, size: int, at: int = 0) -> bytes:
    """Loads to byte `at` of the registers, and pads to four bytes with zeros."""
    place = _number(2, header), _number(3, offset), _number(4, size)
    return _expression("payload", _number(1, _FIRST_WORD + at // 4), *place)


def masked(mask: bytes) -> bytes:
    registers = _number(1, _FIRST_WORD), _number(2, _FIRST_WORD), _number(3, len(mask))
    return _expression("bitwise", *registers, _value(4, mask), _value(5, bytes(len(mask))))


def equals(value: bytes) -> bytes:
    return _expression("cmp", _number(1, _FIRST_WORD), _number(2, 0), _value(3, value))


def is_in(name: str) -> bytes:
    return _expression("lookup", _text(1, name), _number(2, _FIRST_WORD))


def verdict(code: int) -> bytes:
    return _expression("immediate", _number(1, 0), _nest(2, _nest(2, _number(1, code))))


class Table:
    """Its methods make messages, for `commit`. It belongs to this object's socket.

    So it goes when its process dies, and a firewall that reloads cannot flush it.
    """

    def __init__(self, name: str) -> None:
        self._name = _text(1, name)
        self._socket: socket.socket | None = None

    def create(self) -> bytes:
        return _change(_NEW_TABLE, _CREATE, self._name, _number(2, _OWNED))

    def delete(self) -> bytes:
        return _change(_DELETE_TABLE, 0, self._name)

    def chain(self, name: str, hook: int, rules: Sequence[bytes]) -> Iterator[bytes]:
        """It comes before connection tracking. A rule is its expressions, joined."""
        where = _nest(4, _number(1, hook), _number(2, _RAW_PRIORITY))
        yield _change(_NEW_CHAIN, _CREATE, self._name, _text(3, name), where, _text(7, "filter"))
        for rule in rules:
            yield _change(_NEW_RULE, _CREATE | _APPEND, self._name, _text(2, name), _nest(4, rule))

    def set(self, name: str, key_type: int, keys: Sequence[bytes]) -> Iterator[bytes]:
        """`key_type` only tells `nft list` how to print the keys."""
        shape = _number(4, key_type), _number(5, len(keys[0])), _number(10, 0)
        yield _change(_NEW_SET, _CREATE, self._name, _text(2, name), *shape)
        for first in range(0, len(keys), _MOST_ELEMENTS):
            elements = (_nest(1, _value(1, key)) for key in keys[first : first + _MOST_ELEMENTS])
            yield _change(_NEW_ELEMENTS, _CREATE, self._name, _text(2, name), _nest(3, *elements))

    def commit(self, changes: Sequence[bytes]) -> None:
        """All of them at once, or none. The first call chooses the network namespace."""
        if self._socket is None:
            self._socket = socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, _NETLINK_NETFILTER)
        begin, end = (_message(kind, 0, struct.pack("!BBH", 0, 0, _SUBSYSTEM)) for kind in (_BEGIN, _END))
        batch = b"".join([begin, *changes, end])
        with suppress(PermissionError):  # the usual size is enough for some thousand connections
            self._socket.setsockopt(socket.SOL_SOCKET, _SO_SNDBUFFORCE, len(batch) + (1 << 16))
        self._socket.send(batch)
        # The kernel has done the work by now, and has answered only what failed.
        if codes := list(_errors(self._socket)):
            raise OSError(codes[0], os.strerror(codes[0]))


def _errors(link: socket.socket) -> Iterator[int]:
    while True:
        try:
            answer = link.recv(_HEADER.size + 4, socket.MSG_DONTWAIT)
        except BlockingIOError:
            return
        except OSError as error:  # more failed than the socket can hold answers for
            yield error.errno or 0
        else:
            if _HEADER.unpack_from(answer)[1] == _ERROR:
                yield -int.from_bytes(answer[_HEADER.size :], sys.byteorder, signed=True)


def _message(kind: int, flags: int, body: bytes) -> bytes:
    return _HEADER.pack(_HEADER.size + len(body), kind, _REQUEST | flags, 0, 0) + body


def _change(kind: int, flags: int, *attributes: bytes) -> bytes:
    return _message(_SUBSYSTEM << 8 | kind, flags, b"".join([bytes([_INET, 0, 0, 0]), *attributes]))


def _expression(name: str, *attributes: bytes) -> bytes:
    return _nest(1, _text(1, name), _nest(2, *attributes))


def _nest(kind: int, *attributes: bytes) -> bytes:
    return packed(kind | _NESTED, b"".join(attributes))


def _value(kind: int, value: bytes) -> bytes:
    return _nest(kind, packed(1, value))


def _number(kind: int, number: int) -> bytes:
    return packed(kind, struct.pack("!i", number))


def _text(kind: int, text: str) -> bytes:
    return packed(kind, text.encode() + b"\0")
