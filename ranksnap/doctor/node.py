"""Checks of this machine."""

import os
import platform
import resource
import shutil
import socket
from pathlib import Path

from ranksnap import settings_file
from ranksnap.doctor.finding import Caution
from ranksnap.doctor.trial import round_trip
from ranksnap.model.errors import RanksnapError, Refused
from ranksnap.model.gpu import supports
from ranksnap.model.host import Endpoint, TcpSocket
from ranksnap.node.gpu import local_gpus
from ranksnap.node.gpu.gate import MULTICAST_IS_HIDDEN
from ranksnap.node.linux.network_lock import NetworkLock
from ranksnap.node.network import translation
from ranksnap.node.ranks.rdma import local_devices
from ranksnap.node.ranks.rdma_switches import turned_off_by
from ranksnap.node.sandbox import hidden
from ranksnap.settings import KEYS, nearest_key
from ranksnap.toolchain import criu, cuda_checkpoint, native
from ranksnap.toolchain.commands import require_root, run
from ranksnap.toolchain.parts import ToolsFolder

_OLDEST_GLIBC = "2.35"


def tools(folder: Path) -> str:
    parts = [criu.part(print), *native.parts(print)]
    if outdated := [part.name for part in parts if not ToolsFolder(folder).has(part)]:
        raise Refused(f"{', '.join(outdated)}: missing from {folder}, or out of date. Run `ranksnap setup`.")
    if absent := [program for program in ("nsenter", "tar") if not shutil.which(program)]:
        raise Refused(f"{' and '.join(absent)}: not on PATH. Install util-linux and tar.")
    return f"CRIU {run(folder / 'bin/criu', '--version').split()[1]}, in {folder}"


def kernel(folder: Path) -> str:
    if not Path("/proc/self/ns/time").exists():
        raise Refused(
            f"Linux {platform.release()} has no time namespaces. Use one built with CONFIG_TIME_NS."
        )
    require_root("checking the kernel")
    try:
        run(folder / "bin/criu", "--no-default-config", "check")
    except RanksnapError as error:
        raise Refused(f"{error}\nUse a kernel built with CONFIG_CHECKPOINT_RESTORE.") from None
    return f"Linux {platform.release()}"


def plugins(folder: Path) -> str:
    """CRIU loads them only for a dump or a restore, so the trial shows that they work."""
    if not (found := sorted(plugin.name for plugin in folder.glob("plugins/*.so"))):
        raise Refused(f"{folder}/plugins is empty, so no RDMA job can be dumped. Run `ranksnap setup`.")
    return ", ".join(found)


def tcp_lock() -> str:
    require_root("a trial of the TCP lock")
    with socket.create_server(("127.0.0.1", 0)) as listener:
        ip, port = listener.getsockname()
        lock = NetworkLock()
        try:
            lock.take([TcpSocket(local=Endpoint(ip=ip, port=port))])
        except RanksnapError as error:
            raise Refused(f"{error}. Use Linux 5.12 or later, with the module nf_tables.") from None
        lock.release()
    return "nftables takes it"


def addresses(folder: Path) -> str:
    require_root("a trial of the address translation")
    if obstacle := translation.obstacle(folder):
        raise Caution(f"addresses cannot follow a job to this node: {obstacle}. See docs/addresses.md.")
    return "they can follow a job to this node"


def checkpoint(folder: Path) -> str:
    try:
        round_trip(folder)
    except RanksnapError as error:
        raise Refused(f"{error}\nSee docs/install.md for what a node needs.") from None
    return "a trial job was dumped, ended and restored"


def image(folder: Path, rootfs: Path) -> str:
    if any(rootfs.glob("lib/ld-musl-*")):
        raise Refused(f"{rootfs} is built on musl. Use an image with glibc {_OLDEST_GLIBC} or later.")
    if not (rootfs / "dev").is_dir() or (rootfs / "dev").is_symlink():
        raise Refused(f"{rootfs} has no folder dev. Give the root of an unpacked image.")
    try:
        round_trip(folder, rootfs)
    except RanksnapError as error:
        remedy = f"The image needs /bin/sh, and glibc {_OLDEST_GLIBC} or later."
        raise Refused(f"{error}\n{remedy}") from None
    return f"the shell of {rootfs} was dumped, ended and restored"


def rdma() -> str:
    if not (devices := local_devices()):
        raise Caution("no RDMA port is up. If this node has a card, see `rdma link` and its driver.")
    if not any(Path("/dev/infiniband").glob("uverbs*")):
        raise Refused("/dev/infiniband has no verbs device. Run `modprobe ib_uverbs`.")
    return ", ".join(f"{device.name} port {device.port}" for device in devices)


def memlock() -> str:
    limit = resource.getrlimit(resource.RLIMIT_MEMLOCK)[0]
    if limit == resource.RLIM_INFINITY:
        return "unlimited"
    if local_devices():
        raise Caution(
            f"{limit >> 10:,} KiB, which limits the memory that a job can register. "
            "Set `ulimit -l unlimited`, or LimitMEMLOCK=infinity in the unit."
        )
    return f"{limit >> 10:,} KiB; only RDMA needs more"


def fast_paths() -> str:
    if notice := hidden.notice():
        raise Caution(notice)
    return "this node has none of the devices whose fast paths are hidden from jobs"


def gpu(folder: Path) -> str:
    if not cuda_checkpoint.has_driver():
        raise Caution("no NVIDIA driver is loaded. Jobs without CUDA can be saved all the same.")
    found = local_gpus(folder)
    if found.capture is None:
        raise Refused("; ".join(found.problems) + ".")
    if len(found.gpus) > 1 and not supports(found.driver, "multicast"):
        raise Caution(
            f"{len(found.gpus)} on driver {found.driver}. If they have NVSwitch, {MULTICAST_IS_HIDDEN}."
        )
    return f"{len(found.gpus)} on driver {found.driver}, saved through {found.capture}"


def environment() -> str:
    if off := [f"{name}={os.environ[name]}" for name in turned_off_by(os.environ)]:
        raise Caution(
            f"RDMA is turned off by {' and '.join(off)}, so jobs started from here talk between nodes "
            "over TCP. ranksnap does not need that: see docs/compatibility.md."
        )
    return "nothing turns RDMA off"


def settings(from_files: int) -> str:
    """An unknown variable is no error, since Kubernetes sets some with our prefix."""
    written = (name.removeprefix("RANKSNAP_").lower() for name in os.environ if name.startswith("RANKSNAP_"))
    for key in sorted(set(written) - set(KEYS)):
        if meant := nearest_key(key, likeness=0.85):
            wrong, right = map(settings_file.variable, (key, meant))
            raise Caution(f"{wrong} is set, and means nothing. Did you mean {right}?")
    return f"{from_files} come from a file; `ranksnap settings` lists them all"
