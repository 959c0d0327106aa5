"""Makes a job's kernel look like one without io_uring, which CRIU cannot dump.

Libraries then fall back to epoll. No variable would do: torchrun's store opens a ring whatever is set.
"""

import ctypes
import os
import struct

_IO_URING_SETUP = 425  # the same on every architecture
_PR_SET_SECCOMP, _MODE_FILTER = 22, 2

_LOAD, _JUMP_IF_EQUAL, _RETURN = 0x20, 0x15, 0x06
_FAIL_WITH_ENOSYS, _ALLOW = 0x00050026, 0x7FFF0000
_FILTER = (
    (_LOAD, 0, 0, 0),  # the call's number
    (_JUMP_IF_EQUAL, 0, 1, _IO_URING_SETUP),
    (_RETURN, 0, 0, _FAIL_WITH_ENOSYS),
    (_RETURN, 0, 0, _ALLOW),
)


def hide() -> None:
    """From this process and all its descendants, also after a restore. Needs root."""
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *line) for line in _FILTER))
    program = struct.pack("HP", len(_FILTER), ctypes.addressof(code))
    if ctypes.CDLL(None, use_errno=True).prctl(_PR_SET_SECCOMP, ctypes.c_ulong(_MODE_FILTER), program):
        raise OSError(number := ctypes.get_errno(), f"seccomp: {os.strerror(number)}")
