import asyncio
import json
import os

import pytest
from blake3 import blake3

from ranksnap.model.errors import BadUsage, NotFound, Refused, StepError
from ranksnap.model.manifest import Tree
from ranksnap.storage import Store
from tests.storage.images import manifest_of, noise

MANIFEST = "checkpoints/a/commit/manifest.json"


@pytest.fixture
async def manifest(store, image):
    return manifest_of("a", await store.upload("a", image({"file": noise(100)})))


async def test_a_checkpoint_exists_once_it_is_committed(store, manifest):
    with pytest.raises(NotFound, match="missing"):
        await store.manifest("a", "0" * 64)
    digest = await store.commit(manifest)
    assert await store.commit(manifest) == digest
    assert await store.manifest("a", digest) == manifest


async def test_of_rival_manifests_exactly_one_wins(store, manifest):
    rivals = [manifest.model_copy(update={"job": f"job{n}"}) for n in range(8)]
    results = await asyncio.gather(*map(store.commit, rivals), return_exceptions=True)
    [winner] = [number for number, result in enumerate(results) if not isinstance(result, StepError)]
    assert await store.manifest("a", results[winner]) == rivals[winner]


async def test_nothing_brings_a_dropped_checkpoint_back(store, backend, manifest, image):
    digest = await store.commit(manifest)
    await store.drop("a")
    await store.drop("a")
    with pytest.raises(StepError, match="aborted or removed"):
        await store.commit(manifest)
    with pytest.raises(StepError, match="aborted or removed"):
        await store.upload("a", image({"file": b"late"}))
    with pytest.raises(NotFound, match="was removed"):
        await store.manifest("a", digest)
    await store.collect()
    assert backend.sizes() == {"dropped/a": 0}


async def test_a_drop_in_mid_commit_wins(store, backend, manifest, monkeypatch):
    create = store._objects.create

    async def late_create(key, data):
        await Store(backend.location).drop("a")
        return await create(key, data)

    monkeypatch.setattr(store._objects, "create", late_create)
    with pytest.raises(StepError, match="aborted or removed"):
        await store.commit(manifest)
    assert not backend.sizes("checkpoints")


async def test_an_image_that_went_to_another_store_is_not_committed(store):
    with pytest.raises(StepError, match="image of n1 is not in the store"):
        await store.commit(manifest_of("a", Tree(digest="0" * 64, size=1, stored_bytes=1)))


async def test_an_altered_manifest_is_refused(store, backend, manifest):
    digest = await store.commit(manifest)
    backend.raw.put(MANIFEST, backend.read(MANIFEST).replace(b"root", b"toor"))
    with pytest.raises(StepError, match="does not match its digest"):
        await store.manifest("a", digest)


async def test_a_manifest_from_a_later_release_says_so(store, backend):
    data = json.dumps({"version": 2}).encode()
    backend.raw.put(MANIFEST, data)
    with pytest.raises(Refused, match=r"version 2.*Upgrade"):
        await store.manifest("a", blake3(data).hexdigest())


async def test_blobs_are_kept_until_their_prefix_is_deleted(store):
    for key in ("op/1", "op/2/x", "op2/1", "single"):
        await store.put_blob(key, b"old")
        await store.put_blob(key, key.encode())
    for prefix in ("op/", "single", "never-used"):
        await store.delete_blobs(prefix)
    await store.collect()
    assert await store.get_blob("op2/1") == b"op2/1"
    for key in ("op/1", "op/2/x", "single"):
        with pytest.raises(NotFound):
            await store.get_blob(key)


@pytest.mark.parametrize("name", ["", "..", "../packs", "/etc", "a//b", "a\n", "x" * 5000], ids=range(7))
async def test_a_name_cannot_lead_out_of_its_place(tmp_path, name):
    store = Store(tmp_path / "store")
    for call in (store.drop, store.get_blob, store.delete_blobs):
        with pytest.raises(BadUsage):
            await call(name)
    assert not os.listdir(tmp_path)


@pytest.mark.parametrize("location", ["", "ftp://x/y", "s3://", "s3://[", "s3://key:hunter2@bucket"])
def test_a_bad_location_is_refused(location):
    with pytest.raises(BadUsage) as refusal:
        Store(location)
    assert "hunter2" not in str(refusal.value)
