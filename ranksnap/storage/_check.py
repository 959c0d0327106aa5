"""Whether the store still holds all of an image, judged without reading its chunks."""

from collections.abc import Awaitable, Callable
from functools import partial

from ranksnap.model.errors import StepError
from ranksnap.model.manifest import Manifest
from ranksnap.storage import _layout, _tree
from ranksnap.storage._objects import Objects
from ranksnap.storage._tree import Index


async def check(
    objects: Objects, manifest: Manifest, index_of: Callable[[str], Awaitable[Index]] | None = None
) -> None:
    """The first release's server loads this file late, and passes no `index_of`."""
    index_of = index_of or partial(_tree.read_plain, objects)
    needed: dict[str, int] = {}
    for digest in {image.tree.digest for image in manifest.images}:
        needed.update((await index_of(digest)).packs)
    sizes: dict[str, int] = {}
    for owner in set(map(_layout.owner, needed)):
        sizes.update((pack.key, pack.size) for pack in await objects.under(_layout.packs(owner)))
    marks = {mark.key for mark in await objects.under(_layout.DAMAGED)}
    for key, size in needed.items():
        if sizes.get(key) != size or _layout.damage_mark(key) in marks:
            fault = "damaged in" if key in sizes else "missing from"
            raise StepError(f"{key} is {fault} the store {objects.name}")
