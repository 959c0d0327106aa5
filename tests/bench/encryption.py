"""What encryption and the node's cache cost a transfer, with a folder in memory and with S3."""

import asyncio
import os
import secrets
import shutil
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path
from unittest.mock import patch

from ranksnap.storage import Cache, Store, key_file
from tests.bench.resident import medians
from tests.storage.images import MIB, noise, write
from tests.storage.seaweed import BUCKET, Seaweed


@contextmanager
def timed(figures, name):
    wall, processor = time.perf_counter(), time.process_time()
    yield
    figures[name] = {"seconds": time.perf_counter() - wall, "cpu_seconds": time.process_time() - processor}


async def once(root, source, bucket, keys=None, cached=False):
    cache, figures = Cache(root / "cache", 1 << 40), {}
    root.mkdir()
    store = Store(f"s3://{bucket}/{secrets.token_hex(4)}" if bucket else root / "store", keys, cache)
    with timed(figures, "upload"):
        tree = await store.upload("a", source, streamed=["gpu"])
    for name in ("download", "stream"):
        with timed(figures, name):
            stored = await store.image(tree, "fill" if cached else "bypass")
            if name == "download":
                await stored.download(["pages"], root / "back")
            else:
                await stored.verify(["gpu"], lambda _: None)
        await cache.settled()
    await store.drop("a")
    await store.collect()
    shutil.rmtree(root)
    return figures


def ratios(repeats, mib, bucket=None):
    with tempfile.TemporaryDirectory(dir="/dev/shm") as name:
        root = Path(name)
        source = write(root / "image", {"pages": noise(mib * MIB), "gpu": noise(mib * MIB, 1)})
        key_file.add(root / "keys")
        ways = {"plain": {}, "encrypted": {"keys": root / "keys"}, "filling_the_cache": {"cached": True}}
        # The first round warms the allocator up, and does not count.
        _, *runs = (
            {way: asyncio.run(once(root / "run", source, bucket, **options)) for way, options in ways.items()}
            for _ in range(repeats + 1)
        )
    got = medians(runs)

    def of_plain(way, names):
        plain = got["plain"]
        return {n: {k: round(plain[n][k] / got[way][n][k], 2) for k in plain[n]} for n in names}

    speeds = {
        "encrypted": of_plain("encrypted", ("upload", "download", "stream")),
        "filling_the_cache": of_plain("filling_the_cache", ("download", "stream")),
    }
    return {"mib": mib, "plain": got["plain"], "of_plain_speed": speeds}


def measure(repeats):
    with (
        tempfile.TemporaryDirectory() as root,
        Seaweed(Path(root)) as server,
        patch.dict(os.environ, server.environment),
    ):
        on_s3 = ratios(repeats, 192, BUCKET)
    return {"folder": ratios(repeats, 512), "s3": on_s3}
