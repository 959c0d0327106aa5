"""Runs a program as another user, who can reach the given folders even below a closed one.

    python unprivileged.py UID GID FOLDER... -- PROGRAM ARG...

In a mount namespace of the program's own, an empty folder covers each ancestor that the user may not
enter, and the given folders are mounted back at their paths. No permission is changed.
"""

import ctypes
import os
import stat
import sys
from pathlib import Path

_CLONE_NEWNS = 0x20000
_MS_BIND, _MS_REC, _MS_SLAVE = 0x1000, 0x4000, 0x80000
_libc = ctypes.CDLL(None, use_errno=True)


def _check(result: int, what: str) -> None:
    if result != 0:
        sys.exit(f"cannot {what}: {os.strerror(ctypes.get_errno())}")


def _mount(source: str, target: Path, kind: bytes | None, flags: int, options: bytes | None = None) -> None:
    result = _libc.mount(os.fsencode(source), bytes(target), kind, ctypes.c_ulong(flags), options)
    _check(result, f"mount {target}")


def _closed_ancestor(folder: Path) -> Path | None:
    return next((up for up in reversed(folder.parents) if not up.stat().st_mode & stat.S_IXOTH), None)


def _expose(folders: list[Path]) -> None:
    if not any(map(_closed_ancestor, folders)):
        return
    _check(_libc.unshare(_CLONE_NEWNS), "make a mount namespace")
    _mount("none", Path("/"), None, _MS_REC | _MS_SLAVE)
    handles = {folder: os.open(folder, os.O_PATH) for folder in folders}
    for closed in set(filter(None, map(_closed_ancestor, folders))):
        _mount("tmpfs", closed, b"tmpfs", 0, b"mode=755")
    umask = os.umask(0o022)
    for folder, handle in handles.items():
        if not folder.exists():
            folder.mkdir(parents=True)
            _mount(f"/proc/self/fd/{handle}", folder, None, _MS_BIND | _MS_REC)
    os.umask(umask)


def main(arguments: list[str]) -> None:
    split = arguments.index("--")
    uid, gid, *folders = arguments[:split]
    _expose([Path(folder) for folder in folders])
    os.setgroups([])
    os.setgid(int(gid))
    os.setuid(int(uid))
    os.execv(arguments[split + 1], arguments[split + 1 :])


if __name__ == "__main__":
    main(sys.argv[1:])
