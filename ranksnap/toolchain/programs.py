"""Temporal and PostgreSQL: from PATH where they are on it, and else from conda-forge or an offline copy."""

import hashlib
import json
import os
import shutil
from collections.abc import Coroutine, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from ranksnap import paths
from ranksnap.model.errors import Unavailable
from ranksnap.toolchain.cache import built
from ranksnap.toolchain.commands import Say

if TYPE_CHECKING:
    from rattler import RepoDataRecord

_TEMPORAL, _POSTGRESQL = ("temporalio-cli", ">=1.1"), ("postgresql", ">=15")


def temporal(say: Say) -> Path:
    return _folder_of(["temporal"], *_TEMPORAL, say) / "temporal"


def postgresql(say: Say) -> Path:
    """The folder that holds `initdb` and `postgres`."""
    return _folder_of(["initdb", "postgres"], *_POSTGRESQL, say)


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


def copy_services(channel: Path, say: Say) -> None:
    """Makes a channel of the packages of Temporal and PostgreSQL. Installed ones could not be moved."""
    import rattler
    from rattler.package_streaming import download_to_path

    specs = [" ".join(service) for service in (_TEMPORAL, _POSTGRESQL)]

    async def copy() -> None:
        indexes: dict[str, dict[str, dict[str, object]]] = {"noarch": {}}
        for record in await _solve("conda-forge", specs):
            (file := channel / record.subdir / record.file_name).parent.mkdir(parents=True, exist_ok=True)
            await download_to_path(rattler.Client.default_client(), record.url, file)
            if hashlib.sha256(file.read_bytes()).digest() != record.sha256:
                raise ValueError(f"{record.file_name} does not match its digest")
            entry = {
                k: v for k, v in json.loads(record.to_json()).items() if k not in ("url", "fn", "channel")
            }
            kind = "packages.conda" if file.suffix == ".conda" else "packages"
            indexes.setdefault(record.subdir, {}).setdefault(kind, {})[file.name] = entry
        for name, index in indexes.items():
            (channel / name).mkdir(exist_ok=True)
            (channel / name / "repodata.json").write_text(json.dumps(index))

    say(f"Downloading {', '.join(specs)} from conda-forge")
    _conduct(copy(), f"cannot download {', '.join(specs)} from conda-forge", "Try again.")


def _install(specs: Sequence[str], prefix: Path, say: Say) -> None:
    import rattler

    source = channel = "conda-forge"
    if unpacked := paths.offline():
        source, channel = str(folder := unpacked / paths.OFFLINE_CHANNEL), folder.as_uri()

    async def install() -> None:
        await rattler.install(await _solve(channel, specs), prefix, show_progress=False)

    wanted = ", ".join(specs)
    say(f"Installing {wanted} from {source}")
    with _some_authorities() if unpacked else nullcontext():
        _conduct(
            install(), f"cannot install {wanted} from {source}", "Put its programs on PATH, or try again."
        )


@contextmanager
def _some_authorities() -> Iterator[None]:
    """rattler will not start without any, even to read a folder, and a minimal system has none."""
    import certifi

    before = os.environ.get("SSL_CERT_FILE")
    os.environ["SSL_CERT_FILE"] = certifi.where()
    try:
        yield
    finally:
        del os.environ["SSL_CERT_FILE"]
        os.environ |= {"SSL_CERT_FILE": before} if before else {}


async def _solve(channel: str, specs: Sequence[str]) -> list["RepoDataRecord"]:
    import rattler

    return await rattler.solve([channel], specs, virtual_packages=rattler.VirtualPackage.detect())


def _conduct(work: Coroutine[None, None, None], failure: str, remedy: str) -> None:
    import asyncio
    from concurrent.futures import ThreadPoolExecutor

    try:
        # On a thread of its own, since the caller's may be running an event loop.
        with ThreadPoolExecutor(1) as thread:
            thread.submit(asyncio.run, work).result()
    except Exception as error:  # rattler's errors share no other base
        raise Unavailable(f"{failure}: {error}. {remedy}") from error
