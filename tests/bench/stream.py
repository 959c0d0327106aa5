"""How fast random data in memory fills a GPU: from a folder store, and from a warm image.

Run by itself, `python -m tests.bench.stream GIB LANES...` tries other numbers of lanes.
"""

import asyncio
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from pathlib import Path
from unittest.mock import patch

from ranksnap import paths
from ranksnap.node.agent.filling import Filling
from ranksnap.node.gpu import Gate, Gpus, host_memory, local_gpus
from ranksnap.node.gpu.blocks import Block, Index
from ranksnap.node.linux import syscalls
from ranksnap.storage import Store, _stream
from tests.bench.resident import medians
from tests.storage.images import MIB, noise

BLOCK = 64 * MIB
PAGES = "gpu-memory/0.pages"


def make_image(folder, blocks, gpu):
    host_memory.mount(folder, (blocks + 1) * BLOCK)
    with open(folder / "0.pages", "wb") as file, ThreadPoolExecutor() as pool:
        file.writelines(pool.map(lambda number: noise(BLOCK, number), range(blocks)))
    (folder / "0.map").write_bytes(b"\1" * (blocks * BLOCK // host_memory.HUGE_PAGE))
    Index(blocks=(Block("device", BLOCK, gpu, None, (), False, 0),) * blocks).write(folder)


def rate(stored, since):
    return round(stored.files[PAGES] / (time.perf_counter() - since) / 1e9, 1)


async def only_verified(stored):
    began = time.perf_counter()
    await stored.verify([PAGES], lambda _: None)
    return {"gb_per_s": rate(stored, began)}


async def filled(root, stored, source):
    gpus, loadings = Gpus(paths.tools(), gate=Gate(root)), asyncio.Queue()

    async def start(feed):
        loadings.put_nowait(gpus.loading(root / "image/gpu-memory", {}, feed=feed))

    began = time.perf_counter()
    filling = Filling(start, source, root, 600)
    loading = await loadings.get()
    await asyncio.to_thread(loading.provide)
    created = time.perf_counter()
    await asyncio.to_thread(loading.finish)
    figures = {"holder_start_s": round(created - began, 2), "gb_per_s": rate(stored, created)}
    filling.check()
    loading.close()
    gpus.forget()
    return figures


async def each_way(root, gib, lanes):
    gpus, store, runs = local_gpus(paths.tools()).gpus, Store(root / "store"), []
    make_image(root / "image/gpu-memory", int(gib * 2**30) // BLOCK, gpus[0].uuid if gpus else "")
    stored = await store.image(await store.upload("a", root / "image", streamed=[PAGES]))
    for count in lanes:
        with patch.object(_stream, "_most_lanes", return_value=count) if count else nullcontext():
            runs.append({"only verified": await only_verified(stored)})
            for name, source in {"cold": stored, "warm": None}.items() if gpus else ():
                runs[-1][name] = await filled(root, stored, source)
        print(f"{count or 'default'} lanes: {runs[-1]}", file=sys.stderr)
    return runs


def run(gib, lanes):
    with tempfile.TemporaryDirectory() as root:
        syscalls.mount("tmpfs", root, 0)
        try:
            return asyncio.run(each_way(Path(root), gib, lanes))
        finally:
            syscalls.detach(root)


def measure(repeats):
    return medians(run(4, [0] * repeats))


if __name__ == "__main__":
    run(float(sys.argv[1]), [int(count) for count in sys.argv[2:]])
