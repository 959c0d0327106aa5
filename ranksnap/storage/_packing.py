"""Gives a run of chunks the name and the bytes of a pack."""

from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

from blake3 import blake3

from ranksnap.storage import _chunk, _layout
from ranksnap.storage._cipher import TAG, Key

LEAD = 5 << 20
"""With this much room before the chunks, sealing nearly always needs no second buffer."""


class Chunk(NamedTuple):
    digest: bytes
    length: int
    stored: int
    """Its length once it is compressed, if that paid."""


class Pack(NamedTuple):
    key: str
    data: memoryview
    chunks: list[tuple[bytes, int]]
    """Digests, and lengths in `data`."""


def pack(checkpoint: str, chunks: Sequence[Chunk], room: memoryview, first: int, key: Key | None) -> Pack:
    """The chunks lie end to end in `room`, from `first` on. Sealing overwrites them, and what is before.

    A pack is named by its contents, so that a repeat, or another node with the same data, finds it there.
    """
    starts = list(accumulate((chunk.stored for chunk in chunks), initial=first))
    listed = b"".join(chunk.digest + chunk.stored.to_bytes(4, "little") for chunk in chunks)
    if not key:
        name = f"{_layout.packs(checkpoint)}/{blake3(listed).hexdigest(20)}"
        return Pack(name, room[first : starts[-1]], [(chunk.digest, chunk.stored) for chunk in chunks])

    parts = [(chunk, room[start:][: chunk.stored]) for chunk, start in zip(chunks, starts, strict=False)]
    # Two releases of zstd may make different frames of one chunk, and those must not share a nonce.
    frames = b"".join(_chunk.digest(part) for chunk, part in parts if chunk.stored < chunk.length)
    name = (
        f"{_layout.packs(checkpoint)}/{key.veil(f'{checkpoint} {len(chunks)} '.encode() + listed + frames)}"
    )
    size = starts[-1] - first + TAG * len(chunks)
    lead = max(chunk.stored for chunk in chunks) + TAG * len(chunks)  # so that no chunk overlaps its source
    data = room[first - lead :][:size] if lead <= first else memoryview(bytearray(size))
    cipher, start = key.for_pack(name), 0
    for chunk, part in parts:
        cipher.seal(part, start, chunk.digest, data[start:][: chunk.stored + TAG])
        start += chunk.stored + TAG
    return Pack(name, data, [(chunk.digest, chunk.stored + TAG) for chunk in chunks])
