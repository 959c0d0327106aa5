"""Where a download or a stream gets the bytes of packs."""

from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import NamedTuple

from ranksnap.storage._objects import Objects


class Span(NamedTuple):
    """The part of a pack that one request asks for."""

    key: str
    start: int
    end: int


class Packs:
    """Straight from the store."""

    cached = False
    """If so, damage is blamed on the store only once `read` has given it `afresh`."""

    def __init__(self, objects: Objects) -> None:
        self.objects = objects

    def transfer(self, room: int = 0) -> AbstractContextManager[None]:
        """Around all reads. The transfer will write `room` bytes on this node."""
        return nullcontext()

    async def read(self, span: Span, *, afresh: bool = False) -> memoryview | None:
        """Shorter than asked if the pack is; None if there is no pack."""
        return await self.objects.get_range(*span)

    def file(self, span: Span) -> tuple[Path, int] | None:
        """A file that has the span, and the place in the pack where that file begins. For any thread."""
        return (path, 0) if (path := self.objects.path(span.key)) else None
