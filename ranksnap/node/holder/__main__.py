"""Carries out the keeper's orders, one after another, until the keeper hangs up or one fails.

An order names a method of `Holder` and gives its arguments. A keeper may be of an earlier release than the
holder that it starts, so an order never changes its meaning.
"""

import ctypes
import os
import socket
import sys
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from ranksnap.node.holder import buffers, feed
from ranksnap.node.holder.arena import PAGE, Arena, Block, Piece
from ranksnap.node.holder.cuda import Cuda, CudaError
from ranksnap.node.holder.pinned_file import SEGMENT, PinnedFile
from ranksnap.node.holder.stash import stash
from ranksnap.node.linux import wire

_Blocks = Sequence[tuple[int, int | None]]


class Holder:
    def __init__(self, keeper: socket.socket, stem: str, threads: int) -> None:
        self._keeper = keeper
        self._cuda = Cuda()
        self._arena = Arena(self._cuda)
        self._pages, self._map = f"{stem}.pages", Path(f"{stem}.map")
        self._threads = min(threads, len(os.sched_getaffinity(0)))
        self._pinned: PinnedFile | None = None
        self._has_data = b""
        self._stashed: list[Piece] = []
        self.given: list[int] = []
        """The descriptors that came with the order."""
        self.giving: list[int] = []
        """Those that go with the answer."""

    def take(self, blocks: _Blocks) -> None:
        self._arena.take([Block(*block) for block in blocks], self.given)

    def scan(self) -> int:
        """Of all that it has taken: the bytes that need saving."""
        self._arena.map()
        self._has_data = self._arena.find_data()
        return self._has_data.count(1) * PAGE

    def pin(self, size: int) -> None:
        """Without this, the file is written through buffers, and needs no memory."""
        self._pinned = self._pinned or PinnedFile(self._cuda, self._pages, self._threads)
        self._pinned.grow(size)

    def free_bytes(self) -> int:
        return self._cuda.make("cuMemGetInfo_v2", ctypes.byref(ctypes.c_size_t()))

    def save(self, direct: int, room: int) -> bool:
        """Afterwards the memory may change. Returns whether some of it is in a stash on the GPU.

        That is for what lies beyond the first `direct` bytes, and takes at most `room` bytes.
        """
        if not self._pinned:
            small = self._arena.pieces(self._has_data, buffers.BUFFER)
            buffers.save(self._cuda, self._pages, small, self._threads)
            return False
        pieces = list(self._arena.pieces(self._has_data, SEGMENT))
        self._pinned.fill(piece for piece in pieces if piece.offset < direct)
        rest, self._stashed = stash(self._cuda, [piece for piece in pieces if piece.offset >= direct], room)
        self._pinned.fill(rest)
        self._cuda.call("cuCtxSynchronize")
        return bool(self._stashed)

    def complete(self) -> None:
        """After `save`: the files are then whole."""
        if self._pinned:
            self._pinned.fill(self._stashed)
            self._cuda.call("cuCtxSynchronize")
        os.truncate(self._pages, self._has_data.count(1) * PAGE)
        self._map.write_bytes(self._has_data)

    def create(self, blocks: _Blocks) -> None:
        self.giving = [self._arena.create(Block(*block)) for block in blocks]

    def load(self) -> None:
        """Fills all that it has created."""
        buffers.load(self._cuda, self._pages, self._to_fill(buffers.BUFFER), self._threads)

    def feed(self) -> bool:
        """As `load`, from the socket that it is given. False if that broke off."""
        self._fed = feed.Pages(self._cuda, self._to_fill(sys.maxsize))  # which keeps its ring mapped
        with socket.socket(fileno=self.given[0]) as agent:
            return feed.take(agent, self._keeper, self._fed)

    def _to_fill(self, stride: int) -> Iterator[Piece]:
        self._arena.map()
        self._arena.clear()
        return self._arena.pieces(self._map.read_bytes(), stride)

    def let_go(self) -> None:
        self._arena.let_go()


def main() -> None:
    keeper = socket.socket(fileno=sys.stdin.fileno())
    with suppress(ConnectionError):
        try:
            holder = Holder(keeper, sys.argv[1], int(sys.argv[2]))
            while frame := wire.receive(keeper, with_fds=True):
                (verb, *arguments), holder.given = frame.json(), frame.fds
                wire.send_json(keeper, {"result": getattr(holder, verb)(*arguments)}, holder.giving)
                while holder.giving:
                    os.close(holder.giving.pop())
        except (CudaError, OSError, ValueError) as error:
            wire.send_json(keeper, {"error": str(error)})
    os._exit(0)  # the driver's own farewell would only hold the GPU's memory for longer


if __name__ == "__main__":
    main()
