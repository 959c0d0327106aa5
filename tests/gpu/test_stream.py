"""Owned memory comes back from the store through real holders, with no file of pages."""

import asyncio

import pytest

from ranksnap.model.errors import StepError
from ranksnap.node.agent.filling import Filling
from ranksnap.node.gpu import Gpus
from ranksnap.node.linux import wire
from ranksnap.storage import Store
from tests.gpu.ranks import each_driver, save

pytestmark = pytest.mark.root

BEGIN = """
from gpu_owner import *
made = fill([513, 9 * MIB, 3 * MIB])
put(sparse := allocate(8 * MIB), bytes(8 * MIB)); put(sparse + 5 * MIB, b'x' * 100)
"""
CHECK = "check(made); assert get(sparse, 8 * MIB) == bytes(5 * MIB) + b'x' * 100 + bytes(3 * MIB - 100)"


async def stop(gpus, processes, image):
    """Leaves the pages only in a store, and returns the image there."""
    (saving := save(gpus, processes, image)).close()
    saving.demand_whole()
    gpus.forget()
    (outer := image.with_name("outer") / image.name).mkdir(parents=True)
    for file in image.glob("*.pages"):
        (outer / file.name).write_bytes(file.read_bytes())
        file.unlink()
    store = Store(image.with_name("store"))
    return await store.image(await store.upload("a", outer.parent))


async def restore(gpus, processes, image, stored):
    loadings = asyncio.Queue()

    async def start(feed):
        loadings.put_nowait(gpus.loading(image, {}, feed=feed))

    filling = Filling(start, stored, image.parent, 60)
    loading = await loadings.get()
    gpus.restored(processes)
    await asyncio.to_thread(gpus.restore, processes, {}, None, loading)
    gpus.unlock(processes)
    loading.close()
    assert filling.done == sum(stored.files.values())


@each_driver
async def test_memory_comes_back_from_a_stream(node, image):
    gpus, ranks, _ = node
    ranks.gate.own_memory()
    processes = ranks.start("gpu_puppet.py", 1)
    ranks.do(BEGIN + "put(host := place(new_block(location=(3, 0)), locations=[(1, 0), (3, 0)]), b'host')")
    await restore(gpus, processes, image, await stop(gpus, processes, image))
    ranks.do(f"{CHECK}; assert get(host, 5) == b'host\\0'")
    ranks.finish()


async def test_each_gpu_gets_its_own_pages_and_zeros_where_the_stream_has_holes(owner, ranks, fake, image):
    second = {"CUDA_VISIBLE_DEVICES": "1"}
    processes = ranks.start("gpu_puppet.py", 2, environment=lambda rank: second if rank else {})
    for rank in (0, 1):
        ranks.do(BEGIN + "put(mark := allocate(1), bytes([RANK + 1]))", rank)
    stored = await stop(owner, processes, image)
    assert len(stored.files) == 2
    fake.configure(dirty=True)
    await restore(owner, processes, image, stored)
    for rank in (0, 1):
        ranks.do(f"{CHECK}; assert get(mark, 1)[0] == RANK + 1", rank)
    ranks.finish()


async def test_a_stream_that_breaks_off_or_stalls_fails_the_loading(owner, ranks, fake, image):
    await stop(owner, ranks.start("gpu_puppet.py", 1), image)
    with wire.listen(feed := image.with_name("feed"), 0o600) as agent:
        broken = owner.loading(image, {}, feed=feed)
        agent.accept()[0].close()
        with pytest.raises(StepError, match="the agent stopped in the middle"):
            broken.finish()
        stalled = Gpus(fake.tools, 0.1, ranks.gate).loading(image, {}, feed=feed)
        with pytest.raises(StepError, match=r"not filled within 0\.1 s\. The store"):
            stalled.finish()
    for loading in (broken, stalled):
        loading.close()
    owner.forget()
