"""Debian's packages: those installed on this machine, and downloads from other suites."""

import os
import re
import shutil
from collections.abc import Iterable
from pathlib import Path
from urllib.parse import urlsplit

from ranksnap import paths
from ranksnap.model.errors import RanksnapError, Refused
from ranksnap.toolchain.cache import locked
from ranksnap.toolchain.commands import Say, require_root, run

KEYRING = "/usr/share/keyrings/debian-archive-keyring.gpg"
_OPTIONS = ("-q", "-o", "Acquire::Retries=3", "-o", "DPkg::Lock::Timeout=600")


def missing(packages: Iterable[str]) -> list[str]:
    if not shutil.which("dpkg-query"):
        raise Refused(
            "building the tools needs Debian's apt. Run `ranksnap setup --bundle DIR` on Debian, "
            "copy DIR here and set RANKSNAP_TOOLS to it."
        )
    listing = run("dpkg-query", "--show", "--showformat", "${db:Status-Status} ${Package}\n")
    installed = set(re.findall(r"^installed (\S+)$", listing, re.MULTILINE))
    return [package for package in packages if package not in installed]


def install(packages: Iterable[str], say: Say) -> None:
    if not (wanted := missing(packages)):
        return
    require_root(f"installing Debian's {', '.join(wanted)}")
    with locked(paths.cache() / "apt.lock"):
        if wanted := missing(wanted):
            say(f"Installing Debian packages: {' '.join(wanted)}")
            _update(say)
            run(
                *("apt-get", *_OPTIONS, "install", "--yes", "--no-install-recommends", *wanted),
                env={"DEBIAN_FRONTEND": "noninteractive"},
            )


def _update(say: Say) -> None:
    try:
        run("apt-get", *_OPTIONS, "update")
    except RanksnapError as error:
        # One broken third-party source fails the update, though Debian's lists did arrive.
        say(f"Going on with the package lists at hand: {error}")


def mirror(say: Say) -> str:
    """Debian's mirror, as this machine's apt sources name it."""
    if chosen := os.environ.get("RANKSNAP_DEBIAN_MIRROR"):
        return chosen
    if not _debian_sources():
        _update(say)
    for uri in _debian_sources():
        if not uri.startswith("mirror+file:"):
            return uri
        listed = Path(urlsplit(uri).path.rstrip("/")).read_text()
        if first := re.search(r"^\s*([^#\s]\S*)", listed, re.MULTILINE):
            return first[1]
    raise Refused("no apt source of this machine is a Debian mirror. Set RANKSNAP_DEBIAN_MIRROR to one.")


def _debian_sources() -> list[str]:
    return run("apt-get", "indextargets", "--format", "$(REPO_URI)", "Label: Debian").split()


def network_options() -> list[str]:
    """This machine's proxy and date settings, for an apt that reads another configuration."""
    return re.findall(r"^Acquire::(?:https?::|Check-).*$", run("apt-config", "dump"), re.MULTILINE)


class Suite:
    """A suite with lists of its own in `folder`, so that the machine's sources stay as they are.

    apt checks the suite's signature against Debian's keyring, and each download against the suite.
    """

    def __init__(self, kind: str, mirror: str, name: str, folder: Path) -> None:
        self._folder = folder
        for part in ("lists/partial", "parts"):
            (folder / part).mkdir(parents=True)
        (folder / "sources.list").write_text(f"{kind} [signed-by={KEYRING}] {mirror} {name} main\n")
        (folder / "status").touch()
        self._apt("apt-get", "update", "--error-on=any")

    def _apt(self, program: str, *args: str) -> str:
        settings = {
            "Dir::Etc::SourceList": self._folder / "sources.list",
            "Dir::Etc::SourceParts": self._folder / "parts",
            "Dir::State::Lists": self._folder / "lists",
            "Dir::State::Status": self._folder / "status",
            "Dir::Cache": self._folder,
            "APT::Default-Release": "",
            "Acquire::Languages": "none",
        }
        options = [word for key, value in settings.items() for word in ("-o", f"{key}={value}")]
        return run(program, *_OPTIONS, *options, *args, cwd=self._folder)

    def upstream_source(self, package: str) -> Path:
        self._apt("apt-get", "source", "--tar-only", "--download-only", package)
        return next(self._folder.glob(f"{package}_*.orig.tar.*z*"))

    def dependencies(self, package: str) -> list[str]:
        return re.findall(r"Depends: (\S+)", self._apt("apt-cache", "depends", package))

    def download_with_dependencies(self, packages: Iterable[str]) -> list[Path]:
        """Returns their files, and those of every earlier call."""
        (self._folder / "archives/partial").mkdir(parents=True, exist_ok=True)
        self._apt("apt-get", "install", "--yes", "--download-only", "--no-install-recommends", *packages)
        return list(self._folder.glob("archives/*.deb"))

    def download(self, package: str) -> Path:
        self._apt("apt-get", "download", package)
        return next(self._folder.glob(f"{package}_*.deb"))
