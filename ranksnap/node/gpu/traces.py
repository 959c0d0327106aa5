"""What /proc shows of a process's use of CUDA, at no cost to it."""

import re
from pathlib import Path

from ranksnap.model.process import Process

_LIBCUDA = re.compile(rb"/libcuda\.so[.\d]*( \(deleted\))?$", re.MULTILINE)


def _read(process: Process, name: str) -> bytes:
    try:
        return Path(f"/proc/{process.pid}/{name}").read_bytes()
    except (FileNotFoundError, ProcessLookupError):
        return b""


def _run_state(process: Process) -> bytes:
    return _read(process, "stat").rpartition(b") ")[2][:1]


def alive(process: Process) -> bool:
    # A dying process loses its memory, and so its command line, well before it is a zombie.
    return _run_state(process) not in (b"", b"Z", b"X") and bool(_read(process, "statm").strip(b"0 \n"))


def stopped(process: Process) -> bool:
    """The driver's calls are served by a thread of the target, so they would wait for ever."""
    return _run_state(process) in (b"T", b"t")


def loads_cuda(process: Process) -> bool:
    maps = _read(process, "maps")
    return b"/libcuda.so" in maps and _LIBCUDA.search(maps) is not None
