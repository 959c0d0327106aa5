"""What a checkpoint notes of a file, so that a target's can be compared with it."""

import hashlib
import os
import stat
from collections.abc import Collection
from contextlib import suppress
from typing import Literal

from ranksnap.model.host import Detail, OpenFile, Role, Use
from ranksnap.node.job_files import digests
from ranksnap.node.job_files.root import Found, JobRoot

_STRICTEST_FIRST: dict[Role, tuple[Use, Detail | None]] = {
    "shared": ("mapped", "shared"),
    "mapped": ("mapped", None),
    "updated": ("written", "updated"),
    "written": ("written", None),
    "read": ("read", None),
    "bound": ("folder", "bound"),
    "folder": ("folder", None),
    "watched": ("folder", "watched"),
    "named": ("folder", "named"),
    "peer": ("folder", "peer"),
    "closed": ("folder", "closed"),
}
_KERNELS = "/sys/"


def shown(path: str) -> str:
    return os.fsencode(path).decode(errors="backslashreplace")


def bare(path: str, roles: Collection[Role], size: int = 0) -> OpenFile:
    """Of a file that has not been looked at."""
    use, detail = _use(path, roles, stat.S_IFREG)
    return OpenFile(path=shown(path), raw=_raw(path), size=size, use=use, detail=detail)


def describe(
    root: JobRoot,
    path: str,
    roles: Collection[Role],
    found: Found,
    carried: Literal["made", "used"] | None = None,
    working: bool = False,
) -> OpenFile:
    """Reads no more than samples, so it may be called in the pause."""
    now = found.stat
    use, detail = _use(path, roles, now.st_mode)
    sample = digest = spread = None
    if use == "mapped" and not detail:
        digest = digests.remembered(root, found)
    needs_spread, needs_sample = use == "mapped" and not digest, use == "read" or carried
    if stat.S_ISLNK(now.st_mode):
        sample = link_sample(found)
    elif needs_spread or needs_sample:
        with suppress(OSError), root.reading(found) as fd:
            spread = digests.of_spread(fd, now.st_size) if needs_spread else None
            sample = digests.of_ends(fd, now.st_size) if needs_sample else None
    return OpenFile(
        path=shown(path),
        raw=_raw(path),
        size=now.st_size if stat.S_ISREG(now.st_mode) else 0,
        holes=max(now.st_size - now.st_blocks * 512, 0) if carried and stat.S_ISREG(now.st_mode) else 0,
        use=use,
        detail=detail,
        mode=now.st_mode,
        uid=now.st_uid,
        identity=found.identity,
        modified=now.st_mtime_ns,
        changed=now.st_ctime_ns,
        sample=sample,
        digest=digest,
        spread=spread,
        carried=carried,
        working=working,
    )


def link_sample(found: Found) -> str:
    return hashlib.sha256(os.readlink(b"", dir_fd=found.fd)).hexdigest()


def _raw(path: str) -> str | None:
    return None if shown(path).encode() == (raw := os.fsencode(path)) else raw.hex()


def _use(path: str, roles: Collection[Role], mode: int) -> tuple[Use, Detail | None]:
    if "mapped" in roles and ("written" in roles or "updated" in roles):
        return _STRICTEST_FIRST["shared"]
    use, detail = next(pair for role, pair in _STRICTEST_FIRST.items() if role in roles)
    if use != "folder" and (stat.S_ISDIR(mode) or path.startswith(_KERNELS)):
        return "folder", None  # it has no contents to compare
    return use, detail
