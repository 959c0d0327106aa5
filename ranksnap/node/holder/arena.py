"""A GPU's blocks, mapped one behind the other, and the place of each of their pages in the file."""

import ctypes
import os
import re
import struct
from collections.abc import Iterator, Sequence
from itertools import accumulate, groupby, pairwise
from typing import NamedTuple

from ranksnap.node.holder.cuda import Cuda

PAGE = 2 << 20

_PINNED, _BY_DESCRIPTOR, _ON_DEVICE, _ON_HOST_NUMA, _READ_WRITE, _HAS_GPUDIRECT = 1, 1, 1, 3, 3, 110
_PROPERTIES, _ACCESS = struct.Struct("iiii8xxB6x"), struct.Struct("iii")
_THREADS = 1024
# One block of threads for each page. Each thread reads 16 bytes at a time, until some are not zero.
_FIND_DATA = f"""
.version 6.0
.target sm_52
.address_size 64
.visible .entry find_data(.param .u64 base, .param .u64 flags)
{{
    .reg .pred %test;
    .reg .b16 %one;
    .reg .b32 %index;
    .reg .b64 %at, %end, %flag, %low, %high;
    ld.param.u64 %at, [base];
    ld.param.u64 %flag, [flags];
    mov.u32 %index, %ctaid.x;
    mad.wide.u32 %flag, %index, 1, %flag;
    mad.wide.u32 %at, %index, {PAGE}, %at;
    add.u64 %end, %at, {PAGE};
    mov.u32 %index, %tid.x;
    mad.wide.u32 %at, %index, 16, %at;
NEXT:
    ld.v2.u64 {{%low, %high}}, [%at];
    or.b64 %low, %low, %high;
    setp.ne.u64 %test, %low, 0;
    @%test bra FOUND;
    add.u64 %at, %at, {16 * _THREADS};
    setp.lt.u64 %test, %at, %end;
    @%test bra NEXT;
    ret;
FOUND:
    mov.u16 %one, 1;
    st.u8 [%flag], %one;
    ret;
}}
""".encode()


class Block(NamedTuple):
    size: int
    numa: int | None
    """For host memory."""


class Piece(NamedTuple):
    offset: int
    """In the file, which holds only the pages that have data."""
    address: int
    size: int


class Arena:
    def __init__(self, cuda: Cuda) -> None:
        self._cuda = cuda
        self._blocks: list[Block] = []
        self._handles: list[int] = []
        self._base = self._size = self._kernel = 0

    def take(self, blocks: Sequence[Block], descriptors: Sequence[int]) -> None:
        for block, descriptor in zip(blocks, descriptors, strict=True):
            self._handles.append(
                self._cuda.make("cuMemImportFromShareableHandle", descriptor, _BY_DESCRIPTOR)
            )
            self._blocks.append(block)
            os.close(descriptor)

    def create(self, block: Block) -> int:
        """Returns a descriptor of the new memory."""
        cuda, where = self._cuda, (_ON_DEVICE, 0) if block.numa is None else (_ON_HOST_NUMA, block.numa)
        gpudirect = block.numa is None and cuda.make("cuDeviceGetAttribute", _HAS_GPUDIRECT, 0)
        properties = _PROPERTIES.pack(_PINNED, _BY_DESCRIPTOR, *where, gpudirect)
        self._handles.append(handle := cuda.make("cuMemCreate", block.size, properties, 0))
        self._blocks.append(block)
        return cuda.make("cuMemExportToShareableHandle", handle, _BY_DESCRIPTOR, 0)

    def map(self) -> None:
        cuda, self._size = self._cuda, sum(block.size for block in self._blocks)
        self._base = cuda.make("cuMemAddressReserve", self._size, 0, 0, 0)
        for start, block, handle in zip(self._starts(), self._blocks, self._handles, strict=False):
            cuda.call("cuMemMap", self._base + start, block.size, 0, handle, 0)
        for address, size in self._stretches():
            cuda.call("cuMemSetAccess", address, size, _ACCESS.pack(_ON_DEVICE, 0, _READ_WRITE), 1)

    def clear(self) -> None:
        """The driver does not promise that new memory is free of its last user's data."""
        for address, size in self._stretches():
            self._cuda.call("cuMemsetD8_v2", address, 0, size)
        self._cuda.call("cuCtxSynchronize")

    def find_data(self) -> bytes:
        """A byte for each page: 1 if it holds anything but zeros."""
        cuda, pages = self._cuda, self._size // PAGE
        if not self._kernel:
            module = cuda.make("cuModuleLoadData", _FIND_DATA)
            self._kernel = cuda.make("cuModuleGetFunction", module, b"find_data")
        flags = cuda.make("cuMemAlloc_v2", pages)
        values = [ctypes.c_uint64(self._base), ctypes.c_uint64(flags)]
        arguments = (ctypes.c_void_p * len(values))(*map(ctypes.addressof, values))
        cuda.call("cuMemsetD8_v2", flags, 0, pages)
        cuda.call("cuLaunchKernel", self._kernel, pages, 1, 1, _THREADS, 1, 1, 0, 0, arguments, 0)
        cuda.call("cuMemcpy", found := ctypes.create_string_buffer(pages), flags, pages)
        cuda.call("cuMemFree_v2", flags)
        return found.raw

    def pieces(self, has_data: bytes, stride: int) -> Iterator[Piece]:
        """In the file's order. None crosses the end of a block, or a multiple of `stride` in the file."""
        if len(has_data) * PAGE != self._size:
            raise ValueError("the map of pages does not fit the blocks")
        offset, runs = 0, re.compile(rb"[^\0]+")
        for first, last in pairwise(self._starts()):
            for run in runs.finditer(has_data, first // PAGE, last // PAGE):
                at, end = run.start() * PAGE, run.end() * PAGE
                while size := min(end - at, stride - offset % stride):
                    yield Piece(offset, self._base + at, size)
                    at, offset = at + size, offset + size

    def let_go(self) -> None:
        if self._base:
            self._cuda.call("cuMemUnmap", self._base, self._size)
            self._cuda.call("cuMemAddressFree", self._base, self._size)
        for handle in self._handles:
            self._cuda.call("cuMemRelease", handle)
        self._blocks, self._handles, self._base = [], [], 0

    def _starts(self) -> Iterator[int]:
        return accumulate((block.size for block in self._blocks), initial=0)

    def _stretches(self) -> Iterator[tuple[int, int]]:
        """Neighbours that lie in the same place, which one call can take together."""
        address = self._base
        for _, blocks in groupby(self._blocks, lambda block: block.numa):
            yield address, (size := sum(block.size for block in blocks))
            address += size
