"""Writes one checkpoint as frames, with only the chunks that it uses. Each is verified on its way."""

import asyncio
from collections.abc import Awaitable, Callable, Iterator
from typing import NamedTuple

import numpy as np
from blake3 import blake3
from numpy.typing import NDArray

from ranksnap.model.manifest import Manifest
from ranksnap.storage import _chunk
from ranksnap.storage._cipher import TAG
from ranksnap.storage._download import Damaged, Extent, reported, span_of
from ranksnap.storage._frames import CHUNK, COUNT, EXTENTS_PER_FRAME, Kind, Listing, Writer
from ranksnap.storage._objects import Objects
from ranksnap.storage._tasks import Pipeline
from ranksnap.storage._tree import Extents, Index

PACKS_AT_ONCE = 8


class Use(NamedTuple):
    """What an image has of one pack."""

    pack: int
    rows: NDArray[np.intp]
    """Which of the image's extents lie in it."""
    chunks: Extents
    """One of those for each chunk, by `start`."""
    numbers: NDArray[np.intp]
    """For each of `rows`, its place in `chunks`."""

    def table(self) -> bytes:
        table = np.empty(len(self.chunks), CHUNK)
        for field in ("digest", "length", "stored"):
            table[field] = self.chunks[field]
        return table.tobytes()


def uses(extents: Extents) -> Iterator[Use]:
    order = np.argsort(extents["pack"], kind="stable")
    for rows in np.split(order, np.flatnonzero(np.diff(extents["pack"][order])) + 1):
        if len(own := extents[rows]):
            _, first, numbers = np.unique(own["start"], return_index=True, return_inverse=True)
            yield Use(int(own["pack"][0]), rows, own[first], numbers)


async def export(
    objects: Objects, manifest: Manifest, index_of: Callable[[str], Awaitable[Index]], out: Writer
) -> None:
    await out.put(Kind.MANIFEST, manifest.model_dump_json().encode())
    sent: dict[bytes, int] = {}
    for image in manifest.images:
        index = await index_of(image.tree.digest)
        try:
            await _export_image(objects, index, sent, out)
        except Damaged as damage:
            raise await reported(objects, index, damage) from None
    await out.put(Kind.END, b"")


async def _export_image(objects: Objects, index: Index, sent: dict[bytes, int], out: Writer) -> None:
    """`sent` has the number of each pack that went before, by the digest of its table."""
    extents, packs = index.extents.copy(), list[int]()
    extents["stored"] -= TAG if index.key else 0
    async with Pipeline[bytes](PACKS_AT_ONCE, lambda payload: out.put(Kind.PACK, payload)) as reading:
        for use in uses(extents):
            if (name := blake3(table := use.table()).digest()) not in sent:
                sent[name] = len(sent)
                await reading.add(_payload(objects, index, use, table))
            extents["pack"][use.rows], extents["start"][use.rows] = len(packs), use.numbers
            packs.append(sent[name])
    listing = Listing(folders=index.folders, files=index.files, packs=packs, extents=len(extents))
    await out.put(Kind.IMAGE, listing.model_dump_json().encode())
    for first in range(0, len(extents), EXTENTS_PER_FRAME):
        await out.put(Kind.EXTENTS, extents[first : first + EXTENTS_PER_FRAME].tobytes())


async def _payload(objects: Objects, index: Index, use: Use, table: bytes) -> bytes:
    plain = (Extent(*fields) for fields in use.chunks.tolist())
    chunks = [chunk._replace(stored=chunk.stored + (TAG if index.key else 0)) for chunk in plain]
    span, cipher = span_of(index, chunks), index.cipher(use.pack)
    if (data := await objects.get_range(*span)) is None:
        raise Damaged(chunks[0], "missing")

    def gather() -> bytes:
        parts = [COUNT.pack(len(chunks)), table]
        for chunk in chunks:
            if len(part := data[chunk.start - span.start :][: chunk.stored]) < chunk.stored:
                raise Damaged(chunk, "truncated")
            stored = _chunk.unsealed(cipher, part, chunk.start, chunk.digest)
            if stored is None or _chunk.verified(stored, chunk.length, chunk.digest) is None:
                raise Damaged(chunk, "altered")
            parts.append(bytes(stored))
        return b"".join(parts)

    return await asyncio.to_thread(gather)
