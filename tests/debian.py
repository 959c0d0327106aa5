"""Small Debian root file systems, as a workload's image would be unpacked, and single packages."""

from functools import partial

from ranksnap import paths
from ranksnap.toolchain import apt
from ranksnap.toolchain.cache import built, locked
from ranksnap.toolchain.commands import run


def debian(suite):
    """A shell, coreutils, tar and the suite's glibc. It is cached, so a test must not change it."""
    return built(f"test-image-{suite}", partial(_unpack, suite)) / "root"


def _unpack(suite, folder):
    apt.install(["mmdebstrap"], print)
    root, options = folder / "root", [f"--aptopt={option}" for option in apt.network_options()]
    options += ["--variant=extract", "--include=dash,coreutils,tar", f"--keyring={apt.KEYRING}"]
    run("mmdebstrap", *options, suite, root, f"deb {apt.mirror(print)} {suite} main")
    for name in ("bin", "lib", "lib64"):
        if not (root / name).exists():
            (root / name).symlink_to(f"usr/{name}")


def minimal(suite):
    """An installed system with Debian's required packages and no others. It is cached too."""

    def bootstrap(folder):
        apt.install(["mmdebstrap"], print)
        options = [f"--aptopt={option}" for option in apt.network_options()]
        options += ["--variant=minbase", f"--keyring={apt.KEYRING}"]
        mirror = f"deb {apt.mirror(print)} {suite} main"
        run("unshare", "--mount", "mmdebstrap", *options, suite, folder / "root", mirror)

    return built(f"test-minimal-{suite}", bootstrap) / "root"


def unpacked(*packages):
    """Those of them that this release has. Installing them would start services, or change how it boots."""

    def unpack(folder):
        with locked(paths.cache() / "apt.lock"):
            run("apt-get", "update", "--quiet")
            known = [name for name in packages if name in run("apt-cache", "pkgnames", name).split()]
            run("apt-get", "download", *known, cwd=folder)
        for file in folder.glob("*.deb"):
            run("dpkg-deb", "--extract", file, folder)

    return built(f"test-{packages[0]}", unpack)
