"""The CUDA driver, with a context on the one GPU that this process can see."""

import ctypes
import os
from contextlib import suppress
from pathlib import Path


class CudaError(Exception):
    pass


class Cuda:
    def __init__(self) -> None:
        self._library = ctypes.CDLL("libcuda.so.1")
        self.call("cuInit", 0)
        self.call("cuDeviceGetPCIBusId", address := ctypes.create_string_buffer(32), len(address), 0)
        stay_near(Path("/sys/bus/pci/devices", address.value.decode().lower()))
        self._context = self.make("cuDevicePrimaryCtxRetain", 0)
        self.join()

    def join(self) -> None:
        """Lets the calling thread use the GPU."""
        self.call("cuCtxSetCurrent", self._context)

    def call(self, name: str, *arguments: object) -> None:
        wide = (ctypes.c_uint64(value) if isinstance(value, int) else value for value in arguments)
        if status := getattr(self._library, name)(*wide):
            self._library.cuGetErrorString(status, ctypes.byref(text := ctypes.c_char_p()))
            raise CudaError(f"{name}: {(text.value or b'error %d' % status).decode()}")

    def make(self, name: str, *arguments: object) -> int:
        """For a function that stores a number through its first argument."""
        self.call(name, ctypes.byref(made := ctypes.c_uint64()), *arguments)
        return made.value


def stay_near(device: Path) -> None:
    """Keeps later threads, and the pages that they touch first, on the device's NUMA node."""
    with suppress(OSError):  # the machine has no such nodes, or this process may use none of that one's CPUs
        near = int((device / "local_cpus").read_text().replace(",", ""), 16)
        os.sched_setaffinity(0, [cpu for cpu in os.sched_getaffinity(0) if near >> cpu & 1])
