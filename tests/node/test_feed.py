"""Both ends of a feed, with host memory in the place of a GPU's."""

import asyncio
import ctypes
import socket
import threading

import pytest

from ranksnap.model.errors import StepError
from ranksnap.node.agent.feed import HolderGone, _Ring, feed
from ranksnap.node.holder.arena import Piece
from ranksnap.node.holder.feed import Pages, take
from ranksnap.storage import Store, _tasks
from tests.storage.images import MIB, noise, write

WEIGHTS = noise(12 * MIB)
FILES = {"0": WEIGHTS + bytes(MIB) + noise(9 * MIB, 1), "1": b"ones" * (3 * MIB) + WEIGHTS, "2": b""}


class Memory:
    """Stands for the driver, and like it reads the ring only when it is waited for. Its pages lie apart."""

    def __init__(self, size):
        self.memory, self.queued = ctypes.create_string_buffer(2 * size), []
        base = ctypes.addressof(self.memory)
        self.pieces = [Piece(offset, base + 2 * offset, MIB) for offset in range(0, size, MIB)]

    def call(self, name, *arguments):
        if name == "cuMemHostRegister_v2":
            self.pinned = arguments[1]
        elif name == "cuMemcpyAsync":
            self.queued.append(arguments[:3])
        else:
            self.wait()

    def wait(self):
        while self.queued:
            ctypes.memmove(*self.queued.pop())

    @property
    def data(self):
        return b"".join(ctypes.string_at(piece.address, piece.size) for piece in self.pieces)


@pytest.fixture
async def fed(tmp_path, monkeypatch):
    """Gives how the agent's end ended, and how each holder's did."""
    monkeypatch.setattr(_tasks, "IN_FLIGHT", 2)
    store = Store(tmp_path / "store")
    stored = await store.image(await store.upload("a", write(tmp_path / "image", FILES), streamed=FILES))

    def hold(sock, memory):
        keeper, keepers_end = socket.socketpair()
        with sock, keeper, keepers_end:
            memory.keeper = keepers_end
            return take(sock, keeper, Pages(memory, memory.pieces))

    async def run(memories, seconds=60):
        pairs = {name: socket.socketpair() for name in FILES}
        return await asyncio.gather(
            feed(await stored.stream(FILES), {name: pairs[name][0] for name in FILES}, stored.files, seconds),
            *(asyncio.to_thread(hold, pairs[name][1], memories[name]) for name in FILES),
            return_exceptions=True,
        )

    return run


@pytest.fixture
def memories():
    return {name: Memory(len(data)) for name, data in FILES.items()}


async def test_each_holder_gets_its_file_through_a_ring_that_is_smaller(fed, memories):
    assert await fed(memories) == [None, True, True, True]
    assert all(memories[name].data == data for name, data in FILES.items())
    assert memories["0"].pinned < len(FILES["0"])


async def test_no_holder_takes_a_stream_for_whole_that_lacked_a_chunk(fed, memories, tmp_path):
    max(tmp_path.glob("store/packs/a/*")).unlink()
    error, *whole = await fed(memories)
    assert isinstance(error, StepError) and "is missing in the store" in str(error)
    assert whole == [False] * 3


async def test_the_end_of_one_holder_ends_the_feed_of_all(fed, memories):
    memories["1"].wait = lambda: 1 / 0
    error, first, _, third = await fed(memories)
    assert isinstance(error, HolderGone) and (first, third) == (False, False)


async def test_a_file_that_does_not_fit_its_map_is_refused(fed, memories):
    error, refusal, *_ = await fed(memories | {"0": Memory(2 * MIB)})
    assert isinstance(error, HolderGone) and "its map lists 2,097,152" in str(refusal)


async def test_a_holder_leaves_with_its_keeper(fed, memories):
    memories["1"].wait = lambda: memories["1"].keeper.close()
    error, *whole = await fed(memories)
    assert isinstance(error, HolderGone) and whole == [False] * 3


async def test_a_holder_that_hangs_is_not_waited_for(fed, memories, monkeypatch):
    given_up, interrupt = threading.Event(), _Ring.interrupt
    monkeypatch.setattr(_Ring, "interrupt", lambda ring: (interrupt(ring), given_up.set()))
    memories["1"].wait = lambda: given_up.wait(20)
    error, *whole = await fed(memories, seconds=1)
    assert "has not ended within 1 s" in str(error) and whole == [False] * 3
