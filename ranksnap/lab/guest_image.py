"""The guests' kernel, initrd and disk: Debian 13 with RDMA's packages and ranksnap's dependencies.

ranksnap's own code and tools are not in it (see `guest_payload`), so it is rarely rebuilt.
"""

import lzma
import re
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from importlib import metadata
from pathlib import Path

from ranksnap.toolchain import apt
from ranksnap.toolchain.cache import built, digest, scratch
from ranksnap.toolchain.commands import Say, run

HOST_PACKAGES = ("mmdebstrap", "e2fsprogs", "debian-archive-keyring", "xz-utils")
SCRIPTS = Path(__file__).parent / "guest"
CODE = "/opt/ranksnap/code"
TOOLS = "/opt/ranksnap/tools"
SUITE = "trixie"

_LAYOUT = "1"
_PYTHON = "3.13"
_PACKAGES = (
    *("rdma-core", "ibverbs-utils", "ibverbs-providers", "rdmacm-utils", "perftest", "ucx-utils"),
    *("libfabric-bin", "openmpi-bin", "python3-mpi4py", "python3-pyverbs"),
    *("iproute2", "nftables", "kmod", "busybox-static", "tini", "procps", "strace", "netbase"),
)
_UNWANTED = ("/usr/share/doc/*", "/usr/share/man/*", "/usr/share/info/*", "/usr/share/locale/*")
_MODULE_TREES = ("arch", "crypto", "lib", "fs", "net")
_DRIVERS = ("block/*", "virtio/*", "infiniband/core/*", "infiniband/sw/*")
_NET_DRIVERS = ("virtio_net", "net_failover", "veth", "tun", "dummy")
_BOOT_MODULES = ("virtio_pci", "virtio_blk", "crc32c_generic", "ext4", "9pnet_virtio", "9p")
_INSTALLERS = {"py-rattler", "uv"}
_COMMAND = "#!/usr/bin/python3\nfrom ranksnap.cli.main import main\n\nmain()\n"


class GuestImage:
    def __init__(self, folder: Path) -> None:
        self.kernel = folder / "vmlinuz"
        self.initrd = folder / "initrd"
        self.disk = folder / "disk"
        self.root = folder / "root"
        """The files that the disk was made from."""

    def compile_bytecode(self, folder: Path) -> None:
        """With the guests' own Python, but at this machine's speed."""
        run(
            *(*program(self.root, "python3"), "-I", "-S", "-c"),
            "import compileall, sys; compileall.compile_dir(sys.argv[1], quiet=2)",
            folder,
        )


def program(root: Path, name: str) -> list[str]:
    """Runs a program of that Debian root on this machine, with the root's own libraries."""
    libraries = root / "usr/lib/x86_64-linux-gnu"
    return [f"{libraries}/ld-linux-x86-64.so.2", "--library-path", str(libraries), f"{root}/usr/bin/{name}"]


def guest_image(say: Say) -> GuestImage:
    requirements = _requirements()
    recipe = digest(_LAYOUT, SUITE, *_PACKAGES, *requirements, (SCRIPTS / "initrd.sh").read_bytes())
    return GuestImage(built(f"guest-{recipe}", partial(_build, requirements=requirements, say=say)))


def _requirements() -> list[str]:
    """ranksnap's dependencies, at the versions that it runs with here."""
    named = (re.match(r"([\w.-]+)(\[.*?\])?", line) for line in metadata.requires("ranksnap") or [])
    return sorted(
        f"{match[0]}=={metadata.version(match[1])}"
        for match in named
        if match and match[1] not in _INSTALLERS and "extra ==" not in match.string
    )


def _build(folder: Path, requirements: list[str], say: Say) -> None:
    say(f"Building the guest image from Debian {SUITE} (once; about two minutes)")
    folder.chmod(0o700)  # the root holds set-uid programs
    image = GuestImage(folder)
    mirror = apt.mirror(say)
    with scratch() as work, ThreadPoolExecutor() as pool:
        kernel = pool.submit(_unpack_kernel, mirror, work)
        wheels = pool.submit(_unpack_wheels, requirements, work)
        bootstrap(image.root, "apt", _PACKAGES, say)
        say("Adding the kernel and ranksnap's dependencies to the guest image")
        _add_python(image, wheels.result())
        version = _add_kernel(image, kernel.result())
        _write_initrd(image, version, work / "initrd")
    for name in ("lab", "logs", "opt/ranksnap"):
        (image.root / name).mkdir()
    for name in ("etc/hostname", "etc/resolv.conf"):
        (image.root / name).unlink(missing_ok=True)
    say("Writing the guests' disk")
    options = ("-O", "^has_journal,^metadata_csum", "-E", "nodiscard", "-N", "200000")
    run("mkfs.ext4", "-q", *options, "-d", image.root, image.disk, "16G")


def bootstrap(root: Path, variant: str, packages: tuple[str, ...], say: Say) -> None:
    run(
        # In a mount namespace of its own, so that an interrupted build leaves no mount behind.
        *("unshare", "--mount", "mmdebstrap", "--mode=root", f"--variant={variant}"),
        f"--keyring={apt.KEYRING}",
        f"--include={','.join(packages)}",
        "--dpkgopt=force-unsafe-io",
        *(f"--dpkgopt=path-exclude={pattern}" for pattern in _UNWANTED),
        *(f"--aptopt={option}" for option in ('Acquire::Retries "3";', *apt.network_options())),
        *(SUITE, root, f"deb {apt.mirror(say)} {SUITE} main"),
    )


def _unpack_kernel(mirror: str, work: Path) -> Path:
    """Unpacked, not installed: that would add thousands of drivers, and build an initrd for them."""
    suite = apt.Suite("deb", mirror, SUITE, work / "apt")
    package = suite.download(suite.dependencies("linux-image-amd64")[0])
    drivers = (*_DRIVERS, *(f"net/{name}.ko*" for name in _NET_DRIVERS))
    modules = (*(f"{tree}/*" for tree in _MODULE_TREES), *(f"drivers/{driver}" for driver in drivers))
    wanted = (
        "./boot/vmlinuz-*",
        "*/modules.builtin*",
        "*/modules.order",
        *(f"*/kernel/{m}" for m in modules),
    )
    unpacked = work / "kernel"
    unpacked.mkdir()
    extract = 'dpkg-deb --fsys-tarfile "$0" | tar --extract --wildcards "$@"'
    run("sh", "-c", extract, package, *wanted, cwd=unpacked)
    return unpacked


def _unpack_wheels(requirements: list[str], work: Path) -> Path:
    from uv import find_uv_bin

    target = work / "wheels"
    run(
        *(find_uv_bin(), "pip", "install", "--target", target, "--only-binary=:all:", "--link-mode=copy"),
        *(f"--python-version={_PYTHON}", "--python-platform=x86_64-manylinux_2_39", *requirements),
        env={"UV_SYSTEM_CERTS": "1", "UV_PYTHON": sys.executable},
    )
    return target


def _add_python(image: GuestImage, wheels: Path) -> None:
    packages = image.root / f"usr/local/lib/python{_PYTHON}/dist-packages"
    packages.parent.mkdir(parents=True, exist_ok=True)
    wheels.rename(packages)
    image.compile_bytecode(packages)
    (packages / "ranksnap.pth").write_text(CODE + "\n")
    command = image.root / "usr/local/bin/ranksnap"
    command.write_text(_COMMAND)
    command.chmod(0o755)


def _add_kernel(image: GuestImage, unpacked: Path) -> str:
    next(unpacked.glob("boot/vmlinuz-*")).rename(image.kernel)
    modules = next(unpacked.glob("**/lib/modules/*"))
    (image.root / "usr/lib/modules").mkdir(exist_ok=True)
    modules.rename(image.root / "usr/lib/modules" / modules.name)
    run("chroot", image.root, "depmod", modules.name)
    return modules.name


def _write_initrd(image: GuestImage, version: str, tree: Path) -> None:
    for name in ("modules", "dev", "disk"):
        (tree / name).mkdir(parents=True)
    busybox = shutil.copy(image.root / "usr/bin/busybox", tree / "busybox")
    shutil.copy(SCRIPTS / "initrd.sh", tree / "init")
    (tree / "init").chmod(0o755)
    plan = run("chroot", image.root, "modprobe", "-S", version, "--show-depends", "-a", *_BOOT_MODULES)
    for order, module in enumerate(dict.fromkeys(re.findall(r"^insmod /(\S+)", plan, re.MULTILINE))):
        (tree / f"modules/{order:02}.ko").write_bytes(lzma.decompress((image.root / module).read_bytes()))
    run("sh", "-c", 'find . | "$0" cpio -o -H newc > "$1"', busybox, image.initrd, cwd=tree)
