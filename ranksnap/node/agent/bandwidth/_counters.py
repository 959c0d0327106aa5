"""The kernel's counts of bytes sent. Each `advance` gives the bytes since the one before."""

import socket
import struct
from collections.abc import Sequence
from pathlib import Path

import psutil

from ranksnap.model.rdma import RdmaDevice
from ranksnap.node.linux import netlink, network_namespace, processes

_CLASSES = Path("/sys/class")
_LARGEST_ROCE_PACKET = 4200

_INFO, _SHOW_INFO = 2, 1 << 1
_ESTABLISHED, _CLOSE_WAIT = 1 << 1, 1 << 8
_REQUEST = struct.Struct("=BBBxI48x")
_INODE = struct.Struct("=68xI")
"""Of `struct inet_diag_msg`."""
_BYTES_ACKED = struct.Struct("=120xQ")
"""Of `struct tcp_info`."""


class _Count:
    def __init__(self, path: Path, unit: int = 1) -> None:
        self.path, self.unit, self._last = path, unit, 0

    def advance(self) -> int:
        before, self._last = self._last, int(self.path.read_text())
        return max(self._last - before, 0) * self.unit


class DeviceCounter:
    def __init__(self, device: RdmaDevice) -> None:
        port = _CLASSES / "infiniband" / device.name / "ports" / str(device.port)
        self._packets: _Count | None = None
        if (port / "counters/port_xmit_data").exists():
            self.count = _Count(port / "counters/port_xmit_data", unit=4)
        elif (port / "hw_counters/sent_pkts").exists() and device.netdev:
            # Soft-RoCE counts only packets. Its interface counts bytes, but other traffic's too.
            self.count = _Count(_CLASSES / "net" / device.netdev / "statistics/tx_bytes")
            self._packets = _Count(port / "hw_counters/sent_pkts")
        else:
            self.count = _Count(port / "hw_counters/tx_bytes")

    def advance(self) -> int:
        sent = self.count.advance()
        return min(sent, self._packets.advance() * _LARGEST_ROCE_PACKET) if self._packets else sent


class SocketCounter:
    """Counts what the peers of these processes' TCP sockets have acknowledged."""

    def __init__(self, pids: Sequence[int]) -> None:
        self._inodes = {inode for pid in pids for inode in processes.socket_inodes(pid)}
        self._acked: dict[int, int] = {}

    def advance(self) -> int:
        sent = 0
        for family in (socket.AF_INET, socket.AF_INET6) if self._inodes else ():
            request = _REQUEST.pack(family, socket.IPPROTO_TCP, _SHOW_INFO, _ESTABLISHED | _CLOSE_WAIT)
            for message in netlink.sockets(request):
                [inode] = _INODE.unpack_from(message)
                if inode in self._inodes and (info := netlink.attribute(message[_INODE.size :], _INFO)):
                    [acked] = _BYTES_ACKED.unpack_from(info)
                    sent += max(acked - self._acked.get(inode, acked), 0)
                    self._acked[inode] = acked
        return sent


def link_counter(address: str, devices: Sequence[RdmaDevice]) -> tuple[Path, int] | None:
    """The file that counts all that goes the way of a probe which this node times, and its unit in bytes.

    An RDMA probe is timed where it is sent, and a TCP probe where it is received.
    """
    if devices:
        count = DeviceCounter(devices[0]).count
        return count.path, count.unit
    if not network_namespace.is_nodes():
        return None  # a pod's link has no file in the node's /sys
    for interface, entries in psutil.net_if_addrs().items():
        if any(entry.address == address for entry in entries):
            return _CLASSES / "net" / interface.partition(":")[0] / "statistics/rx_bytes", 1
    return None
