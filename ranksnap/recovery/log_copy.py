"""A copy of the event log in the store, under `blobs/log/NAME/`.

blocks/POSITION-DIGEST   200 events, up to that one
tips/POSITION-DIGEST     the events after the last block; one for each history that the log has had

A piece is named by its last event, so any number of servers can write at once, and a log that has forked
overwrites nothing. Invariant: a tip is deleted only if the ledger has its events, and a newer tip is written.
"""

import asyncio
import re
import zlib
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Literal, NamedTuple

from ranksnap.model.errors import NotFound, StepError
from ranksnap.model.recovery import Mark, Piece
from ranksnap.recovery.signing import Signer
from ranksnap.storage import Store

if TYPE_CHECKING:
    from ranksnap.ledger import Ledger

FOLDER = "log"
BLOCK = 200
_NAME = re.compile(r"(\d{12})-([0-9a-f]{64})")
_LARGEST_PIECE = 256 << 20

Shelf = Literal["blocks", "tips"]


class Place(NamedTuple):
    shelf: Shelf
    end: Mark

    @property
    def name(self) -> str:
        return f"{self.end.position:012}-{self.end.digest}"

    @property
    def label(self) -> str:
        """What a user is shown, and can name."""
        return f"{self.shelf.removesuffix('s')}-{self.end.position}-{self.end.digest[:12]}"


@dataclass
class Branch:
    """Pieces that follow each other, which stay compressed until they are needed."""

    packed: list[bytes] = field(default_factory=list)

    def __iter__(self) -> Iterator[Piece]:
        return map(_unpack, self.packed)


class LogCopy:
    def __init__(self, store: Store, ledger: "Ledger", name: str, signer: Signer) -> None:
        """If the signer has no key, signatures are not checked."""
        self.name = name
        self._store = store
        self._ledger = ledger
        self._signer = signer

    async def extend(self, *, again: Literal["missing", "all"] | None = None) -> None:
        """Brings the copy up to the ledger's end. `again` also writes earlier blocks anew."""
        mending = self._ledger.mending
        tips = await self._held(await self._list("tips"))
        if (end := await mending.end()) is None or (Place("tips", end) in tips and not again):
            return
        start = 0 if again else max((_block_start(tip.end.position) for tip in tips), default=0)
        ends = range(start + BLOCK, end.position, BLOCK)
        there = await self._list("blocks") if len(ends) > 1 and again != "all" else set()
        for mark in sorted(await mending.marks(ends)):
            if Place("blocks", mark) not in there:
                await self._write("blocks", await mending.piece(mark.position - BLOCK, mark.position))
        tip = await mending.piece(_block_start(end.position), end.position)
        if tip.end == end:  # or a recovery has come between, and the blocks may be of another history
            await self._write("tips", tip)
            for older in (place for place in tips if place.end.position < end.position):
                await self._store.delete_blobs(self._key(older))

    async def tips_ahead(self) -> list[Place]:
        """Those that lead to an event which the ledger lacks, or that cannot be read."""
        tips = await self._list("tips")
        return [tip for tip in sorted(tips - await self._held(tips)) if await self._is_ahead(tip)]

    async def retire_tips(self) -> None:
        """Deletes those of former histories. Call it after `extend`, which has copied their events."""
        tips = await self._list("tips")
        for tip in tips - await self._held(tips):
            if not await self._is_ahead(tip):
                await self._store.delete_blobs(self._key(tip))

    async def branches(self) -> tuple[list[Branch], dict[Place, str]]:
        """All that the ledger does not have in that very order, and why each of the rest cannot be read."""
        places = await self._list("tips") | await self._list("blocks")
        found: dict[Mark, tuple[Mark, bytes]] = {}
        faults: dict[Place, str] = {}
        for place in sorted(places - await self._held(places)):
            try:
                piece, packed = await self._read(place)
                found[place.end] = piece.start, packed
            except NotFound:
                pass
            except StepError as error:
                faults[place] = str(error)
        branches = []
        for mark in sorted(found.keys() - {start for start, _ in found.values()}):
            branches.append(branch := Branch())
            while mark in found:
                mark, packed = found[mark]
                branch.packed.insert(0, packed)
            if mark.position and not await self._held([before := Place("blocks", mark)]):
                faults.setdefault(before, f"the events up to {mark.position} are missing from the log's copy")
        return branches, faults

    async def _is_ahead(self, tip: Place) -> bool:
        """A tip whose events were all moved by a recovery is not, even if someone puts it back."""
        place = tip
        while True:
            try:
                piece, _ = await self._read(place)
            except NotFound:
                return False
            except StepError:
                return place is tip
            if await self._ledger.mending.lacking(piece):
                return True
            place = Place("blocks", piece.start)
            if not place.end.position or await self._held([place]):
                return False

    async def _held(self, places: Iterable[Place]) -> set[Place]:
        if not (places := set(places)):
            return places
        marks = await self._ledger.mending.marks(place.end.position for place in places)
        return {place for place in places if place.end in marks}

    async def _list(self, shelf: Shelf) -> set[Place]:
        names = map(_NAME.fullmatch, await self._store.list_blobs(f"{FOLDER}/{self.name}/{shelf}"))
        return {Place(shelf, Mark(int(name[1]), name[2])) for name in names if name}

    def _key(self, place: Place) -> str:
        return f"{FOLDER}/{self.name}/{place.shelf}/{place.name}"

    async def _write(self, shelf: Shelf, piece: Piece) -> None:
        packed = await asyncio.to_thread(lambda: zlib.compress(piece.model_dump_json().encode(), 1))
        data = self._signer.sign("log", packed) + b"\n" + packed
        await self._store.put_blob(self._key(Place(shelf, piece.end)), data)

    async def _read(self, place: Place) -> tuple[Piece, bytes]:
        signature, _, packed = (await self._store.get_blob(self._key(place))).partition(b"\n")
        if not self._signer.has_key or self._signer.has_signed("log", packed, signature):
            with suppress(ValueError, zlib.error):
                piece = await asyncio.to_thread(_unpack, packed)
                if piece.end == place.end and self._ledger.mending.is_chained(piece):
                    return piece, packed
        raise StepError(f"the copy of the events up to {place.end.position} is damaged, or was forged")


def _block_start(position: int) -> int:
    return (position - 1) // BLOCK * BLOCK


def _unpack(packed: bytes) -> Piece:
    return Piece.model_validate_json(zlib.decompressobj().decompress(packed, _LARGEST_PIECE))
