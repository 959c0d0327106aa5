"""CRIU, built from Debian's source package and laid out with the libraries that it links."""

import os
import re
import shutil
from functools import partial
from pathlib import Path

from ranksnap.model.errors import Refused
from ranksnap.toolchain import apt
from ranksnap.toolchain.cache import built, digest, scratch
from ranksnap.toolchain.commands import Say, run
from ranksnap.toolchain.parts import Part

PACKAGES = (
    *("debian-archive-keyring", "xz-utils", "gcc", "libc6-dev", "make", "pkgconf", "patchelf", "tini"),
    *("libprotobuf-dev", "libprotobuf-c-dev", "protobuf-c-compiler", "protobuf-compiler", "libnl-3-dev"),
    *("libnet1-dev", "libcap-dev", "libbsd-dev", "uuid-dev", "libnftables-dev", "libaio-dev"),
)

# Older releases cannot dump TCP sockets on recent kernels, and Debian 12 and 13 have only those.
_OLDEST = "4.2.1"
_SUITE = "forky"
_LAYOUT = "2"
_GLIBC = re.compile(r"(libc|libm|libdl|librt|libpthread|libresolv)\.so")


def source(say: Say) -> Path:
    """CRIU's source tree, built, so that its generated headers are there for plugins."""
    return built(f"criu-{_OLDEST}", partial(_compile, say=say))


def part(say: Say) -> Part:
    return Part("criu", digest(_OLDEST, _LAYOUT), lambda out: _lay_out(source(say), out))


def _compile(tree: Path, say: Say) -> None:
    say(f"Downloading CRIU's source from Debian {_SUITE}")
    with scratch() as folder:
        tarball = apt.Suite("deb-src", apt.mirror(say), _SUITE, folder).upstream_source("criu")
        version = tarball.name.removeprefix("criu_").partition(".orig")[0]
        if _numbers(version) < _numbers(_OLDEST):
            raise Refused(f"the mirror has CRIU {version}, and {_OLDEST} is needed. Use a newer mirror.")
        run("tar", "--extract", "--no-same-owner", "--strip-components=1", "--file", tarball, cwd=tree)
    say(f"Compiling CRIU {version} (about a minute)")
    run("make", f"-j{len(os.sched_getaffinity(0))}", "criu", "WERROR=0", "NO_GNUTLS=1", "DEBUG=0", cwd=tree)


def _numbers(version: str) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", version)]


def _lay_out(tree: Path, out: Path) -> None:
    for folder in ("bin", "lib", "share"):
        (out / folder).mkdir()
    shutil.copy("/usr/bin/tini-static", out / "bin/tini")
    criu = out / "bin/criu"
    run("strip", "-o", criu, tree / "criu/criu")
    # glibc stays the node's own: it must match the node's loader.
    for name, path in re.findall(r"(\S+) => (/\S+)", run("ldd", criu)):
        if not _GLIBC.match(name):
            run("patchelf", "--set-rpath", "$ORIGIN", shutil.copy(path, out / "lib" / name))
    run("patchelf", "--set-rpath", "$ORIGIN/../lib", criu)
    images = tree / "images"
    run(
        *("protoc", "--include_imports", f"--descriptor_set_out={out / 'share/criu-images.desc'}"),
        *sorted(proto.name for proto in images.glob("*.proto")),
        cwd=images,
    )
