"""A job's seccomp filters: those of its container, and one that hides io_uring."""

import ctypes
import struct

from ranksnap.node.linux import syscalls

_IO_URING_SETUP = 425  # the same on every architecture
_LOAD, _JUMP_IF_EQUAL, _RETURN = 0x20, 0x15, 0x06
_FAIL_WITH_ENOSYS, _ALLOW = 0x00050026, 0x7FFF0000
_INSTRUCTION = struct.Struct("HBBI")

NO_IO_URING = b"".join(
    _INSTRUCTION.pack(*line)
    for line in (
        (_LOAD, 0, 0, 0),  # the call's number
        (_JUMP_IF_EQUAL, 0, 1, _IO_URING_SETUP),
        (_RETURN, 0, 0, _FAIL_WITH_ENOSYS),
        (_RETURN, 0, 0, _ALLOW),
    )
)
"""CRIU cannot dump an io_uring. No variable would do: torchrun's store opens a ring whatever is set."""

_MODE_FILTER = 2


def install(program: bytes) -> None:
    """For this process and all its descendants, also after a restore."""
    code = ctypes.create_string_buffer(program)
    header = ctypes.create_string_buffer(
        struct.pack("HP", len(program) // _INSTRUCTION.size, ctypes.addressof(code))
    )
    syscalls.prctl(syscalls.PR_SET_SECCOMP, _MODE_FILTER, ctypes.addressof(header))
