"""Runs a command in a container that is made by the steps of enroot and its default mounts.

    python enroot.py [--remap-root] [--restrict-dev] [--mount SOURCE:TARGET]... ROOT COMMAND...

It needs no privilege. As under pyxis, the command is not kept from gaining any: ranksnap must see to that.
"""

import argparse
import ctypes
import os
import struct
from pathlib import Path

NEW_MOUNTS, NEW_CGROUPS, NEW_USERS = 0x20000, 0x2000000, 0x10000000
NOSUID_NODEV, REMOUNT, BIND, RECURSIVE, SLAVE = 0x6, 0x20, 0x1000, 0x4000, 0x80000
PIVOT_ROOT, PRETENDED = {
    "x86_64": (155, (92, 93, 94, 105, 106, 113, 114, 116, 117, 119, 260)),
    "aarch64": (41, (54, 55, 143, 144, 145, 146, 147, 149, 159)),
}[os.uname().machine]
"""The calls that change a file's owner or a process's ids succeed, and do nothing."""

libc = ctypes.CDLL(None, use_errno=True)


def call(name, *arguments):
    words = (
        ctypes.c_long(word) if isinstance(word, int) else word and os.fsencode(word) for word in arguments
    )
    if libc[name](*words) < 0:
        raise OSError(ctypes.get_errno(), f"{name}{arguments}")


def enter_user_namespace(remap_root):
    ids = {"gid": os.getegid(), "uid": os.geteuid()}
    call("unshare", NEW_USERS)
    Path("/proc/self/setgroups").write_text("deny")
    for kind, outer in ids.items():
        Path(f"/proc/self/{kind}_map").write_text(f"{0 if remap_root else outer} {outer} 1")


def pretend():
    tests = [(0x15, len(PRETENDED) - place, 0, number) for place, number in enumerate(PRETENDED)]
    lines = [(0x20, 0, 0, 0), *tests, (0x06, 0, 0, 0x7FFF0000), (0x06, 0, 0, 0x50000)]
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *line) for line in lines))
    program = ctypes.create_string_buffer(struct.pack("HP", len(lines), ctypes.addressof(code)))
    call("prctl", 22, 2, ctypes.addressof(program))


def furnish(root, restrict_dev, mounts):
    def bind(source, target=None):
        (place := Path(f"{root}{target or source}")).parent.mkdir(parents=True, exist_ok=True)
        if not place.exists():
            place.mkdir() if os.path.isdir(source) else place.touch()
        call("mount", source, place, None, BIND | RECURSIVE, None)

    def in_memory(target):
        Path(f"{root}{target}").mkdir(parents=True, exist_ok=True)
        call("mount", "tmpfs", f"{root}{target}", "tmpfs", NOSUID_NODEV, "mode=755")

    call("mount", None, "/", None, RECURSIVE | SLAVE, None)
    call("mount", root, root, None, BIND, None)
    call("mount", None, root, None, REMOUNT | BIND | NOSUID_NODEV, None)
    for target in ("/tmp", "/run", *["/dev"] * restrict_dev):
        in_memory(target)
    of_dev = [f"/dev/{name}" for name in ("null", "zero", "urandom", "pts")] if restrict_dev else ["/dev"]
    for source in ("/proc", "/sys", *of_dev, "/dev/shm", "/etc/hosts"):
        bind(source)
    for mount in mounts:
        bind(*mount.split(":"))


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--remap-root", action="store_true")
    parser.add_argument("--restrict-dev", action="store_true")
    parser.add_argument("--mount", action="append", default=[])
    parser.add_argument("root")
    parser.add_argument("command", nargs=argparse.REMAINDER)
    options, here = parser.parse_args(), os.getcwd()
    enter_user_namespace(options.remap_root)
    call("unshare", NEW_MOUNTS)
    pretend()
    furnish(options.root, options.restrict_dev, options.mount)
    os.chdir(options.root)
    call("syscall", PIVOT_ROOT, ".", ".")
    call("umount2", ".", 2)
    call("unshare", NEW_CGROUPS)
    os.chdir(here if os.path.isdir(here) else "/")
    os.execv(options.command[0], options.command)


if __name__ == "__main__":
    main()
