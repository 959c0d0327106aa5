"""Finds, while the job runs, all that would make its dump fail."""

import os
import shutil
import stat
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from ranksnap.model.gpu import GpuUse
from ranksnap.model.host import OpenFile
from ranksnap.model.process import Process
from ranksnap.node import cgroups, files, processes, unix_sockets

_PLAIN_DEVICES = ("/dev/null", "/dev/zero", "/dev/full", "/dev/random", "/dev/urandom")
_CARRIED_DEVICES = ("/dev/infiniband/", "/dev/gdrdrv", "/dev/nvidia")
_MASTERS = ("/dev/ptmx", "/dev/pts/ptmx")
_KNOWN_INODES = (
    *("[eventfd]", "[eventpoll]", "[signalfd]", "[timerfd]", "inotify", "[fanotify]", "[pidfd]"),
    "[infinibandevent]",
)
_DELETED = " (deleted)"
_SEE_LIMITS = "or see docs/limits.md."


class Inspection:
    """One pass over the descriptors and mappings of a job's processes."""

    def __init__(self, ranks: Sequence[Process], gpu: GpuUse) -> None:
        self._ranks = ranks
        self._gpu = gpu
        self._descriptors = {rank: list(processes.descriptors(rank.pid)) for rank in ranks}
        self._sockets = {link for held in self._descriptors.values() for _, link in held}
        self._terminals = {
            f"/dev/pts/{_fdinfo(rank, fd).get('tty-index')}"
            for rank, held in self._descriptors.items()
            for fd, link in held
            if link in _MASTERS
        }
        self._peers = unix_sockets.peers()
        self._files: list[OpenFile] = []
        self.problems = list(dict.fromkeys(problem for rank in ranks for problem in self._inspect(rank)))
        self.memory_bytes = sum(_memory(rank) for rank in ranks)

    @property
    def files(self) -> tuple[OpenFile, ...]:
        return files.merge(self._files)

    def shortages(self, node: str, images: Path, shm: Path) -> Iterator[str]:
        need = self.memory_bytes + self._gpu.bytes + shutil.disk_usage(shm).used
        if need > (free := shutil.disk_usage(images).free):
            yield (
                f"{node} has {_mib(free)} free in {images}, and the image needs about {_mib(need)}. "
                "Free some room, or set RANKSNAP_NODE_DIR to a larger disk."
            )
        on_gpu = [rank for rank in self._ranks if rank.job_pid in self._gpu.ranks]
        with suppress(FileNotFoundError, ProcessLookupError):
            room = cgroups.memory_headroom(on_gpu[0].pid) if on_gpu else None
            if room is not None and room < self._gpu.bytes:
                yield (
                    f"{on_gpu[0]} has {_mib(room)} left under its cgroup's memory limit, and its GPU "
                    f"memory needs {_mib(self._gpu.bytes)} there. Give the job more memory."
                )

    def _inspect(self, rank: Process) -> Iterator[str]:
        for fd, link in self._descriptors[rank]:
            with suppress(FileNotFoundError, ProcessLookupError):
                if fault := self._descriptor_fault(rank, fd, link):
                    yield f"{rank} {fault}"
        mapped = {path: span for span, path in processes.mappings(rank.pid)}
        for path, span in mapped.items():
            with suppress(FileNotFoundError, ProcessLookupError, PermissionError):
                if fault := self._file_fault(rank, path, os.stat(f"/proc/{rank.pid}/map_files/{span}"), None):
                    yield f"{rank} {fault}"

    def _descriptor_fault(self, rank: Process, fd: int, link: str) -> str | None:
        link = os.fsencode(link).decode(errors="replace")
        kind, _, name = link.partition(":")
        if link.startswith("/"):
            flags = int(_fdinfo(rank, fd).get("flags", "0"), 8)
            return self._file_fault(rank, link, os.stat(f"/proc/{rank.pid}/fd/{fd}"), flags)
        if name == "[io_uring]":
            return "has an io_uring, which cannot be saved. Turn it off in the library that opens it."
        if kind == "anon_inode" and name not in _KNOWN_INODES:
            return f"has a {name.strip('[]')} descriptor, which cannot be saved. Close it, {_SEE_LIMITS}"
        peer = self._peers.get(int(name.strip("[]"))) if kind == "socket" else None
        if peer and f"socket:[{peer}]" not in self._sockets and _is_stream(rank, fd) and not _ours(peer):
            return (
                f"has a Unix connection (descriptor {fd}) that leads outside the job. Close it, {_SEE_LIMITS}"
            )
        return None

    def _file_fault(self, rank: Process, path: str, found: os.stat_result, flags: int | None) -> str | None:
        if stat.S_ISCHR(found.st_mode) or stat.S_ISBLK(found.st_mode):
            if path.startswith(_CARRIED_DEVICES) or path in (*_PLAIN_DEVICES, *_MASTERS, *self._terminals):
                return None
            if path.startswith("/dev/pts/"):
                return f"has the terminal {path} open, which leads outside the job. Use a pipe or a file."
            return f"has {path} open, which cannot be saved. Close the file, {_SEE_LIMITS}"
        if not path.endswith(_DELETED):
            if stat.S_ISREG(found.st_mode) or stat.S_ISDIR(found.st_mode):
                root = Path(f"/proc/{rank.pid}/root")
                self._files.append(files.describe(root, path, found.st_mode, found.st_size, flags))
        elif found.st_nlink and not path.startswith(("/dev/", "/SYSV", "/memfd:", "/anon_hugepage", "/[")):
            return (
                f"has {path.removesuffix(_DELETED)} open, which was removed but lives on under another "
                f"name, so it is neither saved nor found again. Close the file, {_SEE_LIMITS}"
            )
        return None


def _fdinfo(rank: Process, fd: int) -> dict[str, str]:
    return processes.read_fields(rank.pid, f"fdinfo/{fd}")


def _is_stream(rank: Process, fd: int) -> bool:
    """CRIU connects a datagram socket again by name, as syslog needs."""
    return os.getxattr(f"/proc/{rank.pid}/fd/{fd}", "system.sockprotoname").startswith(b"UNIX-STREAM")


def _ours(inode: int) -> bool:
    return inode in processes.socket_inodes(os.getpid())


def _memory(rank: Process) -> int:
    return int(processes.read_status(rank.pid).get("RssAnon", "0").split()[0]) << 10


def _mib(size: int) -> str:
    return f"{max(size, 0) >> 20:,} MiB"
