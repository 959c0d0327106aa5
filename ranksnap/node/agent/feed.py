"""The agent's end of the feeds: a stream's sink, which passes GPU memory on to the holders.

`node/holder/feed.py` has the protocol. All of a node's holders share one ring, with a buffer for each lane,
so a chunk that several GPUs hold is fetched once.
"""

import math
import mmap
import os
import socket
import struct
from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, suppress

from ranksnap.model.errors import StepError
from ranksnap.node.linux import syscalls, wire
from ranksnap.storage import Part, Stream


class HolderGone(StepError):
    """The keeper knows why."""

    def __init__(self) -> None:
        super().__init__("a process that fills the GPU's memory has ended")


async def feed(
    stream: Stream, holders: Mapping[str, socket.socket], sizes: Mapping[str, int], seconds: float
) -> None:
    """Returns once all is in the GPUs. `holders` and `sizes` are by file name. It closes the sockets.

    A holder has `seconds` for each answer.
    """
    # Python's own timeout would cost a poll, and so a wait for the interpreter lock, before each call.
    timeout = struct.pack("ll", math.ceil(seconds), 0)
    with ExitStack() as stack:
        for holder in holders.values():
            stack.enter_context(holder)
        ring = stack.enter_context(syscalls.closing(_shared_memory()))
        os.ftruncate(ring, max(stream.lanes, 1) * stream.buffer_bytes)
        sink = _Ring(memoryview(mmap.mmap(ring, 0)), stream.buffer_bytes, stream.lanes)
        try:
            for name, holder in holders.items():
                with ExitStack() as sent:
                    theirs = []
                    for lane in sink.lanes:
                        ours, other = socket.socketpair()
                        lane[name] = stack.enter_context(ours)
                        ours.setsockopt(socket.SOL_SOCKET, socket.SO_RCVTIMEO, timeout)
                        theirs.append(sent.enter_context(other).fileno())
                    wire.send_json(holder, sizes[name], [ring, *theirs])
            await stream.into(sink)
            for holder in holders.values():
                wire.send(holder, b"")
        except ConnectionError:
            raise HolderGone from None
        except BlockingIOError:
            raise StepError(
                f"a copy to the GPU has not ended within {seconds:g} s. Look for an Xid in the kernel's log"
            ) from None


class _Ring:
    def __init__(self, memory: memoryview, buffer_bytes: int, lanes: int) -> None:
        self._memory, self._buffer_bytes = memory, buffer_bytes
        self.lanes: list[dict[str, socket.socket]] = [{} for _ in range(lanes)]
        """Each lane's socket to the holder of each file."""

    def buffer(self, lane: int) -> memoryview:
        return self._memory[lane * self._buffer_bytes :][: self._buffer_bytes]

    def take(self, lane: int, parts: Sequence[Part]) -> None:
        runs = defaultdict[str, list[list[int]]](list)
        for name, offset, start, length in parts:
            start += lane * self._buffer_bytes
            last = runs[name][-1] if runs[name] else None
            if last and (last[0] + last[2], last[1] + last[2]) == (offset, start):
                last[2] += length
            else:
                runs[name].append([offset, start, length])
        for name in runs:
            wire.send_json(self.lanes[lane][name], runs[name])
        if not all(wire.receive(self.lanes[lane][name]) for name in runs):
            raise ConnectionResetError

    def interrupt(self) -> None:
        for lane in self.lanes:
            for sock in lane.values():
                with suppress(OSError):
                    sock.shutdown(socket.SHUT_RDWR)


def _shared_memory() -> int:
    """In huge pages if it can be had, since those are pinned, filled and hashed faster."""
    try:
        with syscalls.closing(syscalls.mount_nowhere("tmpfs", huge="always")) as root:
            return os.open(".", os.O_TMPFILE | os.O_RDWR, 0o600, dir_fd=root)
    except OSError:
        return os.memfd_create("ranksnap-feed")
