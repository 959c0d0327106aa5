"""What it costs an incremental upload to S3 that it reads back the packs which it borrows."""

import asyncio
import os
import tempfile
import time
from pathlib import Path
from unittest.mock import patch

from ranksnap.storage import Store
from ranksnap.storage._catalog import Catalog
from ranksnap.storage._objects import Objects
from tests.bench.resident import medians
from tests.storage.images import MIB, changed, noise, write
from tests.storage.seaweed import BUCKET, Seaweed


async def upload(store, checkpoint, folder, like):
    read, get = 0, Objects.get

    async def counted(objects, key):
        nonlocal read
        data = await get(objects, key)
        read += len(data or b"")
        return data

    with patch.object(Objects, "get", counted):
        start = time.perf_counter()
        tree = await store.upload(checkpoint, folder, like=like)
        seconds = time.perf_counter() - start
    return tree, {"seconds": seconds, "read": read / tree.size, "written": tree.stored_bytes / tree.size}


async def on_trust(catalog, pack):
    key, size = catalog.packs[pack]
    return await catalog._objects.size(key) == size


async def once(root, number, mib):
    store, memory = Store(f"s3://{BUCKET}/{number}"), noise(mib * MIB, number)
    tree, first = await upload(store, "first", write(root, {"pages": memory}), [])
    write(root, {"pages": changed(memory, runs=4)})
    _, verified = await upload(store, "verified", root, [tree])
    with patch.object(Catalog, "_examine", on_trust):
        _, trusted = await upload(store, "trusted", root, [tree])
    return {"first": first, "read_back": verified, "on_trust": trusted}


def measure(repeats, mib=256):
    with (
        tempfile.TemporaryDirectory() as root,
        Seaweed(write(Path(root, "seaweed"), {})) as server,
        patch.dict(os.environ, server.environment),
    ):
        # A new server is slow to take its first objects, so the first run does not count.
        _, *runs = (asyncio.run(once(Path(root, "image"), number, mib)) for number in range(repeats + 1))
    return {"mib": mib} | medians(runs)
