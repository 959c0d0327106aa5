"""A process's control groups, of either version."""

import errno
import subprocess
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import IO

from ranksnap.model.errors import StepError
from ranksnap.node.linux import mounts


def folders(pid: int) -> list[Path]:
    """One for each mounted hierarchy."""
    hierarchies = [mount for mount in mounts.table() if mount.kind in ("cgroup", "cgroup2")]
    found = []
    for line in Path(f"/proc/{pid}/cgroup").read_text().splitlines():
        _, controllers, path = line.split(":", 2)
        for mount in hierarchies:
            offered = set(mount.file_system_options) if mount.kind == "cgroup" else {""}
            if offered.issuperset(controllers.split(",")) and Path(path).is_relative_to(mount.root):
                found.append(mount.point / Path(path).relative_to(mount.root))
                break
    return found


def join(pid: int, groups: Iterable[str]) -> None:
    for group in groups:
        with joining(group):
            Path(group, "cgroup.procs").write_text(str(pid))


def entrance(group: str) -> IO[str]:
    """A process that writes 0 to this file joins the group."""
    with joining(group):
        return Path(group, "cgroup.procs").open("w")


@contextmanager
def joining(group: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        closed = error.errno in (errno.EROFS, errno.EACCES, errno.EPERM)
        remedy = (
            "Give the agent write access to the cgroups (in a container, mount /sys/fs/cgroup read-write), "
            "or start `ranksnap run` in the agent's own cgroup."
            if closed
            else "Start `ranksnap run` in a cgroup that stays, and that takes processes."
        )
        raise StepError(
            f"the agent cannot put the job into its caller's cgroup, {group}: {error.strerror}. {remedy}"
        ) from error


def allowed_devices(groups: Iterable[str], devices: Sequence[str]) -> list[str]:
    """Those of the device files that a process in these cgroups may open. None of them is opened.

    In version 2 the rules are BPF programs, so the only way to know them is to ask from inside.
    """
    signs = ("devices.list", "cgroup.controllers")
    ruling = [group for group in groups if any(Path(group, name).exists() for name in signs)]
    if not (ruling and devices):
        return list(devices)
    script = 'read -r _; for file; do if [ -r "$file" ] && [ -w "$file" ]; then echo "$file"; fi; done'
    command = ["/bin/sh", "-c", script, "sh", *devices]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, env={}) as probe:
        join(probe.pid, ruling)
        allowed = probe.communicate("\n")[0].splitlines()
    if probe.returncode:
        raise StepError(f"the check of the devices that {ruling[0]} allows was killed. Try again.")
    return allowed


def memory_headroom(pid: int) -> int | None:
    """The bytes that a process can still take before a limit ends it, or None if there is no limit."""
    rooms = []
    for folder in folders(pid):
        for group in (folder, *folder.parents):
            for name, used in (
                ("memory.max", ("anon", "shmem")),
                ("memory.limit_in_bytes", ("total_rss", "total_shmem")),
            ):
                if (group / name).exists() and (limit := (group / name).read_text().strip()) != "max":
                    # The page cache gives way, so only what cannot be reclaimed counts as used.
                    stat = dict(line.split() for line in (group / "memory.stat").read_text().splitlines())
                    rooms.append(int(limit) - sum(int(stat.get(key, 0)) for key in used))
    return min(rooms, default=None)
