"""The index of a tree: its files, and where each of their chunks is stored.

Format 1 is the line `ranksnap tree 1`, then one zstd frame that holds a line of JSON and the extents.
What no extent covers is zero. In an encrypted store all that is sealed, and so is each chunk.
"""

import asyncio
import json
from collections.abc import Collection
from dataclasses import dataclass, replace

import numpy as np
import zstandard
from blake3 import blake3
from numpy.typing import NDArray

from ranksnap.model.errors import StepError
from ranksnap.storage import _layout
from ranksnap.storage._cipher import Key, PackCipher
from ranksnap.storage._objects import Objects

_MAGIC = b"ranksnap tree 1"
_PLACE = "tree"

EXTENT = np.dtype(
    [
        ("digest", "V32"),
        ("file", "<u4"),
        ("offset", "<u8"),
        ("length", "<u4"),
        ("pack", "<u4"),
        ("start", "<u4"),
        ("stored", "<u4"),
    ]
)
Extents = NDArray[np.void]


@dataclass(frozen=True)
class Index:
    checkpoint: str
    folders: list[str]
    files: list[tuple[str, int]]
    """Names and sizes."""
    packs: list[tuple[str, int]]
    """Keys and sizes."""
    extents: Extents
    """By file, and then by offset."""
    key: Key | None = None
    """It seals the index and all its packs."""

    def cipher(self, pack: int) -> PackCipher | None:
        return self.key.for_pack(self.packs[pack][0]) if self.key else None

    def only(self, names: Collection[str]) -> "Index":
        """Without the other files."""
        wanted = set(names)
        kept = np.array([name in wanted for name, _ in self.files], bool)
        extents = self.extents[kept[self.extents["file"]]]
        extents["file"] = (np.cumsum(kept) - 1)[extents["file"]]
        return replace(self, files=[file for file in self.files if file[0] in wanted], extents=extents)

    def encode(self) -> bytes:
        head = {name: getattr(self, name) for name in ("checkpoint", "folders", "files", "packs")}
        body = b"\n".join([json.dumps(head).encode(), self.extents.tobytes()])
        data = _MAGIC + b"\n" + zstandard.compress(body, 1)
        return self.key.seal(_PLACE, data) if self.key else data


async def read_plain(objects: Objects, digest: str) -> Index:
    return await asyncio.to_thread(decode, await objects.get(_layout.tree(digest)), digest)


def decode(data: bytes | None, digest: str, key: Key | None = None) -> Index:
    if data is None or blake3(data).hexdigest() != digest:
        fault = "missing from" if data is None else "damaged in"
        raise StepError(f"the index trees/{digest} is {fault} the store. Use another checkpoint.")
    if key and (data := key.open(_PLACE, data)) is None:
        raise StepError(f"the index trees/{digest} is not encrypted with the key {key.id}.")
    magic, _, frame = data.partition(b"\n")
    if magic != _MAGIC:
        raise StepError(f"the index trees/{digest} is in a newer format than this one. Upgrade ranksnap.")
    body = zstandard.decompress(frame)
    line = body.index(b"\n")
    head = json.loads(body[:line])
    index = Index(
        head["checkpoint"],
        head["folders"],
        [(name, size) for name, size in head["files"]],
        [(key, size) for key, size in head["packs"]],
        np.frombuffer(body, EXTENT, offset=line + 1),
        key,
    )
    for name in (*index.folders, *(name for name, _ in index.files)):
        if "\0" in name or {"", ".", ".."} & set(name.split("/")):
            raise StepError(f"the index trees/{digest} names {name!r}, which is outside the image")
    return index
