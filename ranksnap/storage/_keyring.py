"""Which key seals the store's objects.

Objects are sealed by data keys. Those lie in one small object, the ring, which a key of the operator's file
seals. So a rotation writes a new ring and nothing else. Rings are numbered, and each is written by
compare-and-set. Invariant: a data key is used only once it was read from the ring with the highest number,
and every later ring has it too.
"""

import asyncio
import math
import time
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from ranksnap.model.errors import BadUsage, Refused, StepError, Unavailable
from ranksnap.storage import _layout, key_file
from ranksnap.storage._cipher import SECRET, Key, sealed_by
from ranksnap.storage._objects import Objects

_FRESH_SECONDS = 60.0
_ANSWER_SECONDS = 3.0
_TRIES = 5


class KeyStanding(NamedTuple):
    held: tuple[str, ...]
    """The ids of the keys in the file, oldest first."""
    sealing: str | None
    """The id of the one that the store needs. None if it is not encrypted."""


class _Ring(NamedTuple):
    number: int
    sealed_by: str
    data_keys: list[Key]
    """Oldest first."""


class Keyring:
    """The file is read again whenever the ring is, so a new key needs no restart."""

    def __init__(self, objects: Objects, file: Path | None) -> None:
        self._objects, self._file = objects, file
        self._ring: _Ring | None = None
        self._read_at = -math.inf

    async def current(self) -> Key | None:
        """The key for new objects. Without a key file, it makes sure that the store is not encrypted."""
        if time.monotonic() - self._read_at > _FRESH_SECONDS:
            try:
                await self._read(begin=True)
            except (Refused, Unavailable):
                # What is under way goes on under the older key. The next operation is refused.
                if not self._ring:
                    raise
        return self._ring.data_keys[-1] if self._ring else None

    async def opening(self, data: bytes) -> Key | None:
        """The key of an object, or None if it is plain."""
        if (wanted := sealed_by(data)) is None:
            return None
        if not self._known(wanted):
            await self._read()
        if key := self._known(wanted):
            return key
        raise StepError(
            f"an object in the store {self._objects.name} is encrypted with a key that {_layout.KEYS}/ there "
            "lacks. One of the two was damaged or replaced: put it back from a backup."
        )

    def _known(self, wanted: str) -> Key | None:
        return next((key for key in self._ring.data_keys if key.id == wanted), None) if self._ring else None

    async def sealed(self, place: str, data: bytes) -> bytes:
        key = await self.current()
        return await asyncio.to_thread(key.seal, place, data) if key else data

    async def opened(self, place: str, data: bytes) -> bytes:
        if not (key := await self.opening(data)):
            return data
        if (plain := await asyncio.to_thread(key.open, place, data)) is None:
            raise StepError(f"{place} was damaged or altered in the store {self._objects.name}.")
        return plain

    async def veiled(self, blob: str) -> str:
        """Where a blob lies. It goes by the oldest data key, so that a rotation moves nothing."""
        shelf, name = _layout.telling(blob)
        if name and self._file and not self._ring:
            await self._read()
        return f"{shelf}/{self._ring.data_keys[0].veil(name.encode())}" if name and self._ring else blob

    async def standing(self) -> KeyStanding:
        """Raises unless this process can read and write the store."""
        ring = await self._read()
        held = await self._held() if self._file else []
        return KeyStanding(tuple(key.id for key in held), ring.sealed_by if ring else None)

    async def for_nodes(self) -> str | None:
        """The id of the key that every node must have. A store that is away is not waited for."""
        try:
            with suppress(Unavailable, TimeoutError):
                async with asyncio.timeout(_ANSWER_SECONDS):
                    await self._read(begin=True)
            if self._ring:
                return self._ring.sealed_by
            return (await self._held())[-1].id if self._file else None
        except (Refused, StepError) as error:
            raise Refused(f"the server cannot use the store: {error}") from None

    async def demand(self, node: str, wanted: str | None) -> None:
        """That a node agrees with what `for_nodes` gave the server. It asks nothing of the store."""
        try:
            if wanted:
                await self._among_held(wanted)
            elif self._file:
                raise Refused("it has encryption_keys set, and the server does not. Set it on both.")
        except Refused as error:
            raise Refused(f"{node} cannot use the store: {error}") from None
        if self._ring and self._ring.sealed_by != wanted:
            self._read_at = -math.inf

    async def rotate(self) -> tuple[bool, str]:
        """To the file's newest key. Returns whether that changed anything, and the key's id."""
        newest, before = (await self._held())[-1], await self._read()
        if before and before.sealed_by != newest.id:
            await self._write(before.number + 1, newest, [*before.data_keys, Key.new()])
        ring = await self._read(begin=True)
        if not ring or ring.sealed_by != newest.id:
            raise Refused(f"another rotation of {self._objects.name} came first. See `ranksnap keys ls`.")
        await self._objects.delete([_layout.ring(n) for n in await self._numbers() if n < ring.number])
        return not before or before.sealed_by != newest.id, newest.id

    async def is_in_use(self) -> bool:
        return bool(self._file or await self._numbers())

    async def _numbers(self) -> list[int]:
        found = (_layout.ring_number(item.key) for item in await self._objects.under(_layout.KEYS))
        return [number for number in found if number]

    async def _read(self, *, begin: bool = False) -> _Ring | None:
        """With `begin` and a key file, a store that has no ring gets one."""
        for _ in range(_TRIES):
            if number := max(await self._numbers(), default=0):
                if data := await self._objects.get(_layout.ring(number)):  # or a rotation has just removed it
                    self._ring, self._read_at = await self._opened_ring(number, data), time.monotonic()
                    return self._ring
            elif not self._file:
                self._read_at = time.monotonic()
                return None
            elif begin:
                # If the ring was lost, this process may be the last to know its keys.
                known = self._ring.data_keys if self._ring else [Key.new()]
                await self._write(1, (await self._held())[-1], known)
            else:
                return None
        raise self._damaged(_layout.KEYS)

    async def _opened_ring(self, number: int, data: bytes) -> _Ring:
        place, wanted = _layout.ring(number), sealed_by(data)
        if not wanted or not (plain := (await self._among_held(wanted)).open(place, data)):
            raise self._damaged(place)
        return _Ring(number, wanted, [Key(plain[at : at + SECRET]) for at in range(0, len(plain), SECRET)])

    def _damaged(self, place: str) -> StepError:
        return StepError(
            f"{place} is damaged in the store {self._objects.name}, and nothing that is encrypted can be "
            "read without it. Put it back from a backup."
        )

    async def _write(self, number: int, key: Key, data_keys: list[Key]) -> None:
        place = _layout.ring(number)
        await self._objects.create(place, key.seal(place, b"".join(own.secret for own in data_keys)))

    async def _among_held(self, wanted: str) -> Key:
        needs = f"{self._objects.name} is encrypted with the key {wanted}"
        if not self._file:
            raise Refused(f"{needs}, and encryption_keys is not set. Set it to the file that has that key.")
        if key := next((key for key in await self._held() if key.id == wanted), None):
            return key
        raise Refused(f"{needs}, which is not in {self._file}. Put the file that has that key there.")

    async def _held(self) -> list[Key]:
        if not self._file:
            raise Refused("encryption_keys is not set. Set it to a file that `ranksnap keys add` has made.")
        folder = self._objects.path(_layout.KEYS)
        if folder and self._file.resolve().is_relative_to(folder.parent.resolve()):
            raise Refused(f"the key file {self._file} is inside the store that it protects. Move it out.")
        try:
            return await asyncio.to_thread(key_file.read, self._file)
        except BadUsage as error:
            raise Refused(str(error)) from None
