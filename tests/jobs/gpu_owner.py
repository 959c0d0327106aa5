"""What the statements for gpu_puppet.py need to work with memory that ranksnap owns, and to share it."""

import ctypes
import random
import socket
import struct
from ctypes import byref, c_size_t, c_uint64

from gpu_repeats import FOLDER, RANK

MIB = 1 << 20
_cuda = ctypes.CDLL("libcuda.so.1")


def status(name, *arguments):
    return _cuda[name](*(c_uint64(a) if isinstance(a, int) else a for a in arguments))


def cu(name, *arguments):
    assert not (found := status(name, *arguments)), f"{name} failed with {found}"


def got(name, *arguments):
    cu(name, byref(value := c_uint64()), *arguments)
    return value.value


def allocate(size):
    return got("cuMemAlloc_v2", size)


def put(address, data):
    cu("cuMemcpy", address, data, len(data))
    cu("cuCtxSynchronize")


def get(address, size):
    cu("cuMemcpy", data := ctypes.create_string_buffer(size), address, size)
    return data.raw


def noise(seed, size):
    return random.Random(seed).randbytes(size)


def fill(sizes):
    """Allocations full of noise, for `check`."""
    made = {allocate(size): size for size in sizes}
    for address, size in made.items():
        put(address, noise(address, size))
    return made


def check(made):
    assert all(get(address, size) == noise(address, size) for address, size in made.items())


def attribute(number, address):
    return got("cuPointerGetAttribute", number, address)


def extent(address):
    cu("cuMemGetAddressRange_v2", byref(first := c_uint64()), byref(size := c_size_t()), address)
    return first.value, size.value


def new_block(size=2 * MIB, location=(1, 0), handle_types=1):
    return got("cuMemCreate", size, struct.pack("iiii16x", 1, handle_types, *location), 0)


def place(handle, size=2 * MIB, locations=((1, 0),)):
    cu("cuMemMap", address := got("cuMemAddressReserve", size, 0, 0, 0), size, 0, handle, 0)
    for location in locations:
        cu("cuMemSetAccess", address, size, struct.pack("iii", *location, 3), 1)
    return address


def exported(handle):
    return got("cuMemExportToShareableHandle", handle, 1, 0)


def imported(descriptor):
    return got("cuMemImportFromShareableHandle", descriptor, 1)


def _mailbox(rank):
    return f"\0{hash(tuple(bytes(FOLDER)))}.{rank}"


def listen():
    (mine := socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)).bind(_mailbox(RANK))
    return mine


def send(rank, descriptor):
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as post:
        post.connect(_mailbox(rank))
        socket.send_fds(post, [b"."], [descriptor])


def receive(mine):
    return socket.recv_fds(mine, 1, 1)[1][0]


class Ticket(ctypes.Structure):
    _fields_ = (("bytes", ctypes.c_ubyte * 64),)


def offer(name, address):
    cu("cuIpcGetMemHandle", byref(ticket := Ticket()), address)
    (FOLDER / name).write_bytes(ticket)


def ticket(name):
    return Ticket.from_buffer_copy((FOLDER / name).read_bytes())


def open_offer(name):
    return got("cuIpcOpenMemHandle_v2", ticket(name), 1)
