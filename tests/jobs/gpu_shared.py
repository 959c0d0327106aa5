"""torch_shared.py through the driver's own calls, so that it runs on the fake driver too.

python3 gpu_shared.py FOLDER ipc|cumem
"""

import ctypes
import hashlib
import os
import socket
import struct
import sys

from gpu_memory import Device
from gpu_repeats import repeat

SIZE, ZERO = ctypes.c_size_t(2 << 20), ctypes.c_uint64(0)
PINNED = DESCRIPTOR = ON_DEVICE = LAZY_PEER_ACCESS = 1
READ_WRITE, INTERPROCESS_WITHOUT_TIMING = 3, 6


class IpcHandle(ctypes.Structure):
    _fields_ = (("bytes", ctypes.c_uint8 * 64),)


def mapped(handle):
    address = device.make("cuMemAddressReserve", SIZE, ZERO, ZERO, ZERO)
    device.call("cuMemMap", address, SIZE, ZERO, handle, ZERO)
    device.call(
        "cuMemSetAccess", address, SIZE, struct.pack("iii", ON_DEVICE, 0, READ_WRITE), ctypes.c_size_t(1)
    )
    return address


def offer():
    if sys.argv[2] == "ipc":
        address = device.make("cuMemAlloc_v2", SIZE)
        device.call("cuIpcGetMemHandle", ctypes.byref(handle := IpcHandle()), address)
        link.send(bytes(handle))
        return address
    properties = struct.pack("iiii", PINNED, DESCRIPTOR, ON_DEVICE, 0).ljust(32, b"\0")
    handle = device.make("cuMemCreate", SIZE, properties, ZERO)
    device.call("cuMemExportToShareableHandle", ctypes.byref(fd := ctypes.c_int()), handle, DESCRIPTOR, ZERO)
    socket.send_fds(link, [b"handle"], [fd.value])  # and keeps it open, as PyTorch does
    return mapped(handle)


def accept():
    data, fds, *_ = socket.recv_fds(link, 64, 1)
    if not fds:
        return device.make("cuIpcOpenMemHandle_v2", IpcHandle.from_buffer_copy(data), LAZY_PEER_ACCESS)
    handle = device.make("cuMemImportFromShareableHandle", ctypes.c_void_p(fds[0]), DESCRIPTOR)
    os.close(fds[0])
    return mapped(handle)


def read():
    device.call("cuStreamWaitEvent", None, event, 0)
    device.call("cuMemcpy", data := ctypes.create_string_buffer(32), shared, ctypes.c_size_t(32))
    return data.raw


def write(value):
    device.call("cuMemcpy", shared, value, ctypes.c_size_t(32))
    device.call("cuEventRecord", event, None)
    device.call("cuCtxSynchronize")
    return value


def hashed(value):
    return hashlib.sha256(value).digest()


def take_turns():
    value = bytes(32)
    for _ in range(50):
        link.send(write(value := hashed(value)))
        assert link.recv(32), "the other process has ended"
        value = hashed(value)
        assert read() == value, "this process did not see the other's write"
        yield value[:4].hex()


link, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
if not (other := os.fork()):
    link, theirs = theirs, link
theirs.close()
device = Device()
if other:
    shared, event = offer(), device.make("cuEventCreate", INTERPROCESS_WITHOUT_TIMING)
    device.call("cuIpcGetEventHandle", ctypes.byref(ticket := IpcHandle()), event)
    link.send(bytes(ticket))
    repeat(take_turns)
    link.close()
    assert os.waitpid(other, 0)[1] == 0
else:
    shared, event = accept(), device.make("cuIpcOpenEventHandle", IpcHandle.from_buffer_copy(link.recv(64)))
    while written := link.recv(32):
        assert read() == written, "the other process did not see this one's write"
        link.send(write(hashed(written)))
