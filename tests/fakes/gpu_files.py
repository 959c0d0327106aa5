"""What keeps a process from a GPU: a /dev without its file, and device cgroups of either version."""

import ctypes
import os
import secrets
import struct
from contextlib import contextmanager
from pathlib import Path

from ranksnap.node.linux import cgroups, syscalls
from tests import cgroup

MAJOR = 195
PRIVATE_DEV = f"""
new=$(mktemp -d); mount -t tmpfs -o mode=755 dev "$new"
cp -a /dev/null /dev/zero /dev/full /dev/random /dev/urandom /dev/tty /dev/ptmx /dev/fd /dev/std* "$new"
for name in pts shm; do mkdir "$new/$name"; mount --rbind "/dev/$name" "$new/$name"; done
for minor; do mknod -m 666 "$new/nvidia$minor" c {MAJOR} "$minor"; done
mount --move "$new" /dev; rmdir "$new"
"""
"""For `sh -ec`, in a mount namespace of the test's. Its arguments are the numbers of the GPUs."""

_BPF = {"x86_64": 321, "aarch64": 280}[os.uname().machine]
_LOAD, _ATTACH, _DEVICE_PROGRAM, _AT_DEVICES, _BESIDE_OTHERS = 5, 8, 15, 6, 2


def own_device_cgroups():
    """This process's, by version, as far as the machine has them."""
    signs = {1: "devices.list", 2: "cgroup.controllers"}
    return {n: f for f in cgroups.folders(os.getpid()) for n, sign in signs.items() if (f / sign).exists()}


@contextmanager
def denying(parent: Path, minor: int):
    """A new cgroup whose processes may open any device but that GPU."""
    (group := parent / f"ranksnap-test-{secrets.token_hex(4)}").mkdir()
    try:
        if (group / "devices.deny").exists():
            (group / "devices.deny").write_text(f"c {MAJOR}:{minor} rwm")
        else:
            _attach_denial(group, minor)
        yield group
    finally:
        cgroup.remove(group)


def _attach_denial(group, minor):
    lines = (
        (0xB7, 0x00, 0, 1),  # allow,
        (0x61, 0x12, 4, 0),
        (0x55, 0x02, 3, MAJOR),  # unless both the major number
        (0x61, 0x12, 8, 0),
        (0x55, 0x02, 1, minor),  # and the minor one match
        (0xB7, 0x00, 0, 0),
        (0x95, 0x00, 0, 0),
    )
    code = ctypes.create_string_buffer(b"".join(struct.pack("=BBhi", *line) for line in lines))
    licence = ctypes.create_string_buffer(1)

    def bpf(command, attributes):
        return syscalls.call("syscall", _BPF, command, attributes, len(attributes))

    program = struct.pack("=IIQQ", _DEVICE_PROGRAM, len(lines), *map(ctypes.addressof, (code, licence)))
    with syscalls.closing(bpf(_LOAD, program)) as loaded, syscalls.closing(os.open(group, 0)) as folder:
        bpf(_ATTACH, struct.pack("=4I", folder, loaded, _AT_DEVICES, _BESIDE_OTHERS))
