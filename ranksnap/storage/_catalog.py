"""The chunks that an upload need not send: those of earlier trees, and those that it has sent itself.

Invariant: a pack of an earlier tree is relied on only after this upload has read it and found every chunk
that it lends sound. So damage is never handed down, and a checkpoint is as good as one that shares nothing.
"""

import asyncio
import logging
import secrets
import struct
from collections import defaultdict
from collections.abc import Iterable, Sequence

import numpy as np

from ranksnap.model.errors import StepError, Unavailable
from ranksnap.storage import _chunk, _layout, _retention, _tree
from ranksnap.storage._cipher import Key, PackCipher, sealed_by
from ranksnap.storage._layout import Offer
from ranksnap.storage._objects import Objects
from ranksnap.storage._tasks import Threads
from ranksnap.storage._tree import Extents, Index

log = logging.getLogger(__name__)

_MAX_LENDERS = 8
_MAX_BORROWED_CHUNKS = 500_000
_MIN_USE = 0.5
"""A pack that is mostly out of date is not borrowed from, so that it goes with its last checkpoint."""

PLACE = struct.Struct("<III")
"""Pack, start and stored length: the end of an extent. As bytes, a million of them stay small."""
_PENDING = b""


class Catalog:
    def __init__(self, objects: Objects, checkpoint: str, threads: Threads, key: Key | None = None) -> None:
        """Only trees under the same key lend, so that no byte of a checkpoint is under another, or none."""
        self._key = key
        self._met_other_key = False
        self._objects = objects
        self._checkpoint = checkpoint
        self._threads = threads
        self._hold = _layout.hold(checkpoint, secrets.token_hex(8))
        self._holding = False
        self._intact: dict[int, bool] = {}
        self._lent = defaultdict[int, list[Extents]](list)
        self._reading = defaultdict[int, asyncio.Lock](asyncio.Lock)
        self.packs: list[tuple[str, int]] = []
        self.places: dict[bytes, bytes] = {}

    async def borrow(self, job: str, node: str, among: Sequence[str] | None) -> None:
        """Learn the trees that are most likely to be like this one. `_retention` says why this is safe."""
        if among is None:
            lenders = await self._search(job, node)
        else:
            lenders = [index for tree in among[:_MAX_LENDERS] if (index := await self._read(tree))]
        if not lenders:
            return
        await self.hold(key for index in lenders for key, _ in index.packs)
        marks = {mark.key for mark in await self._objects.under(_layout.DAMAGED)}
        for index in lenders:
            if not await _retention.is_dropped(self._objects, index.checkpoint):
                await asyncio.to_thread(self._learn, index, marks)

    async def hold(self, packs: Iterable[str]) -> None:
        """The first call keeps all that might be needed; the second lets go of what was not."""
        foreign = {key for key in packs if _layout.owner(key) != self._checkpoint}
        if foreign or self._holding:
            self._holding = True
            await _retention.hold(self._objects, self._hold, foreign)

    async def claim(self, digests: list[bytes]) -> list[int]:
        """Which of these chunks the caller has to store. No other caller is given them."""
        for pack in {self._pack_of(digest) for digest in digests}:
            if pack is not None and pack not in self._intact:
                async with self._reading[pack]:
                    if pack not in self._intact:
                        self._intact[pack] = await self._examine(pack)
                self._reading.pop(pack, None)
        claimed = []
        for number, digest in enumerate(digests):
            pack = self._pack_of(digest)
            if digest not in self.places or (pack is not None and not self._intact[pack]):
                self.places[digest] = _PENDING
                claimed.append(number)
        return claimed

    async def _examine(self, pack: int) -> bool:
        (key, size), chunks = self.packs[pack], self._lent[pack]
        try:
            data = await self._objects.get(key)
        except Unavailable as error:
            log.warning("cannot read %s, so its chunks are sent again: %s", key, error)
            return False
        if data is None:
            return False
        cipher = self._key.for_pack(key) if self._key else None
        if len(data) == size and await self._threads.run(_all_sound, memoryview(data), chunks, cipher):
            return True
        log.warning("%s is damaged in the store %s, so its chunks are sent again", key, self._objects.name)
        if len(data) == size:  # Retention sees a wrong size by itself.
            await self._objects.put(_layout.damage_mark(key), b"")
        return False

    def record(self, key: str, chunks: Iterable[tuple[bytes, int]]) -> None:
        """A pack of this upload, with its chunks' digests and stored lengths."""
        pack, start = len(self.packs), 0
        for digest, stored in chunks:
            self.places[digest] = PLACE.pack(pack, start, stored)
            start += stored
        self.packs.append((key, start))
        self._intact[pack] = True

    def _pack_of(self, digest: bytes) -> int | None:
        place = self.places.get(digest)
        return PLACE.unpack(place)[0] if place else None

    async def _search(self, job: str, node: str) -> list[Index]:
        offers: list[tuple[bool, bool, float, Offer]] = [
            (offer.job == job, offer.node == node, item.modified.timestamp(), offer)
            for item in await self._objects.under(_layout.CHECKPOINTS)
            if (offer := _layout.parse_offer(item.key))
        ]
        lenders: list[Index] = []
        seen: set[tuple[str, str]] = set()
        for *_, offer in sorted(offers, reverse=True):
            if len(lenders) == _MAX_LENDERS or sum(len(i.extents) for i in lenders) > _MAX_BORROWED_CHUNKS:
                break
            # A node's older trees add little to its newest. Unnamed nodes cannot be told apart.
            if (offer.job, offer.node) in seen and offer.node != _layout.tag(""):
                continue
            if index := await self._read(offer.tree):
                lenders.append(index)
                seen.add((offer.job, offer.node))
            elif self._met_other_key:
                break  # Those that follow are older still.
        return lenders

    async def _read(self, tree: str) -> Index | None:
        data = await self._objects.get(_layout.tree(tree))
        if data and sealed_by(data) != (self._key.id if self._key else None):
            self._met_other_key = True
            return None
        try:
            return await asyncio.to_thread(_tree.decode, data, tree, self._key)
        except StepError:
            return None  # Being written, being deleted or damaged: it only saves nothing.

    def _learn(self, index: Index, damage_marks: set[str]) -> None:
        extents = index.extents
        _, first = np.unique(extents["pack"].astype(np.uint64) << 32 | extents["start"], return_index=True)
        chunks = extents[first]
        used = np.bincount(chunks["pack"], chunks["stored"], len(index.packs))
        numbers = {key: number for number, (key, _) in enumerate(self.packs)}
        lent: dict[int, int] = {}
        for theirs, (key, size) in enumerate(index.packs):
            if used[theirs] >= size * _MIN_USE and _layout.damage_mark(key) not in damage_marks:
                lent[theirs] = numbers.get(key, len(self.packs))
                if key not in numbers:
                    self.packs.append((key, size))
        # `chunks` is in the order of the packs.
        for own in np.split(chunks, np.flatnonzero(np.diff(chunks["pack"])) + 1):
            if len(own) and (pack := int(own["pack"][0])) in lent:
                self._lent[lent[pack]].append(own)
        for chunk in chunks:
            digest, _, _, _, pack, start, stored = chunk.item()
            if pack in lent:
                self.places.setdefault(digest, PLACE.pack(lent[pack], start, stored))


def _all_sound(pack: memoryview, lent: list[Extents], cipher: PackCipher | None) -> bool:
    chunks = {(digest, length, *place) for own in lent for digest, _, _, length, _, *place in own.tolist()}
    return all(
        _chunk.verified(_chunk.unsealed(cipher, pack[start : start + stored], start, digest), length, digest)
        for digest, length, start, stored in chunks
    )
