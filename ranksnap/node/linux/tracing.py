"""What only a debugger can do to a thread: list its signals and filters, and make it call the kernel."""

import ctypes
import mmap
import os
import signal
import struct
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import NamedTuple

from ranksnap.node.linux import processes, syscalls

_DETACH, _SYSCALL = 17, 24
_GET_REGISTERS, _SET_REGISTERS, _SEIZE, _INTERRUPT = 0x4204, 0x4205, 0x4206, 0x4207
_PEEK_SIGNALS, _GET_MASK, _SET_MASK, _GET_FILTER = 0x4209, 0x420A, 0x420B, 0x420C
_MARK_CALLS, _AT_CALL = 1, signal.SIGTRAP | 0x80
_GENERAL_REGISTERS = 1
_ALL_CHILDREN = 0x40000000
_SIGINFO_SIZE = 128
_INSTRUCTION_SIZE, _MOST_INSTRUCTIONS = 8, 4096
_ROOM = 8192
_LAST_ERRNO = 4095


class _Machine(NamedTuple):
    """Registers are given by their places in the kernel's `user_regs_struct`."""

    instruction: bytes
    registers: int
    counter: int
    number: int
    arguments: tuple[int, ...]
    result: int
    column: int
    """In the table of calls."""


_MACHINES = {
    "x86_64": _Machine(b"\x0f\x05", 27, 16, 10, (14, 13, 12, 7, 9, 8), 10, column=0),
    "aarch64": _Machine(b"\x01\x00\x00\xd4", 34, 32, 8, (0, 1, 2, 3, 4, 5), 0, column=1),
}
_CALLS = {
    "arch_prctl": (158,),
    "close": (3, 57),
    "connect": (42, 203),
    "dup3": (292, 24),
    "flock": (73, 32),
    "lseek": (8, 62),
    "mmap": (9, 222),
    "munmap": (11, 215),
    "openat": (257, 56),
}


@contextmanager
def attached(tid: int) -> Iterator[None]:
    """Holds the thread meanwhile. One that was stopped stays so."""
    syscalls.ptrace(_SEIZE, tid, 0, _MARK_CALLS)
    syscalls.ptrace(_INTERRUPT, tid)
    status = _wait(tid)
    try:
        yield
    finally:
        syscalls.ptrace(_DETACH, tid, 0, _signal_of(status))


def _wait(tid: int) -> int:
    if not os.WIFSTOPPED(status := os.waitpid(tid, _ALL_CHILDREN)[1]):
        raise ProcessLookupError(f"thread {tid} has ended")
    return status


def _signal_of(status: int) -> int:
    """The signal that the thread was about to take, if that is why it stopped."""
    return 0 if status >> 16 else os.WSTOPSIG(status)


def queued_signals(tid: int) -> list[bytes]:
    """The `siginfo` of each: the thread's own, and its process's."""
    found, room = list[bytes](), ctypes.create_string_buffer(_SIGINFO_SIZE)
    with attached(tid):
        for shared in (0, 1):
            which = (ctypes.c_uint32 * 4)(0, 0, shared, 1)
            while syscalls.ptrace(_PEEK_SIGNALS, tid, ctypes.addressof(which), ctypes.addressof(room)):
                found.append(room.raw)
                which[0] += 1
    return found


def seccomp_filters(pid: int) -> list[bytes]:
    found, room = list[bytes](), ctypes.create_string_buffer(_MOST_INSTRUCTIONS * _INSTRUCTION_SIZE)
    with attached(pid), suppress(FileNotFoundError):
        while True:
            length = syscalls.ptrace(_GET_FILTER, pid, len(found), ctypes.addressof(room))
            found.append(room.raw[: length * _INSTRUCTION_SIZE])
    return found


class Puppet:
    """A stopped process that makes system calls for us, with its own rights and among its own files."""

    def __init__(self, pid: int, memory: int) -> None:
        self._pid = pid
        self._memory = memory
        self._machine = machine = _MACHINES[os.uname().machine]
        self._saved = self._registers(_GET_REGISTERS, [0] * machine.registers)
        start, end, *_ = next(m for m in processes.mappings(pid, " [vdso]") if m.name == "[vdso]")
        self._instruction = start + os.pread(memory, end - start, start).index(machine.instruction)

    @classmethod
    @contextmanager
    def of(cls, pid: int) -> Iterator["Puppet"]:
        mask, everything = ctypes.c_uint64(), ctypes.c_int64(-1)
        with attached(pid), open(f"/proc/{pid}/mem", "r+b", buffering=0) as memory:
            puppet = cls(pid, memory.fileno())
            syscalls.ptrace(_GET_MASK, pid, ctypes.sizeof(mask), ctypes.addressof(mask))
            syscalls.ptrace(_SET_MASK, pid, ctypes.sizeof(mask), ctypes.addressof(everything))
            try:
                yield puppet
            finally:
                puppet._registers(_SET_REGISTERS, puppet._saved)
                syscalls.ptrace(_SET_MASK, pid, ctypes.sizeof(mask), ctypes.addressof(mask))

    def call(self, name: str, *arguments: int) -> int:
        machine, registers = self._machine, list(self._saved)
        registers[machine.counter] = self._instruction
        registers[machine.number] = _CALLS[name][machine.column]
        for place, value in zip(machine.arguments, arguments, strict=False):
            registers[place] = value
        self._registers(_SET_REGISTERS, registers)
        for _ in ("entry", "exit"):
            pending = 0
            while pending != _AT_CALL:  # only SIGSTOP can come between, and it is passed on
                syscalls.ptrace(_SYSCALL, self._pid, 0, pending)
                pending = _signal_of(_wait(self._pid))
        result = self._registers(_GET_REGISTERS, registers)[machine.result]
        if -_LAST_ERRNO <= result < 0:
            raise OSError(-result, os.strerror(-result))
        return result

    @contextmanager
    def holding(self, data: bytes) -> Iterator[int]:
        """The address, in the process, of a copy with a null byte after it."""
        flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS
        address = self.call("mmap", 0, _ROOM, mmap.PROT_READ | mmap.PROT_WRITE, flags, -1, 0)
        try:
            os.pwrite(self._memory, data[: _ROOM - 1], address)
            yield address
        finally:
            self.call("munmap", address, _ROOM)

    def _registers(self, request: int, values: list[int]) -> list[int]:
        room = (ctypes.c_int64 * len(values))(*values)
        vector = ctypes.create_string_buffer(struct.pack("PN", ctypes.addressof(room), ctypes.sizeof(room)))
        syscalls.ptrace(request, self._pid, _GENERAL_REGISTERS, ctypes.addressof(vector))
        return list(room)
