"""A rank that runs the statements that a test leaves in FOLDER/do.RANK, and removes the file when it has.

Between them it reads GPU memory and counts its steps, as gpu_rank.py does. Each runs on the main thread.
"""

import ctypes
import os
import struct
import threading
import time

from gpu_memory import HOST_FUNCTION, Device
from gpu_repeats import FOLDER, RANK, count

SIZE = ctypes.c_size_t(2 << 20)
ZERO = ctypes.c_uint64(0)
DESCRIPTOR, FABRIC = 1, 8
ON_DEVICE, ON_HOST = 1, 3
Shareable = ctypes.c_int * 16

device = Device()
call, make = device.call, device.make
_callbacks = []


def _properties(handle_type, location):
    """An allocation's and a pool's begin alike."""
    return struct.pack("iiii", 1, handle_type, location, 0).ljust(128, b"\0")


def create(location=ON_DEVICE, handle_type=DESCRIPTOR):
    return make("cuMemCreate", SIZE, _properties(handle_type, location), ZERO)


def create_pool():
    return make("cuMemPoolCreate", _properties(DESCRIPTOR, ON_DEVICE))


def create_team():
    """A multicast object of this one device."""
    handle = make("cuMulticastCreate", struct.pack("IQQQ", 1, SIZE.value, DESCRIPTOR, 0))
    call("cuMulticastAddDevice", handle, 0)
    return handle


class IpcHandle(ctypes.Structure):
    _fields_ = (("bytes", ctypes.c_ubyte * 64),)


def open_anothers():
    """Memory of a child's, by legacy IPC. Only the fake driver lets a forked child use CUDA."""
    answer, answering = os.pipe()
    waiting, opened = os.pipe()
    if not (child := os.fork()):
        Device().call("cuIpcGetMemHandle", ctypes.byref(handle := IpcHandle()), make("cuMemAlloc_v2", SIZE))
        os.write(answering, handle)
        os._exit(len(os.read(waiting, 1)))
    pointer = make("cuIpcOpenMemHandle_v2", IpcHandle.from_buffer_copy(os.read(answer, 64)), 1)
    os.write(opened, b".")
    os.waitpid(child, 0)
    return pointer


def export(handle, function="cuMemExportToShareableHandle", handle_type=DESCRIPTOR):
    call(function, shareable := Shareable(), handle, handle_type, ZERO)
    return shareable[0]


def take_in(descriptor, function="cuMemImportFromShareableHandle"):
    """Imports it, and closes it."""
    handle = make(function, ctypes.c_void_p(descriptor), DESCRIPTOR, ZERO)
    os.close(descriptor)
    return handle


def map_all(*handles):
    start = make("cuMemAddressReserve", ctypes.c_size_t(SIZE.value * len(handles)), ZERO, ZERO, ZERO)
    for index, handle in enumerate(handles):
        call("cuMemMap", ctypes.c_uint64(start.value + index * SIZE.value), SIZE, ZERO, handle, ZERO)
    return start


def unmap(start, count=1):
    call("cuMemUnmap", start, ctypes.c_size_t(SIZE.value * count))


def wait_for(name):
    while not (FOLDER / name).exists():
        time.sleep(0.005)


def note(name):
    (FOLDER / name).touch()


def enqueue(work):
    _callbacks.append(HOST_FUNCTION(lambda _: work() and None))
    call("cuLaunchHostFunc", None, _callbacks[-1], None)


def beside(*works):
    """Does them in order, on a thread whose failure ends the rank."""

    def run():
        device.join()
        for work in works:
            work()

    threading.Thread(target=run, daemon=True).start()


threading.excepthook = lambda failure: (print(failure, flush=True), os._exit(1))
device.write(b"intact")
step, orders = 0, FOLDER / f"do.{RANK}"
while not (FOLDER / "stop").exists():
    if orders.exists():
        exec(orders.read_text())
        orders.unlink()
    assert device.read(6) == b"intact"
    count(step := step + 1)
    time.sleep(0.01)
