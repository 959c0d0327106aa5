"""What a node keeps of the images that it fetched."""

import asyncio
import shutil
import threading
from collections import Counter

import pytest

from ranksnap.model.errors import StepError
from ranksnap.node.state.image import Image
from ranksnap.storage import Cache, Store, _cache, _shelves, key_file
from ranksnap.storage._folder import Folder
from tests.storage.images import MIB, contents, manifest_of, noise
from tests.storage.test_faults import DAMAGE, KINDS, harm
from tests.storage.test_stream import Collector

FILES = {"pages": noise(12 * MIB), "text": KINDS["compressed"], "small": b"small"}
GPU = noise(12 * MIB, 1) + KINDS["compressed"]


class Node:
    def __init__(self, location, folder, image, limit=1 << 30, keys=None):
        self.folder, self._image = folder, image
        self.cache = Cache(folder, limit)
        self.store = Store(location, keys, self.cache)

    async def save(self, checkpoint="a", files=FILES, gpu=GPU):
        tree = await self.store.upload(checkpoint, self._image(files | {"gpu": gpu}), streamed=["gpu"])
        await self.store.commit(manifest_of(checkpoint, tree))
        return tree

    async def restore(self, tree, how="fill", files=FILES, gpu=GPU):
        """As an agent does: the GPU's pages are streamed while the rest is downloaded."""
        stored, target = await self.store.image(tree, how), self._image({})
        sink = Collector(stream := await stored.stream(["gpu"]))
        async with asyncio.TaskGroup() as group:
            group.create_task(stream.into(sink))
            group.create_task(stored.download(files, target))
        assert contents(target) == contents(self._image(files)) and sink.file("gpu", len(gpu)) == gpu

    async def held(self):
        await self.cache.settled()
        return {shelf.name: sum(f.stat().st_size for f in shelf.iterdir()) for shelf in self.folder.glob("*")}


@pytest.fixture
def node(tmp_path, image):
    return lambda location, folder=tmp_path / "cache", **more: Node(location, folder, image, **more)


def small(seed, mib=1):
    return {"files": {"pages": noise(mib * MIB, seed)}, "gpu": b""}


@pytest.mark.parametrize("encrypted", [False, True])
async def test_replicas_that_start_together_fetch_once_and_a_later_one_asks_nothing(
    flaky, node, tmp_path, encrypted
):
    key_file.add(tmp_path / "keys")
    here = node(flaky.location, keys=tmp_path / "keys" if encrypted else None)
    tree = await here.save()
    flaky.requests.clear()
    await here.restore(tree, "bypass")
    once = Counter(flaky.requests)

    flaky.requests.clear()
    await asyncio.gather(*(here.restore(tree) for _ in range(3)))
    await here.cache.settled()
    assert Counter(flaky.requests) == once
    flaky.requests.clear()
    await here.restore(tree)
    await here.restore(tree, "use")
    await here.cache.settled()
    assert flaky.requests == []
    files = list(here.folder.glob("*/*"))
    assert any(GPU[:100] in file.read_bytes() for file in files) != encrypted
    assert not any(path.stat().st_mode & 0o077 for path in (here.folder, *files))


@pytest.mark.parametrize("read_as_files", [True, False])
async def test_a_first_restore_waits_for_no_write_and_the_cache_catches_up_afterwards(
    backend, node, monkeypatch, read_as_files
):
    if not read_as_files:
        monkeypatch.setattr(Folder, "path", lambda *_: None)
    free, write = threading.Event(), _shelves._write
    monkeypatch.setattr(_shelves, "_write", lambda *arguments: free.wait() and write(*arguments))
    monkeypatch.setattr(_cache, "_MOST_UNWRITTEN", MIB)
    here = node(backend.location)
    tree = await here.save()
    try:
        await asyncio.wait_for(here.restore(tree), 120)
        assert sum(map(len, here.cache._unwritten.values())) <= 9 * MIB
    finally:
        free.set()
    await here.cache.settled()
    backend.raw.delete([*backend.sizes("packs"), *backend.sizes("trees")])
    await node(backend.location).restore(tree)  # as an agent that was restarted


async def test_a_job_that_is_resumed_adds_nothing_and_neither_does_a_cache_of_no_size(backend, node):
    here = node(backend.location)
    await here.restore(tree := await here.save(**small(0)), "use", **small(0))
    await (off := node(backend.location, limit=0)).restore(tree, **small(0))
    assert await here.held() == await off.held() == {}


@pytest.mark.parametrize("damage", DAMAGE)
async def test_a_damaged_cache_is_mended_from_the_store_which_is_not_blamed(backend, node, damage):
    here, data = node(backend.location), {"files": {"pages": KINDS["raw"]}, "gpu": KINDS["compressed"]}
    await here.restore(tree := await here.save(**data), **data)
    await here.cache.settled()
    for file in (file for file in here.folder.glob("*/*") if file.name != "checkpoint"):
        file.unlink() if (bad := DAMAGE[damage](file.read_bytes())) is None else file.write_bytes(bad)
    await here.restore(tree, **data)
    await here.cache.settled()
    assert not backend.sizes("damaged")
    backend.raw.delete([*backend.sizes("packs"), *backend.sizes("trees")])
    await here.restore(tree, **data)


@pytest.mark.parametrize("name", ["pages", "gpu"])
async def test_a_damaged_store_fails_a_verify_whatever_is_cached_and_poisons_no_cache(backend, node, name):
    data = {"files": {"pages": KINDS["raw"] * (name == "pages")}, "gpu": KINDS["raw"] * (name == "gpu")}
    here = node(backend.location)
    await here.restore(tree := await here.save(**data), **data)
    await here.cache.settled()
    good = backend.read(key := next(iter(backend.sizes("packs"))))
    harm(backend, "packs", "altered", key)
    with pytest.raises(StepError, match="is altered in the store"):
        await (await here.store.image(tree)).verify([name], lambda _: None)

    shutil.rmtree(here.folder)
    with pytest.raises(ExceptionGroup) as failure:
        await here.restore(tree, **data)
    assert failure.group_contains(StepError, match="is altered in the store")
    await here.cache.settled()
    backend.raw.put(key, good)
    await here.restore(tree, **data)


async def test_the_longest_unused_image_goes_first_and_one_that_is_too_large_is_kept_in_part(backend, node):
    here = node(backend.location, limit=2.5 * MIB)
    trees = [await here.save(f"c{seed}", **small(seed)) for seed in range(3)]
    for seed in (0, 1, 0, 2):
        await asyncio.sleep(0.02)  # a folder's time moves in ticks
        await here.restore(trees[seed], **small(seed))
        await here.cache.settled()
    assert set(await here.held()) == {trees[0].digest, trees[2].digest}

    here = node(backend.location, limit=10 * MIB)
    await here.restore(large := await here.save())
    held = await here.held()
    assert held[large.digest] > MIB and sum(held.values()) <= 10 * MIB + 100


@pytest.mark.root
async def test_the_cache_leaves_most_of_the_disk_free_and_gives_way(backend, node, small_disk, monkeypatch):
    monkeypatch.setenv("RANKSNAP_NODE_DIR", str(small_disk))
    here = node(backend.location, Image.cache())
    trees = [await here.save(f"c{seed}", **small(seed)) for seed in range(6)]
    for seed, tree in enumerate(trees):
        await here.restore(tree, **small(seed))
        await here.cache.settled()
    assert len(await here.held()) == 3

    (small_disk / "filler").write_bytes(noise(10 * MIB))
    await here.store.tidy_cache()
    assert list(await here.held()) == [trees[-1].digest]
    assert Image.shortage("n1", 4 * MIB) is None and await here.held()
    assert Image.shortage("n1", 5 * MIB + MIB // 2) is None and not await here.held()


async def test_a_cache_that_cannot_be_written_fails_no_restore(backend, node, tmp_path):
    (tmp_path / "cache").touch()
    here = node(backend.location)
    await here.restore(await here.save(**small(0)), **small(0))
    assert await here.held() == {}


async def test_a_removed_checkpoint_leaves_the_cache(backend, node, monkeypatch):
    monkeypatch.setattr(_cache, "_ASK_SECONDS", 0)
    here = node(backend.location)
    trees = [await here.save(f"c{seed}", **small(seed)) for seed in range(2)]
    for seed, tree in enumerate(trees):
        await here.restore(tree, **small(seed))
    await here.cache.settled()
    await here.store.drop("c0")
    await (restarted := node(backend.location)).store.tidy_cache()
    assert list(await restarted.held()) == [trees[1].digest]
    await node(backend.location, limit=0).store.tidy_cache()
    assert not await here.held()
