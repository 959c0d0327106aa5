"""QEMU from the guests' own Debian suite, unpacked into the cache with its libraries.

Under Debian 12's QEMU 7.2, a guest with Soft-RoCE traffic can find random bits in its flags register,
and its kernel then crashes.
"""

from functools import partial
from pathlib import Path

from ranksnap.lab import guest_image
from ranksnap.toolchain.cache import built
from ranksnap.toolchain.commands import Say


def command(say: Say) -> list[str]:
    """What to run in place of `qemu-system-x86_64`."""
    root = built(f"qemu-{guest_image.SUITE}", partial(_unpack, say=say)) / "root"
    return [
        *guest_image.program(root, "qemu-system-x86_64"),
        *("-L", str(root / "usr/share/seabios"), "-L", str(root / "usr/share/qemu")),
    ]


def _unpack(folder: Path, say: Say) -> None:
    say(f"Unpacking QEMU from Debian {guest_image.SUITE}")
    folder.chmod(0o700)  # the root may hold set-uid programs
    guest_image.bootstrap(folder / "root", "extract", ("qemu-system-x86",), say)
