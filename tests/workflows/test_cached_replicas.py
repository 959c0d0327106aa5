"""Replicas of a GPU job, and their nodes' caches. tests/storage/test_cache.py counts the requests."""

import asyncio
import shutil

import pytest

from ranksnap.api.schemas import NewReplica
from ranksnap.storage import Store
from ranksnap.storage._cache import _Reader
from ranksnap.storage._download import Extent, by_pack, span_of
from tests.cluster import wait_until
from tests.exchange import LabJob


async def entries_for(home, checkpoint):
    """The files that each node's cache has once it holds all of the node's image."""
    store, found = Store(home / "store"), []
    for image in (await store.found_manifest(checkpoint))[0].images:
        shelf, index = (
            home / "nodes" / image.node / "cache" / image.tree.digest,
            await store.index(image.tree.digest),
        )
        reader = _Reader(None, None, shelf, checkpoint, fills=False)
        gpu = {name for name, _ in index.files if name.startswith("gpu-memory/")}
        pages = {name for name in gpu if name.endswith(".pages")}
        assert pages, "nothing would be streamed"
        for names in (pages, gpu - pages, {name for name, _ in index.files} - gpu):
            for extents in by_pack(index.only(names).extents):
                found.append(reader.entry(span_of(index, [Extent(*fields) for fields in extents.tolist()])))
    return found


@pytest.mark.full
def test_a_second_replica_needs_nothing_of_the_store_but_a_verify_does(rig, tmp_path):
    job, home = rig.start(), rig.cluster.home
    entries = asyncio.run(entries_for(home, job.do("checkpoint", stop=True).checkpoint))

    def replicate():
        rig.jobs.append(replica := LabJob(rig.cluster))
        born = job.outcome(job.api.replicate(job.name, NewReplica(name=replica.name)).id)
        assert born.state == "succeeded", born.error
        replica.do("kill")

    job.do("restore")
    job.do("kill")
    assert not any(entry.parent.exists() for entry in entries)
    replicate()
    wait_until(lambda: all(entry.exists() for entry in entries), "the caches to catch up")

    away = [shutil.move(home / "store" / part, tmp_path / part) for part in ("packs", "trees")]
    try:
        replicate()
        assert "is missing from the store" in job.outcome(job.api.verify_checkpoint(job.name).id).error
    finally:
        for folder in away:
            shutil.move(folder, home / "store")
