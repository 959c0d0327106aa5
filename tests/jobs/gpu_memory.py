"""GPU memory through the driver API, on a real driver or the fake one. Standard library only."""

import ctypes

HOST_FUNCTION = ctypes.CFUNCTYPE(None, ctypes.c_void_p)


class Device:
    def __init__(self, size=4096, index=0):
        self._cuda = ctypes.CDLL("libcuda.so.1")
        context, self._memory = ctypes.c_void_p(), ctypes.c_uint64()
        self.call("cuInit", 0)
        self.call("cuDevicePrimaryCtxRetain", ctypes.byref(context), index)
        self.call("cuCtxSetCurrent", context)
        self.call("cuMemAlloc_v2", ctypes.byref(self._memory), ctypes.c_size_t(size))

    def call(self, name, *arguments):
        if status := self._cuda[name](*arguments):
            raise RuntimeError(f"{name} failed with {status}")

    def write(self, data: bytes):
        self.call("cuMemcpy", self._memory, data, ctypes.c_size_t(len(data)))

    def read(self, size) -> bytes:
        data = ctypes.create_string_buffer(size)
        self.call("cuMemcpy", data, self._memory, ctypes.c_size_t(size))
        return data.raw
