"""Brings a tools folder up to date."""

import os
from pathlib import Path

from ranksnap import paths
from ranksnap.model.errors import RanksnapError, Refused
from ranksnap.toolchain import apt, criu, cuda_checkpoint, native
from ranksnap.toolchain.cache import locked
from ranksnap.toolchain.commands import Say, run
from ranksnap.toolchain.parts import Part, ToolsFolder


def install_tools(path: Path, say: Say) -> None:
    """CRIU, tini and ranksnap's own libraries."""
    folder = ToolsFolder(path)
    parts = [criu.part(say), *native.parts(say)]
    # A library left over from another release would be preloaded into every job.
    retired = {name for name in folder.names() if name.startswith(native.PREFIX)} - {p.name for p in parts}
    if outdated := [part for part in parts if not folder.has(part)]:
        say(f"To build in {path}: {', '.join(part.name for part in outdated)}")
        apt.install(criu.PACKAGES + native.PACKAGES, say)
        _install(folder, outdated, say)
    for name in retired:
        with locked(folder.lock):
            folder.remove(name, keep=[])


def install_cuda_checkpoint(path: Path, say: Say, file: Path | None, sha256: str | None) -> None:
    _install(ToolsFolder(path), [cuda_checkpoint.part(file, sha256)], say)


def try_cuda_checkpoint(path: Path, say: Say) -> None:
    """Downloads it unless it is there. Without it, the keeper calls the driver itself."""
    if not (path / cuda_checkpoint.FILE).exists():
        try:
            install_cuda_checkpoint(path, say, None, None)
        except RanksnapError as error:
            say(f"Going on without NVIDIA's cuda-checkpoint: {error}")


def _install(folder: ToolsFolder, parts: list[Part], say: Say) -> None:
    with locked(folder.lock):
        (folder.path / "plugins").mkdir(exist_ok=True)  # CRIU fails without it, even if it is empty
        for part in parts:
            if not folder.has(part):
                say(f"Installing {part.name}")
                folder.install(part)


def ensure_tools(say: Say) -> None:
    """Builds the cache's tools where needed. Those of RANKSNAP_TOOLS or an archive are used as they are."""
    tools = paths.tools()
    if os.environ.get("RANKSNAP_TOOLS"):
        if not (tools / "bin/criu").exists():
            raise Refused(f"RANKSNAP_TOOLS is {tools}, which has no bin/criu. Run `ranksnap setup`.")
    elif paths.offline():
        _demand_usable(tools)
    else:
        install_tools(tools, say)
        if cuda_checkpoint.has_driver():
            try_cuda_checkpoint(tools, say)


def _demand_usable(tools: Path) -> None:
    try:
        run(tools / "bin/criu", "--version")
    except RanksnapError as error:
        raise Refused(
            f"the CRIU in {tools} does not run here: {error}\n"
            "Make the archive on a Debian that is no newer than this machine's system."
        ) from None
