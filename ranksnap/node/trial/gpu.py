"""A rank's GPU, and buffers on it."""

import ctypes
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

from ranksnap.node.holder.cuda import Cuda, CudaError
from ranksnap.node.trial.exercise import Lacking, Pace, pace
from ranksnap.node.trial.pattern import BLOCK

_THREADS = 256
_HAS_DMA_BUF, _AS_DMA_BUF = 124, 1
# One thread for each byte. It waits for nothing, so no checkpoint can catch it waiting for a peer.
COPY_BYTES = f"""
.version 6.0
.target sm_52
.address_size 64
.visible .entry copy_bytes(.param .u64 target, .param .u64 source, .param .u64 count)
{{
    .reg .pred %past;
    .reg .b16 %byte;
    .reg .b32 %index;
    .reg .b64 %at, %to, %from, %size;
    ld.param.u64 %to, [target];
    ld.param.u64 %from, [source];
    ld.param.u64 %size, [count];
    mov.u32 %index, %tid.x;
    cvt.u64.u32 %at, %index;
    mov.u32 %index, %ctaid.x;
    mad.wide.u32 %at, %index, {_THREADS}, %at;
    setp.ge.u64 %past, %at, %size;
    @%past bra DONE;
    add.u64 %from, %from, %at;
    add.u64 %to, %to, %at;
    ld.u8 %byte, [%from];
    st.u8 [%to], %byte;
DONE:
    ret;
}}
""".encode()


class Gpu(Cuda):
    """Like a framework's rank it sees all of the node's GPUs, and has a context on one."""

    def __init__(self, uuid: str) -> None:
        self._library = ctypes.CDLL("libcuda.so.1")
        self.call("cuInit", 0)
        self._device = self._find(uuid)
        self._context = self.make("cuDevicePrimaryCtxRetain", self._device)
        self.join()
        module = self.make("cuModuleLoadData", COPY_BYTES)
        self._kernel = self.make("cuModuleGetFunction", module, b"copy_bytes")
        self._scratch = self.make("cuMemAlloc_v2", BLOCK)
        self._lock = threading.Lock()

    def allocate(self, size: int) -> int:
        with self._turn():
            return self.make("cuMemAlloc_v2", size)

    def read(self, address: int, size: int) -> bytes:
        with self._turn():
            self.call("cuMemcpy", found := ctypes.create_string_buffer(size), address, size)
        return found.raw

    def write(self, address: int, data: bytes) -> None:
        """At most a block. It goes by way of a kernel, to show that kernels still run."""
        with self._turn():
            self.call("cuMemcpy", self._scratch, data, len(data))
            self._copy(address, self._scratch, len(data))

    def measure(self) -> Pace:
        """Copies from the host, and a kernel from its launch to its end."""
        data = bytes(BLOCK)

        def upload(count: int) -> None:
            for _ in range(count):
                self.call("cuMemcpy", self._scratch, data, BLOCK)
            self.call("cuCtxSynchronize")

        with self._turn():
            return pace(upload, BLOCK, partial(self._copy, self._scratch, self._scratch + 1, 1))

    def dma_buf(self, address: int, size: int) -> int:
        with self._turn():
            try:
                if not self.make("cuDeviceGetAttribute", _HAS_DMA_BUF, self._device):
                    raise Lacking("the GPU's driver offers no dma-buf")
                return self.make("cuMemGetHandleForAddressRange", address, size, _AS_DMA_BUF, 0)
            except CudaError as error:
                raise Lacking(str(error)) from None

    @contextmanager
    def _turn(self) -> Iterator[None]:
        with self._lock:
            self.join()
            yield

    def _copy(self, target: int, source: int, size: int) -> None:
        values = [ctypes.c_uint64(value) for value in (target, source, size)]
        arguments = (ctypes.c_void_p * len(values))(*map(ctypes.addressof, values))
        blocks = -(-size // _THREADS)
        self.call("cuLaunchKernel", self._kernel, blocks, 1, 1, _THREADS, 1, 1, 0, 0, arguments, 0)
        self.call("cuCtxSynchronize")

    def _find(self, uuid: str) -> int:
        for ordinal in range(self.make("cuDeviceGetCount")):
            device = self.make("cuDeviceGet", ordinal)
            self.call("cuDeviceGetUuid_v2", found := ctypes.create_string_buffer(16), device)
            if found.raw.hex() == uuid.removeprefix("GPU-").replace("-", ""):
                return device
        raise CudaError(f"CUDA does not show {uuid}")


class GpuBuffer:
    def __init__(self, gpu: Gpu, size: int) -> None:
        self.gpu, self.address, self.size = gpu, gpu.allocate(size), size

    def read(self, offset: int, size: int) -> bytes:
        return self.gpu.read(self.address + offset, size)

    def write(self, offset: int, data: bytes) -> None:
        self.gpu.write(self.address + offset, data)

    def measure(self) -> Pace:
        return self.gpu.measure()
