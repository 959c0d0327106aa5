"""The framing of an export: the line `ranksnap export 1`, and then frames.

A frame is its kind (1 byte), its length (4), its payload, and the BLAKE3 of all bytes so far (16). With a
key, each payload is sealed to the bytes before it, so that no frame can be moved, dropped or replaced.
"""

import asyncio
import struct
from collections.abc import Awaitable, Callable, Sequence
from enum import Enum

import numpy as np
from blake3 import blake3

from ranksnap.model.errors import Refused
from ranksnap.model.record import Record
from ranksnap.storage._cipher import Key, sealed_by
from ranksnap.storage._tree import EXTENT

_STEM = b"ranksnap export "
_MAGIC = _STEM + b"1\n"
_HEAD = struct.Struct("<cI")
_CHECK = 16
_SEAL = 128

CHUNK = np.dtype([("digest", "V32"), ("length", "<u4"), ("stored", "<u4")])
COUNT = struct.Struct("<I")
EXTENTS_PER_FRAME = 1 << 16


class Kind(Enum):
    MANIFEST = b"M"
    PACK = b"P"
    """A count, as many of `CHUNK`, and those chunks end to end. Packs are numbered as they come."""
    IMAGE = b"I"
    """A `Listing`. It follows the packs that it is the first to need."""
    EXTENTS = b"X"
    """Of the last image. An extent's `start` is its chunk's number in the pack."""
    END = b"E"


_LONGEST = {
    Kind.MANIFEST: 512 << 20,
    Kind.PACK: 64 << 20,
    Kind.IMAGE: 64 << 20,
    Kind.EXTENTS: EXTENTS_PER_FRAME * EXTENT.itemsize,
    Kind.END: 0,
}


class Listing(Record):
    folders: list[str]
    files: list[tuple[str, int]]
    packs: list[int]
    extents: int


class Writer:
    def __init__(self, write: Callable[[bytes], Awaitable[None]], key: Key | None) -> None:
        self._write, self._key, self._hash = write, key, blake3()
        self.size = 0

    async def put(self, kind: Kind, payload: bytes) -> None:
        await self._write(data := await asyncio.to_thread(self._framed, kind, payload))
        self.size += len(data)

    def _framed(self, kind: Kind, payload: bytes) -> bytes:
        self._hash.update(magic := b"" if self.size else _MAGIC)
        if self._key:
            payload = self._key.seal(_place(self._hash, kind), payload)
        self._hash.update(head := _HEAD.pack(kind.value, len(payload))).update(payload)
        self._hash.update(check := self._hash.digest(_CHECK))
        return b"".join((magic, head, payload, check))

    @property
    def digest(self) -> str:
        """Of all that was written, as `b3sum` gives it."""
        return self._hash.hexdigest()


class Reader:
    def __init__(
        self, name: str, read: Callable[[int], Awaitable[bytes]], keys: Sequence[Key], *, must_be_sealed: bool
    ) -> None:
        """`read` gives fewer bytes than asked only at the end."""
        self.name, self._read, self._hash = name, read, blake3()
        self._keys, self._must_be_sealed = keys, must_be_sealed
        self._key: Key | None = None
        self.size = 0

    def refusal(self, fault: str) -> Refused:
        return Refused(f"{self.name} {fault}. Nothing was imported. Copy it again, or export it again.")

    async def take(self, *kinds: Kind) -> tuple[Kind, bytes]:
        """The next frame, which must be of one of these kinds."""
        if first := not self.size:
            await self._begin()
        before, at = self._hash.copy(), self.size
        self._hash.update(head := await self._exactly(_HEAD.size))
        code, length = _HEAD.unpack(head)
        kind = next((kind for kind in kinds if kind.value == code), None)
        if not kind or length > _LONGEST[kind] + _SEAL:
            raise self.refusal(f"is damaged at byte {at:,}, where a part is out of place or too long")
        await asyncio.to_thread(self._hash.update, payload := await self._exactly(length))
        if (check := await self._exactly(_CHECK)) != self._hash.digest(_CHECK):
            raise self.refusal(f"is damaged or altered between bytes {at:,} and {self.size:,}")
        self._hash.update(check)
        if first:
            self._choose_key(sealed_by(payload))
        if not self._key:
            return kind, payload
        if (plain := await asyncio.to_thread(self._key.open, _place(before, kind), payload)) is None:
            raise self.refusal(f"was altered between bytes {at:,} and {self.size:,}")
        return kind, plain

    async def end(self, digest: str | None) -> None:
        await self.take(Kind.END)
        if await self._read(1):
            raise self.refusal(f"goes on after its end, at byte {self.size:,}")
        if digest and digest != self.digest:
            raise self.refusal(f"has the digest {self.digest}, and not the one that was given")

    @property
    def digest(self) -> str:
        return self._hash.hexdigest()

    async def _begin(self) -> None:
        magic = await self._read(len(_MAGIC))
        if len(magic) == len(_MAGIC) and magic.startswith(_STEM) and magic != _MAGIC:
            raise Refused(f"{self.name} is damaged, or in a newer format than this one. Upgrade ranksnap.")
        if magic != _MAGIC:
            what = (
                "is not what `ranksnap export` writes. If it is compressed, unpack it"
                if magic
                else "is empty"
            )
            raise Refused(f"{self.name} {what}. Nothing was imported.")
        self._hash.update(magic)
        self.size = len(magic)

    def _choose_key(self, wanted: str | None) -> None:
        self._key = next((key for key in self._keys if key.id == wanted), None)
        if wanted and not self._key:
            raise Refused(f"{self.name} is encrypted with the key {wanted}. Give its file with --keys.")
        if self._must_be_sealed and not wanted:
            raise Refused(
                f"{self.name} is not encrypted, so --keys cannot vouch for it. Nothing was imported."
            )

    async def _exactly(self, size: int) -> bytes:
        data = await self._read(size)
        self.size += len(data)
        if len(data) < size:
            raise self.refusal(f"is cut short: it ends at byte {self.size:,}")
        return data


def _place(before: blake3, kind: Kind) -> str:
    return f"export {before.hexdigest()} {kind.name}"
