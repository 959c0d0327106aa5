"""Debian's files for the nodes and their images, in three folders that lie on top of each other.

The packages are only unpacked. Installing them would take five times as long, and nothing here needs it.
"""

import os
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

from ranksnap.toolchain import apt
from ranksnap.toolchain.cache import built, digest, scratch
from ranksnap.toolchain.commands import Say, run

HOST_PACKAGES = ("debian-archive-keyring", "xz-utils")
_SUITE = "trixie"
"""The newest, since the nodes' glibc must be as new as the one that this machine built CRIU with."""
_PACKAGES = {
    "base": ("base-files", "dash", "coreutils", "util-linux", "grep", "sed", "findutils", "tar"),
    "python": ("python3",),
    "node": (
        "systemd",
        "containerd",
        "containernetworking-plugins",
        "iproute2",
        "nftables",
        "procps",
        "tini",
    ),
}
_UNWANTED = ("./usr/share/doc", "./usr/share/man", "./usr/share/info", "./usr/share/locale")
_ACCOUNTS = {
    "etc/passwd": "root:x:0:0::/root:/bin/sh\nnobody:x:65534:65534::/nonexistent:/bin/false\n",
    "etc/group": "root:x:0:\ntty:x:5:\nnogroup:x:65534:\n",
}
_UNPACK = 'dpkg-deb --fsys-tarfile "$0" | tar --extract --keep-directory-symlink "$@"'


def unpacked(say: Say) -> Path:
    """The folder that holds `base`, `python` and `node`. Each has what those before it lack."""
    recipe = digest(_SUITE, repr(_PACKAGES), repr(_ACCOUNTS))
    return built(f"kubernetes-debian-{recipe}", partial(_unpack_all, say=say))


def _unpack_all(folder: Path, say: Say) -> None:
    say(f"Unpacking Debian {_SUITE} for the nodes and their images (once)")
    folder.chmod(0o700)  # it holds set-uid programs
    with scratch() as work, ThreadPoolExecutor(os.cpu_count()) as pool:
        suite, seen = apt.Suite("deb", apt.mirror(say), _SUITE, work), set[Path]()
        unpacking = []
        for name, packages in _PACKAGES.items():
            new = set(suite.download_with_dependencies(packages)) - seen
            seen |= new
            run("mkdir", folder / name)
            unpacking += [pool.submit(_unpack, package, folder / name) for package in new]
        for each in unpacking:
            each.result()
    base = folder / "base"
    for name, text in _ACCOUNTS.items():
        (base / name).write_text(text)
        (base / name).chmod(0o644)
    (base / "var/run").rmdir()
    (base / "var/run").symlink_to("/run")
    _compile_python(folder)


def _unpack(package: Path, root: Path) -> None:
    run("sh", "-c", _UNPACK, package, *(f"--exclude={path}" for path in _UNWANTED), cwd=root)


def _compile_python(folder: Path) -> None:
    """Or each container would, and would count the result among its own files."""
    libraries = [next(folder.glob(f"{part}/usr/lib/*-linux-gnu")) for part in ("base", "python")]
    loader, python = next(libraries[0].glob("ld-linux*")), folder / "python/usr/bin/python3"
    standard = next(folder.glob("python/usr/lib/python3.*"))
    search = os.pathsep.join(map(str, libraries))
    run(loader, "--library-path", search, python, "-I", "-S", "-m", "compileall", "-qq", standard)
