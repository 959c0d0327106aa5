"""How fast a folder store in memory streams random data: verified and dropped, and on into a GPU.

Run by itself, `python -m tests.bench.stream GIB LANES...` tries other numbers of lanes.
"""

import asyncio
import multiprocessing
import socket
import statistics
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

from ranksnap.node.agent.feed import feed
from ranksnap.node.holder import feed as holders_end
from ranksnap.node.holder.arena import Piece
from ranksnap.node.holder.cuda import Cuda
from ranksnap.node.linux import syscalls
from ranksnap.storage import Store, _tasks
from ranksnap.toolchain import cuda_checkpoint
from tests.storage.images import MIB, noise

STEP = 64 * MIB


def dropped(size):
    return holders_end.Pages(SimpleNamespace(call=lambda *_: None), [Piece(0, 0, size)])


def on_gpu(size):
    return holders_end.Pages(cuda := Cuda(), [Piece(0, cuda.make("cuMemAlloc_v2", size), size)])


def hold(kind, size, feeds):
    pages, (keeper, _keepers_end), rings = kind(size), socket.socketpair(), []
    for sock in feeds:
        sock.send(b".")
        assert holders_end.take(sock, keeper, pages)
        rings.append(vars(pages).copy())  # what is pinned must stay mapped


async def rates(stored, kind, lanes):
    """In GB/s, for each of these numbers of lanes. The holder has started before the clock does."""
    pairs, found = [socket.socketpair() for _ in lanes], []
    arguments = kind, stored.files["pages"], [theirs for _, theirs in pairs]
    (holder := multiprocessing.get_context("spawn").Process(target=hold, args=arguments)).start()
    for count, (ours, theirs) in zip(lanes, pairs, strict=True):
        theirs.close()
        ours.recv(1)
        began = time.perf_counter()
        with patch.object(_tasks, "IN_FLIGHT", count):
            await feed(await stored.stream(["pages"]), {"pages": ours}, stored.files)
        found.append(round(stored.files["pages"] / (time.perf_counter() - began) / 1e9, 1))
    holder.join()
    assert holder.exitcode == 0
    return found


async def both(root, gib, lanes):
    (root / "image").mkdir()
    with open(root / "image/pages", "wb") as file, ThreadPoolExecutor() as pool:
        for block in pool.map(lambda n: noise(STEP, n), range(int(gib * 2**30) // STEP)):
            file.write(block)
    store = Store(root / "store")
    stored = await store.image(await store.upload("a", root / "image", streamed=["pages"]))
    kinds = (dropped, on_gpu) if cuda_checkpoint.has_driver() else (dropped,)
    return {f"{kind.__name__}, GB/s": await rates(stored, kind, lanes) for kind in kinds}


def run(gib, lanes):
    with tempfile.TemporaryDirectory() as root:
        syscalls.mount("tmpfs", root, 0)
        try:
            return asyncio.run(both(Path(root), gib, lanes))
        finally:
            syscalls.detach(root)


def measure(repeats):
    return {name: statistics.median(found) for name, found in run(4, [_tasks.IN_FLIGHT] * repeats).items()}


if __name__ == "__main__":
    print(run(float(sys.argv[1]), [int(count) for count in sys.argv[2:]]))
