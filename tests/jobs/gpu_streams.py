"""What the statements for gpu_puppet.py need to work with streams, interprocess events and pools."""

import itertools
import random
import struct
import threading
import time
from ctypes import byref, c_uint64

from gpu_memory import HOST_FUNCTION
from gpu_owner import MIB, Ticket, cu, get, got, status, ticket
from gpu_repeats import FOLDER

CHUNK = 32 * MIB
NOT_READY, OUT_OF_MEMORY, INVALID_VALUE = 600, 2, 1
THRESHOLD, RESERVED, MOST_RESERVED, USED, MOST_USED = range(4, 9)
_DAWDLE = HOST_FUNCTION(lambda _: time.sleep(0.003))
_kept = []


def new_stream():
    return got("cuStreamCreate", 1)


def hold(stream):
    """Stops the stream on the host until the result is called. A call that waits for it fails the test."""
    released = threading.Event()

    def let_go():
        assert not released.is_set(), "something has waited for a stream that was held"
        released.set()

    def wait(_):
        released.wait(20)
        released.set()

    _kept.append(HOST_FUNCTION(wait))
    cu("cuLaunchHostFunc", stream, _kept[-1], 0)
    return let_go


def dawdle(stream):
    cu("cuLaunchHostFunc", stream, _DAWDLE, 0)


def paint(address, size, value, stream):
    cu("cuMemsetD8Async", address, value, size, stream)


def new_event():
    return got("cuEventCreate", 6)


def offer_event(name, event):
    cu("cuIpcGetEventHandle", byref(handle := Ticket()), event)
    (FOLDER / name).write_bytes(handle)


def open_event(name):
    return got("cuIpcOpenEventHandle", ticket(name))


def is_done(event):
    return {0: True, NOT_READY: False}[status("cuEventQuery", event)]


def take(size, stream):
    return got("cuMemAllocAsync", size, stream)


def give(address, stream):
    cu("cuMemFreeAsync", address, stream)


def runs_out(size, stream):
    return status("cuMemAllocAsync", byref(c_uint64()), size, stream) == OUT_OF_MEMORY


def default_pool():
    return got("cuDeviceGetDefaultMemPool", 0)


def new_pool(limit=0, handle_types=0):
    return got("cuMemPoolCreate", struct.pack("iiii8xQ56x", 1, handle_types, 1, 0, limit))


def figure(which, pool=None):
    cu("cuMemPoolGetAttribute", pool or default_pool(), which, byref(value := c_uint64()))
    return value.value


def set_figure(which, value, pool=None):
    cu("cuMemPoolSetAttribute", pool or default_pool(), which, byref(c_uint64(value)))


def churn(seed, steps, streams, results, least=1):
    """Allocates, frees and trims at random. An allocation's edges keep their paint until it is freed."""
    dice, alive, expected = random.Random(seed), [], bytearray()
    colours = itertools.cycle(range(1, 256))
    for _ in range(steps):
        stream, roll = dice.choice(streams), dice.random()
        if roll < 0.05:
            cu("cuStreamSynchronize", stream)
        elif roll < 0.08:
            cu("cuMemPoolTrimTo", default_pool(), 0)
        elif dice.random() > len(alive) / (32 - least):
            size, colour = int(2 ** dice.uniform(least, 26.5)), next(colours)
            if failure := status("cuMemAllocAsync", byref(taken := c_uint64()), size, stream):
                assert failure == OUT_OF_MEMORY and alive
                continue
            address = taken.value
            assert all(address + size <= first or first + other <= address for first, other, *_ in alive)
            for edge in (address, address + size - 1):
                paint(edge, 1, colour, stream)
            alive.append((address, size, colour, stream))
        else:
            address, size, colour, origin = alive.pop(dice.randrange(len(alive)))
            cu("cuEventRecord", event := got("cuEventCreate", 2), origin)
            cu("cuStreamWaitEvent", stream, event, 0)
            cu("cuEventDestroy_v2", event)
            if roll < 0.4:
                dawdle(stream)
            for edge in (address, address + size - 1):
                cu("cuMemcpyAsync", results + len(expected), edge, 1, stream)
                expected.append(colour)
            give(address, stream)
    for address, *_, origin in alive:
        give(address, origin)
    cu("cuCtxSynchronize")
    assert get(results, len(expected)) == expected
