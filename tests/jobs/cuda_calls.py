"""The driver's calls on memory, with their real arguments, for the programs that hold a driver to its rules.

A rule is a function of such a program, which runs it by name. It reports every `expect` that does not hold.
"""

import ctypes
import functools
import os
import struct
import subprocess
import sys
import time
from ctypes import byref, c_int, c_uint64

PAGE = 2 << 20
INVALID_VALUE, OUT_OF_MEMORY, INVALID_DEVICE, INVALID_CONTEXT = 1, 2, 101, 201
NOT_FOUND, NOT_READY, NOT_SUPPORTED = 500, 600, 801
DESCRIPTOR = 1
ON_HOST = (3, 0)
HOST_FUNCTION = ctypes.CFUNCTYPE(None, ctypes.c_void_p)

cuda = ctypes.CDLL("libcuda.so.1")
_broken = []


class IpcHandle(ctypes.Structure):
    _fields_ = (("bytes", ctypes.c_ubyte * 64),)


def status(name, *arguments):
    return cuda[name](*(c_uint64(value) if isinstance(value, int) else value for value in arguments))


def call(name, *arguments):
    if code := status(name, *arguments):
        raise RuntimeError(f"{name} failed with {code}")


def make(name, *arguments):
    """For a function that stores a number through its first argument."""
    call(name, byref(value := c_uint64()), *arguments)
    return value.value


def attempt(name, *arguments):
    """Like `make`, but gives the status."""
    return status(name, byref(c_uint64()), *arguments)


def use(device=0):
    call("cuInit", 0)
    call("cuCtxSetCurrent", context := make("cuDevicePrimaryCtxRetain", device))
    return context


def on(device):
    return (1, device)


def properties(location=(1, 0), handle_types=DESCRIPTOR, gpudirect=False):
    return struct.pack("iiiiQ?? 6x", 1, handle_types, *location, 0, False, gpudirect)


def create(size=PAGE, **options):
    return make("cuMemCreate", size, properties(**options), 0)


def reserve(size=PAGE):
    return make("cuMemAddressReserve", size, 0, 0, 0)


def grant(address, location=(1, 0), size=PAGE, flags=3):
    call("cuMemSetAccess", address, size, struct.pack("iii", *location, flags), 1)


def access(address, location=(1, 0)):
    return make("cuMemGetAccess", struct.pack("ii", *location), address)


def mapped(handle, location=(1, 0), size=PAGE, at=None):
    call("cuMemMap", address := at or reserve(size), size, 0, handle, 0)
    grant(address, location, size)
    return address


def export(handle):
    call("cuMemExportToShareableHandle", byref(descriptor := c_int()), handle, DESCRIPTOR, 0)
    return descriptor.value


def take_in(descriptor):
    return make("cuMemImportFromShareableHandle", int(descriptor), DESCRIPTOR)


def ipc_handle(address):
    call("cuIpcGetMemHandle", byref(handle := IpcHandle()), address)
    return bytes(handle).hex()


def ipc_open(text):
    return make("cuIpcOpenMemHandle_v2", IpcHandle.from_buffer_copy(bytes.fromhex(text)), 1)


def attribute(number, address):
    return make("cuPointerGetAttribute", number, address)


def write(address, data):
    call("cuMemcpy", address, data, len(data))
    call("cuCtxSynchronize")


def read(address, size):
    call("cuMemcpy", data := ctypes.create_string_buffer(size), address, size)
    return data.raw


_COPY_BYTES = b"""
.version 7.0
.target sm_75
.address_size 64
.visible .entry copy_bytes(.param .u64 to, .param .u64 from, .param .u64 size)
{
    .reg .u64 %to, %from, %left;
    .reg .u16 %byte;
    .reg .pred %more;
    ld.param.u64 %to, [to];
    ld.param.u64 %from, [from];
    ld.param.u64 %left, [size];
again:
    ld.global.u8 %byte, [%from];
    st.global.u8 [%to], %byte;
    add.u64 %to, %to, 1;
    add.u64 %from, %from, 1;
    sub.u64 %left, %left, 1;
    setp.ne.u64 %more, %left, 0;
    @%more bra again;
    ret;
}
"""


@functools.cache
def _kernel(name, context):
    return make(
        "cuModuleGetFunction", make("cuModuleLoadData", _COPY_BYTES if name == b"copy_bytes" else name), name
    )


def launch(name, *arguments, blocks=1):
    """Waits for it too. Only the fake driver has kernels other than `copy_bytes`."""
    values = [c_uint64(value) for value in arguments]
    pointers = (c_uint64 * len(values))(*map(ctypes.addressof, values))
    call("cuLaunchKernel", _kernel(name, make("cuCtxGetCurrent")), blocks, 1, 1, 1, 1, 1, 0, 0, pointers, 0)
    call("cuCtxSynchronize")


def driver_says(*options):
    """Runs cuda-checkpoint on this process. None if it fails."""
    command = [os.environ["CUDA_CHECKPOINT"], *options, "--pid", str(os.getpid())]
    done = subprocess.run(command, stdout=subprocess.PIPE, text=True)
    return None if done.returncode else done.stdout.strip()


def in_another_process(function, *arguments, descriptors=(), **environment):
    command = [sys.executable, "-S", sys.argv[0], function.__name__, *map(str, (*descriptors, *arguments))]
    return subprocess.Popen(command, pass_fds=descriptors, env=os.environ | environment)


def soon(condition, seconds=10):
    deadline = time.monotonic() + seconds
    while not (held := condition()) and time.monotonic() < deadline:
        time.sleep(0.005)
    return held


def expect(what, found, wanted=True):
    if found != wanted:
        _broken.append(what)
        print(f"{what}: {found!r}, and not {wanted!r}", flush=True)


def run(functions):
    functions[sys.argv[1]](*sys.argv[2:])
    os._exit(bool(_broken))
