"""What a node keeps, so that a restore there need not fetch it. It gives way to whatever needs the room.

The warm image is the node's newest, unpacked. One restore takes it over, and edits it. The cache has what
replicas fetched, as the store gave it, and serves any number. A restore takes each chunk from the first of
the warm image, the cache and the store that has it right.
"""

import asyncio
import os
import time
from contextlib import suppress

from ranksnap.model.attempt import Attempt
from ranksnap.model.errors import Unavailable
from ranksnap.model.manifest import Tree
from ranksnap.node.state.image import Image
from ranksnap.settings import Settings
from ranksnap.storage import Cache, Store, StoredImage

_TIDY_SECONDS = 30.0


def cache(settings: Settings) -> Cache:
    return Cache(Image.cache(), int(settings.node_cache_gib * (1 << 30)))


async def image(store: Store, tree: Tree, attempt: Attempt) -> StoredImage:
    """Only a replica fills the cache. A job that is resumed moves on, and reads that image no more."""
    return await store.image(tree, "fill" if attempt.replica else "use")


async def keep_tidy(settings: Settings, store: Store) -> None:
    while True:
        with suppress(Unavailable, OSError):
            await asyncio.to_thread(expire, settings.keep_warm_seconds)
            await store.tidy_cache()
        await asyncio.sleep(_TIDY_SECONDS)


def keep(image: Image, tree: Tree) -> None:
    with suppress(OSError):  # a repeat, or another replica has just kept the same
        os.utime(image.folder)
        expire()
        image.folder.rename(_of(tree).folder)


def take(tree: Tree, image: Image) -> bool:
    """Moves the kept image into place, if it is that one."""
    try:
        _of(tree).folder.rename(image.folder)
    except OSError:
        expire()
        return False
    return True


def expire(older_than: float = 0.0) -> None:
    for folder in list(Image.home().glob("warm-*")):
        with suppress(FileNotFoundError):
            if not older_than or time.time() - folder.stat().st_mtime >= older_than:
                Image(folder).remove()


def _of(tree: Tree) -> Image:
    return Image(Image.home() / f"warm-{bytes.fromhex(tree.digest).hex()}")
