"""One rehearsal, in its own process. All that it makes goes with its namespaces, however it ends."""

import os
import shutil
import socket
import threading
import time
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import NoReturn

from ranksnap import paths
from ranksnap.model.errors import RanksnapError, StepError
from ranksnap.model.steps import Done
from ranksnap.node.criu import pages
from ranksnap.node.criu.criu import Criu
from ranksnap.node.criu.images import CriuImages
from ranksnap.node.keeper.rehearsal import island, stand_ins
from ranksnap.node.linux import syscalls
from ranksnap.node.linux.network_lock import NetworkLock
from ranksnap.node.sandbox import shm
from ranksnap.node.sandbox.namespaces import Namespaces
from ranksnap.node.sandbox.streams import Streams
from ranksnap.node.state.image import Image
from ranksnap.node.state.keeper_protocol import RehearsalOrders, Reply

_REMOVED_FILE = "ghost-file-"
_MAP_HUGETLB = 0x40000
_PATIENCE_SECONDS = 5.0


def main(orders: RehearsalOrders) -> NoReturn:
    asker = socket.socket(fileno=orders.asker)
    try:
        reply = Reply.of(_rehearse(orders, asker))
    except Exception as error:
        known = isinstance(error, RanksnapError)
        reply = Reply.of(StepError(f"the image would not restore: {error if known else repr(error)}"))
    with suppress(ConnectionError):
        asker.sendall(reply.model_dump_json().encode())
    os._exit(0)


def _rehearse(orders: RehearsalOrders, asker: socket.socket) -> Done:
    tools, image, place = paths.tools(), Image(orders.image), orders.placement
    saved, kills = image.read(), _kills_for_memory()
    Path("/proc/self/oom_score_adj").write_text("1000")  # if memory runs out after all, not the job
    with ExitStack() as stack:
        try:
            scratch = _scratch(image)
            images = CriuImages(tools, scratch / "criu")
            if any(v.flags & _MAP_HUGETLB for mm in images.read("mm-*.img", "mm_entry") for v in mm.vmas):
                return Done(skipped=True, note="the job holds huge pages, which a copy would need as well")
            wanted = stand_ins.take_from(images)
            images.prepare(place.addresses if place else {}, set(place.outside if place else ()))
            island.move_to(images, saved.footprint.host.addresses if saved.footprint.own_network else ())
            stack.enter_context(stand_ins.furnished(scratch / "root", wanted))
            namespaces = Namespaces(None, lambda _: None, root=scratch / "root")
        except (OSError, StepError) as error:
            return Done(skipped=True, note=f"the node cannot set one up: {error}")
        stack.callback(namespaces.close)
        criu = Criu(tools, namespaces, orders.log)
        threading.Thread(target=_end_when_unwanted, args=(asker, criu), daemon=True).start()
        try:
            pages.thin_out(images, image.criu)
            shm.load(namespaces.root, image.shm)
            (lock := NetworkLock()).take(images.sockets())
            stack.callback(lock.release)
            streams = Streams(Path(os.devnull), saved.caller.uid, saved.caller.gid).replacing(saved.streams)
            criu.rehearse(scratch / "criu", saved.threads, streams, saved.caller)
        except StepError:
            if _kills_for_memory() > kills:
                return Done(skipped=True, note="the node ran out of memory meanwhile")
            raise
    return Done()


def _scratch(image: Image) -> Path:
    """A folder that only this process sees, with a copy of the CRIU image: the upload is reading that."""
    syscalls.unshare(syscalls.CLONE_NEWNS)
    syscalls.mount("none", "/", syscalls.MS_REC | syscalls.MS_SLAVE)
    (scratch := paths.node_dir() / "rehearsal").mkdir(mode=0o700, exist_ok=True)
    syscalls.mount("tmpfs", str(scratch), 0, "mode=0700,size=100%")
    (scratch / "criu").mkdir()
    for file in image.criu.iterdir():
        copy = scratch / "criu" / file.name
        if file.name.startswith(_REMOVED_FILE):
            copy.touch()
            syscalls.mount(str(file), str(copy), syscalls.MS_BIND)
        elif not file.name.startswith(pages.PREFIX):
            shutil.copyfile(file, copy)
    return scratch


def _kills_for_memory() -> int:
    return int(dict(map(str.split, Path("/proc/vmstat").read_text().splitlines()))["oom_kill"])


def _end_when_unwanted(asker: socket.socket, criu: Criu) -> None:
    """CRIU gives up by itself once the processes that it is restoring die."""
    with suppress(ConnectionError):
        asker.recv(1)
    deadline = time.monotonic() + _PATIENCE_SECONDS
    while time.monotonic() < deadline:
        criu.kill_restored()
        time.sleep(0.05)
    os._exit(0)
