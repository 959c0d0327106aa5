"""One archive with all that `ranksnap up` needs, for machines that have no network.

It is a portable copy, which finds the tools and a conda channel beside itself wherever it is unpacked.
"""

import hashlib
import shutil
import tarfile
from collections.abc import Callable
from pathlib import Path

from ranksnap import paths
from ranksnap.model.errors import BadUsage, Refused
from ranksnap.toolchain import install, portable, programs
from ranksnap.toolchain.cache import scratch
from ranksnap.toolchain.commands import Say

_TOP = "ranksnap"
_OPENERS: dict[str, Callable[[Path], tarfile.TarFile]] = {
    ".tar": lambda file: tarfile.open(file, "w"),  # noqa: SIM115
    ".tar.gz": lambda file: tarfile.open(file, "w:gz", compresslevel=1),  # noqa: SIM115
}
"""What a minimal Debian can unpack."""


def pack(file: Path, say: Say, cuda_checkpoint: Path | None, sha256: str | None) -> str:
    """Returns the archive's SHA-256. If it fails, it leaves no file."""
    opener = next((how for end, how in _OPENERS.items() if file.name.endswith(end)), None)
    if opener is None:
        raise BadUsage(f"--offline takes the name of a file that ends in .tar or .tar.gz, not {file.name!r}.")
    if paths.offline():
        raise Refused("this ranksnap came in such an archive. Copy that one, or use a connected machine.")
    draft = file.with_name(f".{file.name}.new")
    try:
        draft.touch()
    except OSError as error:
        raise BadUsage(f"cannot write {file}: {error.strerror}.") from None
    try:
        with scratch() as folder:
            _lay_out(folder / _TOP, say, cuda_checkpoint, sha256)
            say(f"Writing {file}")
            # Not GNU tar: these are hard links, and it fails if another copy links to one meanwhile.
            with opener(draft) as archive:
                archive.add(folder / _TOP, _TOP, filter=_as_roots)
        draft.replace(file)
    finally:
        draft.unlink(missing_ok=True)
    with file.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()


def _as_roots(entry: tarfile.TarInfo) -> tarfile.TarInfo:
    """Root runs it and all users' jobs read it, whoever packed it and under whatever umask."""
    entry.uid, entry.gid, entry.uname, entry.gname = 0, 0, "", ""
    entry.mode = 0o755 if entry.isdir() or entry.mode & 0o111 else 0o644
    return entry


def _lay_out(out: Path, say: Say, cuda_checkpoint: Path | None, sha256: str | None) -> None:
    portable.lay_out(out)
    tools = out / paths.OFFLINE_TOOLS
    if paths.tools().is_dir():  # What is up to date there is not built again.
        shutil.copytree(paths.tools(), tools)
    if cuda_checkpoint or sha256:
        install.install_cuda_checkpoint(tools, say, cuda_checkpoint, sha256)
    else:
        install.try_cuda_checkpoint(tools, say)
    install.install_tools(tools, say)
    programs.copy_services(out / paths.OFFLINE_CHANNEL, say)
