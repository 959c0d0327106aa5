"""What changes too often to be in the guest image: ranksnap's code, its tools and the boot scripts.

Every guest unpacks the same two archives, so a job finds the same files wherever it is restored.
"""

import os
import shutil
from collections.abc import Callable
from importlib import metadata
from pathlib import Path

import ranksnap
from ranksnap import paths
from ranksnap.lab.guest_image import SCRIPTS, GuestImage
from ranksnap.toolchain.cache import digest, scratch
from ranksnap.toolchain.commands import run

_PACKAGE = Path(ranksnap.__file__).parent
_IGNORED = shutil.ignore_patterns("__pycache__", ".*", "lock")


def write_payload(folder: Path, image: GuestImage) -> None:
    def copy_code(code: Path) -> None:
        shutil.copytree(_PACKAGE, code / "ranksnap", ignore=_IGNORED)
        version = metadata.version("ranksnap")
        info = code / f"ranksnap-{version}.dist-info"
        info.mkdir()
        (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: ranksnap\nVersion: {version}\n")
        image.compile_bytecode(code)

    _archive(folder, "code", _PACKAGE, copy_code)
    _archive(folder, "tools", paths.tools(), lambda to: shutil.copytree(paths.tools(), to, ignore=_IGNORED))
    for script in ("boot.sh", "unpack.sh", "agent.sh"):
        shutil.copy(SCRIPTS / script, folder)


def _version(source: Path) -> str:
    seen = []
    for parent, folders, files in os.walk(source, followlinks=True):
        folders[:] = sorted(set(folders) - _IGNORED(parent, folders))
        for name in sorted(set(files) - _IGNORED(parent, files)):
            status = Path(parent, name).stat()
            seen.append(f"{parent}/{name} {status.st_size} {status.st_mtime_ns}".encode(errors="replace"))
    return digest(*seen)


def _archive(folder: Path, name: str, source: Path, copy: Callable[[Path], object]) -> None:
    version, stamp = _version(source), folder / f"{name}.version"
    if stamp.exists() and stamp.read_text() == version:
        return
    with scratch() as work:
        copy(work / name)
        (work / stamp.name).write_text(version)
        # The stamp comes last, so a guest has it only if it has all the rest.
        ownership = ("--owner=0", "--group=0", "--mode=a+rX")
        run("tar", "--create", *ownership, "--file", folder / f"{name}.tar", name, stamp.name, cwd=work)
    stamp.write_text(version)
