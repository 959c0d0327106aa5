"""A process's control groups, of either version."""

from collections.abc import Iterable
from pathlib import Path


def folders(pid: int) -> list[Path]:
    """One for each mounted hierarchy."""
    mounts = []
    for line in Path("/proc/self/mountinfo").read_text(errors="replace").splitlines():
        before, _, after = line.partition(" - ")
        kind, *_, options = after.split()
        if kind in ("cgroup", "cgroup2"):
            root, point = before.split()[3:5]
            mounts.append((set(options.split(",")) if kind == "cgroup" else {""}, root, point))
    found = []
    for line in Path(f"/proc/{pid}/cgroup").read_text().splitlines():
        _, controllers, path = line.split(":", 2)
        for offered, root, point in mounts:
            if offered.issuperset(controllers.split(",")) and Path(path).is_relative_to(root):
                found.append(point / Path(path).relative_to(root))
                break
    return found


def join(pid: int, groups: Iterable[str]) -> None:
    for group in groups:
        Path(group, "cgroup.procs").write_text(str(pid))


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
