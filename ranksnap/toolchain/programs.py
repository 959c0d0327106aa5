"""Temporal and PostgreSQL: from PATH where they are on it, and else from conda-forge."""

import shutil
from collections.abc import Sequence
from functools import partial
from pathlib import Path

from ranksnap.model.errors import Unavailable
from ranksnap.toolchain.cache import built
from ranksnap.toolchain.commands import Say


def temporal(say: Say) -> Path:
    return _folder_of(["temporal"], "temporalio-cli", ">=1.1", say) / "temporal"


def postgresql(say: Say) -> Path:
    """The folder that holds `initdb` and `postgres`."""
    return _folder_of(["initdb", "postgres"], "postgresql", ">=15", say)


def _folder_of(programs: list[str], package: str, versions: str, say: Say) -> Path:
    if found := shutil.which(programs[0]):
        # A link leads to the program's siblings, unless it leads to a wrapper of another name.
        for folder in (Path(found).resolve().parent, Path(found).absolute().parent):
            if all((folder / program).exists() for program in programs):
                return folder
    return from_conda_forge(package, versions, say)


def from_conda_forge(package: str, versions: str, say: Say) -> Path:
    """Installs the package into the cache, once, and returns the folder of its programs."""
    return conda_environment(package, [f"{package} {versions}"], say) / "bin"


def conda_environment(name: str, specs: Sequence[str], say: Say) -> Path:
    """The cache's folder `name`, with those packages of conda-forge installed in it together."""
    return built(name, partial(_install, specs, say=say))


def _install(specs: Sequence[str], prefix: Path, say: Say) -> None:
    import asyncio
    from concurrent.futures import ThreadPoolExecutor

    import rattler

    async def install() -> None:
        machine = rattler.VirtualPackage.detect()
        records = await rattler.solve(["conda-forge"], specs, virtual_packages=machine)
        await rattler.install(records, prefix, show_progress=False)

    wanted = ", ".join(specs)
    say(f"Installing {wanted} from conda-forge")
    try:
        # On a thread of its own, since the caller's may be running an event loop.
        with ThreadPoolExecutor(1) as thread:
            thread.submit(asyncio.run, install()).result()
    except Exception as error:  # rattler's errors share no other base
        raise Unavailable(
            f"cannot install {wanted} from conda-forge: {error}. Put its programs on PATH, or try again."
        ) from error
