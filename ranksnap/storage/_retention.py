"""Which packs may be deleted, decided without locks and without clocks.

A pack lives under the checkpoint that wrote it, and its key is never used by another. It is kept
while that checkpoint is not dropped, or while one that is not dropped has a hold on it.

Invariant: an upload borrows a pack only from a checkpoint that keeps it, and only if that lender was
not yet dropped AFTER the upload's hold was written. `collect` reads in the opposite order: tombstones,
then holds. So if it saw the lender's tombstone, it also sees the hold. If it did not, it sees what
made the lender keep the pack, by the same argument; unless the lender was dropped meanwhile and its
hold is gone, which a second look at the tombstones reveals.
"""

import asyncio
from collections.abc import Iterable

import zstandard

from ranksnap.model.errors import StepError
from ranksnap.storage import _layout
from ranksnap.storage._objects import Listed, Objects
from ranksnap.storage._tasks import each


async def is_dropped(objects: Objects, checkpoint: str) -> bool:
    return await objects.exists(_layout.tombstone(checkpoint))


async def refuse_if_dropped(objects: Objects, checkpoint: str) -> None:
    """Call after writing a checkpoint's records: those that came too late are taken back."""
    if await is_dropped(objects, checkpoint):
        await objects.delete_under(_layout.records(checkpoint))
        raise StepError(f"checkpoint {checkpoint} was aborted or removed, so nothing can be added to it")


async def hold(objects: Objects, key: str, packs: Iterable[str]) -> None:
    def encode() -> bytes:
        text = "\n".join(sorted(packs)).encode()
        return zstandard.ZstdCompressor(write_checksum=True).compress(text)

    await objects.put(key, await asyncio.to_thread(encode))


async def collect(objects: Objects) -> int:
    # A tree's offer is written first, so a tree that is listed before the offers has its offer listed.
    trees = await objects.under(_layout.TREES)
    dropped = await _tombstones(objects)
    while True:
        records = await objects.under(_layout.CHECKPOINTS)
        live = [record.key for record in records if _layout.owner(record.key) not in dropped]
        packs = await _unheld_packs(objects, dropped, filter(_layout.is_hold, live))
        before, dropped = dropped, await _tombstones(objects)
        if dropped == before:
            break
    offered = {_layout.tree(offer.tree) for offer in map(_layout.parse_offer, live) if offer}
    garbage = [
        *packs.values(),
        *(tree for tree in trees if tree.key.partition(".")[0] not in offered),
        *(record for record in records if _layout.owner(record.key) in dropped),
    ]
    marks = {mark.key for mark in await objects.under(_layout.DAMAGED)}
    await objects.delete([*marks.intersection(map(_layout.damage_mark, packs)), *(g.key for g in garbage)])
    return sum(item.size for item in garbage)


async def _tombstones(objects: Objects) -> set[str]:
    return {_layout.owner(item.key) for item in await objects.under(_layout.DROPPED)}


async def _unheld_packs(objects: Objects, dropped: set[str], holds: Iterable[str]) -> dict[str, Listed]:
    packs: dict[str, Listed] = {}
    for checkpoint in dropped.intersection(await objects.folders(_layout.PACKS)):
        packs.update((pack.key, pack) for pack in await objects.under(_layout.packs(checkpoint)))

    async def spare(key: str) -> None:
        data = await objects.get(key) if packs else None
        if data is None:
            return
        try:
            held = zstandard.decompress(data).decode().split()
        except zstandard.ZstdError as error:
            raise StepError(
                f"{key} is damaged in the store {objects.name}, so nothing can be freed safely. "
                f"Remove checkpoint {_layout.owner(key)}."
            ) from error
        for pack in held:
            packs.pop(pack, None)

    await each(holds, spare)
    return packs
