"""GPU memory through the driver API, on a real driver or the fake one. Standard library only."""

import ctypes

HOST_FUNCTION = ctypes.CFUNCTYPE(None, ctypes.c_void_p)


class Device:
    def __init__(self, size=4096, index=0):
        self.cuda = ctypes.CDLL("libcuda.so.1")
        self._context, self._memory = ctypes.c_void_p(), ctypes.c_uint64()
        self.call("cuInit", 0)
        self.call("cuDevicePrimaryCtxRetain", ctypes.byref(self._context), index)
        self.join()
        self.call("cuMemAlloc_v2", ctypes.byref(self._memory), ctypes.c_size_t(size))

    def join(self):
        """Lets the calling thread use the device."""
        self.call("cuCtxSetCurrent", self._context)

    def make(self, name, *arguments):
        """For a function that stores a handle through its first argument."""
        self.call(name, ctypes.byref(handle := ctypes.c_uint64()), *arguments)
        return handle

    def call(self, name, *arguments):
        if status := self.cuda[name](*arguments):
            raise RuntimeError(f"{name} failed with {status}")

    def write(self, data: bytes):
        self.call("cuMemcpy", self._memory, data, ctypes.c_size_t(len(data)))

    def read(self, size) -> bytes:
        data = ctypes.create_string_buffer(size)
        self.call("cuMemcpy", data, self._memory, ctypes.c_size_t(size))
        return data.raw
