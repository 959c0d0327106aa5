"""A holder's end of a feed: its file of pages comes from the agent, verified, through shared memory.

All messages are frames of `wire`. On the feed's own socket, the agent first sends the file's size, with the
descriptors of the ring and of each lane's socket. On a lane it sends runs, as a list of [offset in the file,
start in the ring, length], and leaves those bytes alone until it gets an empty frame back.

Invariant: the file is whole only if a second frame comes on the feed's own socket. Whatever else ends a feed
leaves zeros where there was data.
"""

import ctypes
import mmap
import selectors
import socket
from bisect import bisect
from collections.abc import Iterable
from contextlib import ExitStack, suppress

from ranksnap.node.holder.arena import Piece
from ranksnap.node.holder.cuda import Cuda
from ranksnap.node.linux import syscalls, wire


class Pages:
    """The GPU memory that a file of pages fills."""

    def __init__(self, cuda: Cuda, pieces: Iterable[Piece]) -> None:
        self._cuda = cuda
        self._pieces = list(pieces)
        self._offsets = [piece.offset for piece in self._pieces]
        self.size = sum(piece.size for piece in self._pieces)

    def pin(self, ring: mmap.mmap) -> None:
        self._ring = ctypes.c_char.from_buffer(ring)
        self._cuda.call("cuMemHostRegister_v2", ctypes.addressof(self._ring), len(ring), 0)

    def copy(self, offset: int, start: int, length: int) -> None:
        if offset + length > self.size:
            raise ValueError("the image has data past the end of its pages")
        while length:
            piece = self._pieces[bisect(self._offsets, offset) - 1]
            within = offset - piece.offset
            size = min(length, piece.size - within)
            source = ctypes.addressof(self._ring) + start
            self._cuda.call("cuMemcpyAsync", piece.address + within, source, size, 0)
            offset, start, length = offset + size, start + size, length - size

    def wait(self) -> None:
        self._cuda.call("cuStreamSynchronize", 0)


def take(feed: socket.socket, keeper: socket.socket, pages: Pages) -> bool:
    """Copies all that the agent sends, unless the keeper hangs up. Says whether that was the whole file."""
    if not (opening := wire.receive(feed, with_fds=True)):
        return False
    with ExitStack() as stack, selectors.DefaultSelector() as selector:
        ring = stack.enter_context(syscalls.closing(opening.fds[0]))
        lanes = [stack.enter_context(socket.socket(fileno=fd)) for fd in opening.fds[1:]]
        for sock in (feed, keeper, *lanes):
            selector.register(sock, selectors.EVENT_READ, sock)
        if (size := opening.json()) != pages.size:
            raise ValueError(f"the image has {size:,} bytes of pages, and its map lists {pages.size:,}")
        pages.pin(mmap.mmap(ring, 0))
        while keeper not in (ready := [key.data for key, _ in selector.select()]):
            if feed in ready:
                return wire.receive(feed) is not None
            for lane in ready:
                if not (frame := wire.receive(lane)):
                    return False
                for run in frame.json():
                    pages.copy(*run)
            pages.wait()
            for lane in ready:
                with suppress(ConnectionError):  # which the next round finds out about
                    wire.send(lane, b"")
    return False
