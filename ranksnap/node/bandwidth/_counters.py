"""The kernel's counts of bytes sent. Each `advance` gives the bytes since the one before."""

import os
import socket
import struct
import sys
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from ranksnap.model.rdma import RdmaDevice

_CLASSES = Path("/sys/class")
_LARGEST_ROCE_PACKET = 4200

_NETLINK_SOCK_DIAG = 4
_SOCK_DIAG_BY_FAMILY = 20
_DUMP_REQUEST = 0x301
_NLMSG_ERROR, _NLMSG_DONE = 2, 3
_INET_DIAG_INFO = 2
_ESTABLISHED, _CLOSE_WAIT = 1 << 1, 1 << 8
_HEADER = struct.Struct("=IHHII")
_REQUEST = struct.Struct("=BBBxI48x")
_INODE = struct.Struct("=68xI")
"""Of `struct inet_diag_msg`."""
_ATTRIBUTE = struct.Struct("=HH")
_BYTES_ACKED = struct.Struct("=120xQ")
"""Of `struct tcp_info`."""


class _Count:
    def __init__(self, path: Path) -> None:
        self._path, self._last = path, 0

    def advance(self) -> int:
        before, self._last = self._last, int(self._path.read_text())
        return max(self._last - before, 0)


class DeviceCounter:
    def __init__(self, device: RdmaDevice) -> None:
        port = _CLASSES / "infiniband" / device.name / "ports" / str(device.port)
        self._packets: _Count | None = None
        if (port / "counters/port_xmit_data").exists():
            self._count, self._unit = _Count(port / "counters/port_xmit_data"), 4
        elif (port / "hw_counters/sent_pkts").exists() and device.netdev:
            # Soft-RoCE counts only packets. Its interface counts bytes, but other traffic's too.
            self._count, self._unit = _Count(_CLASSES / "net" / device.netdev / "statistics/tx_bytes"), 1
            self._packets = _Count(port / "hw_counters/sent_pkts")
        else:
            self._count, self._unit = _Count(port / "hw_counters/tx_bytes"), 1

    def advance(self) -> int:
        sent = self._count.advance() * self._unit
        return min(sent, self._packets.advance() * _LARGEST_ROCE_PACKET) if self._packets else sent


class SocketCounter:
    """Counts what the peers of these processes' TCP sockets have acknowledged."""

    def __init__(self, pids: Sequence[int]) -> None:
        self._inodes = {inode for pid in pids for inode in _socket_inodes(pid)}
        self._acked: dict[int, int] = {}

    def advance(self) -> int:
        sent = 0
        for family in (socket.AF_INET, socket.AF_INET6) if self._inodes else ():
            for message in _dump(family):
                [inode] = _INODE.unpack_from(message)
                if inode in self._inodes:
                    acked = _bytes_acked(message)
                    sent += max(acked - self._acked.get(inode, acked), 0)
                    self._acked[inode] = acked
        return sent


def _socket_inodes(pid: int) -> Iterator[int]:
    with suppress(FileNotFoundError, ProcessLookupError):
        for name in os.listdir(f"/proc/{pid}/fd"):
            with suppress(FileNotFoundError):
                target = os.readlink(f"/proc/{pid}/fd/{name}")
                if target.startswith("socket:["):
                    yield int(target[8:-1])


def _dump(family: int) -> Iterator[memoryview]:
    request = _REQUEST.pack(family, socket.IPPROTO_TCP, 1 << _INET_DIAG_INFO - 1, _ESTABLISHED | _CLOSE_WAIT)
    with socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, _NETLINK_SOCK_DIAG) as link:
        link.settimeout(5)
        link.send(
            _HEADER.pack(_HEADER.size + len(request), _SOCK_DIAG_BY_FAMILY, _DUMP_REQUEST, 1, 0) + request
        )
        while True:
            data = memoryview(link.recv(1 << 16))
            while data:
                length, kind, *_ = _HEADER.unpack_from(data)
                message, data = data[_HEADER.size : length], data[_aligned(length) :]
                if kind in (_NLMSG_DONE, _NLMSG_ERROR):
                    if code := -int.from_bytes(message[:4], sys.byteorder, signed=True):
                        raise OSError(code, f"{os.strerror(code)}; is the kernel's tcp_diag module there?")
                    return
                yield message


def _bytes_acked(message: memoryview) -> int:
    attributes = message[_INODE.size :]
    while attributes:
        length, kind = _ATTRIBUTE.unpack_from(attributes)
        if kind == _INET_DIAG_INFO:
            return int(_BYTES_ACKED.unpack_from(attributes, _ATTRIBUTE.size)[0])
        attributes = attributes[_aligned(length) :]
    return 0


def _aligned(length: int) -> int:
    return (length + 3) & ~3
