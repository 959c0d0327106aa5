"""A rank of the fake NCCL whose work reaches the GPU without a call that can be counted.

    RANK=0 python3 nccl_patterns.py FOLDER SIZE LIBRARY PATTERN

LIBRARY is `framework` or `static`, and PATTERN one of the functions below. FOLDER is used as by nccl_rank.py.
"""

import ctypes
import random
import sys
import time

from gpu_memory import Device
from gpu_repeats import FOLDER, RANK, count

size = int(sys.argv[2])
device = Device(index=RANK % 2)
library = ctypes.CDLL(f"lib{sys.argv[3]}.so")
stream = ctypes.c_void_p.in_dll(library, "stream")
stream.value = device.make("cuStreamCreate", 0).value
world, value = ctypes.c_void_p(), ctypes.c_uint64()


def call(name, *arguments):
    time.sleep(random.random() * 0.002)
    assert library[name](*arguments) == 0, name


def reduce(times=1):
    for _ in range(times):
        call("all_reduce", world, ctypes.byref(value))


def reduce_twice():
    call("exchange", world, (RANK + 1) % size, (RANK - 1) % size)
    reduce(2)


def capture(work):
    device.call("cuStreamBeginCapture_v2", stream, 0)
    work()
    device.call("cuStreamEndCapture", stream, ctypes.byref(graph := ctypes.c_uint64()))
    return graph


def instantiate(graph):
    executable = device.make("cuGraphInstantiateWithFlags", graph, ctypes.c_uint64())
    device.call("cuGraphDestroy", graph)
    return executable


def checked(work, reductions=2):
    def step():
        value.value = 1
        work()
        device.call("cuStreamSynchronize", stream)
        assert value.value == size**reductions

    return step


def replaying(executable):
    def launch():
        time.sleep(random.random() * 0.004)
        device.call("cuGraphLaunch", executable, stream)

    return checked(launch)


def eager():
    return checked(reduce_twice)


def far_ahead():
    """Rank 0 queues a whole step at once, and the others take their time."""

    def work():
        for _ in range(30):
            assert library.all_reduce(world, ctypes.byref(value)) == 0
            time.sleep(0.003 if RANK else 0)

    return checked(work, 30)


def pipeline():
    """No collective ever brings the stages level."""

    def step():
        for name, peer in (("receive_from", RANK - 1), ("send_to", RANK + 1)):
            if 0 <= peer < size:
                call(name, world, peer)
                device.call("cuStreamSynchronize", stream)

    return step


def crossed():
    """Each rank's first kernel waits for its peer's second, which is on another stream."""
    streams = [stream.value, device.make("cuStreamCreate", 1).value]

    def step():
        for stream.value, name in zip(streams, ("receive_from", "send_to"), strict=True):
            call(name, world, 1 - RANK)
            time.sleep(0.02 * (name == "receive_from"))
        device.call("cuCtxSynchronize")

    return step


def graph():
    return replaying(instantiate(capture(reduce_twice)))


def updated_clone():
    executable = instantiate(capture(lambda: None))
    device.call("cuGraphExecUpdate_v2", executable, device.make("cuGraphClone", capture(reduce_twice)), None)
    return replaying(executable)


def after_a_spoilt_capture():
    """The next graph gets the handle of one that held other work on rank 0."""
    device.call("cuStreamBeginCapture_v2", stream, 0)
    call("send_to" if RANK else "receive_from", world, 1 - RANK)
    if RANK == 0:
        device.call("cuCtxRecordEvent", device.make("cuCtxGetCurrent"), device.make("cuEventCreate", 0))
    assert bool(device.cuda.cuStreamEndCapture(stream, ctypes.byref(ctypes.c_uint64()))) == (RANK == 0)
    return graph()


def nested(parent=None, work=reduce_twice):
    parent = parent or device.make("cuGraphCreate", 0)
    device.make("cuGraphAddChildGraphNode", parent, None, ctypes.c_size_t(), capture(work))
    return replaying(instantiate(parent))


def partly_nested():
    return nested(capture(reduce), reduce)


def recapturing():
    return lambda: graph()()


call("join", ctypes.byref(world), bytes(FOLDER / "world"), RANK, size)


def bus_id():
    device.call("cuDeviceGetPCIBusId", text := ctypes.create_string_buffer(16), len(text), RANK % 2)
    return text.value


first_bus_id = bus_id()
run, steps = globals()[sys.argv[4]](), 0
while True:
    while (FOLDER / f"late.{RANK}").exists():
        (FOLDER / f"stalled.{RANK}").touch()
        time.sleep(0.01)
    run()
    assert bus_id() == first_bus_id
    count(steps := steps + 1)
