"""Loads the programs of `native/sockets`, through libbpf."""

import ctypes
import ipaddress
import os
import struct
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import cache
from pathlib import Path

from ranksnap.model.errors import StepError
from ranksnap.model.whereabouts import Protocol

ENDPOINT = struct.Struct("=16sHH")
"""A packed address, a protocol's number and a port."""
PROTOCOLS: dict[Protocol, int] = {"tcp": 6, "udp": 17}

_KERNEL_TYPES = Path("/sys/kernel/btf/vmlinux")
_TRACE_ITER = 28
_RETURN_POINTERS = ("bpf_object__open_file", "bpf_object__find_map_by_name", "bpf_object__next_program")


def packed(ip: str) -> bytes:
    return ipaddress.IPv6Address(ip if ":" in ip else f"::ffff:{ip}").packed


def unpacked(address: bytes) -> str:
    ip = ipaddress.IPv6Address(address)
    return str(ip.ipv4_mapped or ip)


@cache
def _library(tools: Path) -> ctypes.CDLL:
    library = ctypes.CDLL(str(tools / "bpf/libbpf.so.1"), use_errno=True)
    for name in _RETURN_POINTERS:
        getattr(library, name).restype = ctypes.c_void_p
    return library


class Programs:
    """One object file, for the tasks of one PID namespace. Links and their tables outlive it."""

    def __init__(self, library: ctypes.CDLL, handle: ctypes.c_void_p) -> None:
        self._library = library
        self._handle = handle

    def call(self, name: str, *arguments: object) -> int:
        result: int | None = getattr(self._library, name)(*arguments)
        if result is None or result < 0:
            raise StepError(f"the kernel refused ranksnap's BPF programs: {os.strerror(ctypes.get_errno())}")
        return result

    def load(self, namespace: int, tables: Mapping[str, Mapping[bytes, bytes]]) -> None:
        constant = struct.pack("=I", namespace)
        self.call("bpf_map__set_initial_value", self._table(".rodata"), constant, ctypes.c_size_t(4))
        for name, rows in tables.items():
            self.call("bpf_map__set_max_entries", self._table(name), max(1, len(rows)))
        self.call("bpf_object__load", self._handle)
        for name, rows in tables.items():
            if rows:
                fd, count = self.call("bpf_map__fd", self._table(name)), ctypes.c_uint(len(rows))
                columns = b"".join(rows), b"".join(rows.values())
                self.call("bpf_map_update_batch", fd, *columns, ctypes.byref(count), None)

    def attach(self, cgroup: int) -> list[int]:
        """The programs stay attached for as long as these descriptors are open."""
        with ExitStack() as undo:
            links = []
            for program in self._programs():
                fd = self.call("bpf_program__fd", program)
                hook = self.call("bpf_program__expected_attach_type", program)
                links.append(self.call("bpf_link_create", fd, cgroup, hook, None))
                undo.callback(os.close, links[-1])
            undo.pop_all()
        return links

    def iterate(self) -> bytes:
        """What the one program, an iterator, writes."""
        (program,) = self._programs()
        link = self.call("bpf_link_create", self.call("bpf_program__fd", program), 0, _TRACE_ITER, None)
        with open(link, "rb"), open(self.call("bpf_iter_create", link), "rb", buffering=0) as listing:
            parts = []
            while (part := listing.read(1 << 16)) != b"":  # None after a million files with nothing to say
                parts.append(part or b"")
            return b"".join(parts)

    def _table(self, name: str) -> ctypes.c_void_p:
        return ctypes.c_void_p(self.call("bpf_object__find_map_by_name", self._handle, name.encode()))

    def _programs(self) -> Iterator[ctypes.c_void_p]:
        program = None
        while address := self._library.bpf_object__next_program(self._handle, program):
            yield (program := ctypes.c_void_p(address))


@contextmanager
def loaded(
    tools: Path, name: str, namespace: int, tables: Mapping[str, Mapping[bytes, bytes]]
) -> Iterator[Programs]:
    """`namespace` is the inode of the job's PID namespace."""
    if not _KERNEL_TYPES.exists():
        raise StepError(f"its kernel was built without CONFIG_DEBUG_INFO_BTF, and has no {_KERNEL_TYPES}")
    if not (file := tools / f"bpf/{name}.o").exists():
        raise StepError(f"{file} is missing, which `ranksnap setup` builds")
    library = _library(tools)
    if not (handle := ctypes.c_void_p(library.bpf_object__open_file(bytes(file), None))):
        raise StepError(f"{file} is damaged, and `ranksnap setup` builds it")
    try:
        (programs := Programs(library, handle)).load(namespace, tables)
        yield programs
    finally:
        library.bpf_object__close(handle)
