"""A copy of ranksnap, with its Python and its C library, that runs wherever there is a /bin/sh.

It is what a container mounts, and what a node without Python runs its agent from.
"""

import os
import re
import shutil
import sys
import sysconfig
from collections.abc import Iterable
from pathlib import Path

import ranksnap
from ranksnap.model.errors import Refused
from ranksnap.toolchain.commands import run

# It sets no variable, since a job inherits them all. `sys.executable` is this script.
_PYTHON = """#!/bin/sh
here=$(cd -P "${0%/*}/.." && pwd)
exec "$here/lib/ld.so" --library-path "$here/lib" --argv0 "$here/bin/python" "$here/lib/python" "$@"
"""
_RANKSNAP = """#!/bin/sh
exec "${0%/*}/python" -B -m ranksnap "$@"
"""
_SEARCH = ("../lib/standard", "../lib/standard/lib-dynload", "../lib/packages")
_UNUSED = ("site-packages", "dist-packages", "test", "idlelib", "tkinter", "ensurepip", "config-*")
_FOR_WHEELS = (
    *("libdl.so.2", "libpthread.so.0", "librt.so.1", "libutil.so.1", "libresolv.so.2"),
    *("libgcc_s.so.1", "libstdc++.so.6"),
)


def lay_out(out: Path) -> None:
    if out.exists() and any(out.iterdir()):
        raise Refused(f"{out} is not empty, and jobs may be using it. Name a new folder.")
    (lib := out / "lib").mkdir(parents=True)
    python = Path(sys.executable).resolve()
    shutil.copy(python, lib / "python")
    _copy(Path(sysconfig.get_path("stdlib")), lib / "standard", _UNUSED)
    _copy(Path(sysconfig.get_path("purelib")), lib / "packages", ("ranksnap", "*.pth", "__editable__*"))
    drafts = shutil.ignore_patterns("*.pyc.*")  # which another Python is about to rename
    shutil.copytree(Path(ranksnap.__file__).parent, lib / "packages/ranksnap", ignore=drafts)
    _add_libraries([python, *lib.glob("standard/lib-dynload/*.so")], lib)
    (out / "bin").mkdir()
    # With this file, Python heeds neither the container's own Python nor its PYTHON* variables.
    (out / "bin/python._pth").write_text("\n".join(_SEARCH) + "\n")
    for name, script in {"python": _PYTHON, "ranksnap": _RANKSNAP}.items():
        (out / "bin" / name).write_text(script)
        (out / "bin" / name).chmod(0o755)


def _copy(source: Path, target: Path, unused: Iterable[str]) -> None:
    def link(file: str, copy: str) -> None:
        try:
            os.link(os.path.realpath(file), copy)
        except OSError:
            shutil.copy2(file, copy)

    at_top = shutil.ignore_patterns(*unused)
    shutil.copytree(
        source,
        target,
        ignore=lambda folder, names: at_top(folder, names) if Path(folder) == source else (),
        copy_function=link,
        ignore_dangling_symlinks=True,
    )


def _add_libraries(programs: list[Path], lib: Path) -> None:
    listing = run("ldd", *programs)
    found = {name: Path(path) for name, path in re.findall(r"(\S+) => (/\S+)", listing)}
    beside_libc = {name: found["libc.so.6"].with_name(name) for name in _FOR_WHEELS}
    loader = re.findall(r"^\s+(/\S+/ld-linux\S+)", listing, re.MULTILINE)[0]
    for name, path in (beside_libc | found | {"ld.so": Path(loader)}).items():
        if path.exists():
            shutil.copy(path, lib / Path(name).name)
