import asyncio
import random

import pytest

from ranksnap.model.errors import StepError
from ranksnap.storage import Store
from tests.storage.images import MIB, PAGE, noise

DATA = noise(300_000)


class Stepper:
    """Stops a store before its n-th request, so that something else can happen just there."""

    def __init__(self, location, stop_at, requests="get size under folders put add delete"):
        self.store = Store(location)
        self.stopped, self.go_on = asyncio.Event(), asyncio.Event()
        self._left = stop_at
        for name in requests.split():
            setattr(self.store._objects, name, self._counted(getattr(self.store._objects, name)))

    def _counted(self, request):
        async def counted(*arguments):
            self._left -= 1
            if self._left == -1:
                self.stopped.set()
                await self.go_on.wait()
            return await request(*arguments)

        return counted

    async def start(self, work):
        self._task = asyncio.create_task(work)
        self._task.add_done_callback(lambda _: self.stopped.set())
        await self.stopped.wait()
        self.ran_through = self._task.done()

    async def finish(self):
        self.go_on.set()
        return await self._task


async def test_a_chunk_stays_as_long_as_any_checkpoint_needs_it(store, backend, image, restores):
    shared = image({"pages": DATA})
    await store.upload("a", image({"pages": DATA, "own": noise(MIB, 1)}))
    tree = await store.upload("b", shared)
    assert tree.stored_bytes < PAGE
    assert await store.collect() == 0

    await store.drop("a")
    assert MIB <= await store.collect() < MIB + PAGE
    assert await restores(store, tree, shared)

    await store.drop("b")
    await store.collect()
    assert backend.sizes() == {"dropped/a": 0, "dropped/b": 0}


async def test_a_lender_may_go_at_any_moment_of_an_upload(store, backend, image, restores):
    source, borrowed = image({"pages": DATA}), set()
    for moment in range(100):
        await store.upload(f"lender{moment}", source)
        node = Stepper(backend.location, moment)
        await node.start(node.store.upload(f"new{moment}", source))
        await store.drop(f"lender{moment}")
        # The worst case: the collection has decided, but deletes only after the upload's last look.
        server = Stepper(backend.location, 0, "delete")
        await server.start(server.store.collect())
        tree = await node.finish()
        await server.finish()
        assert await restores(store, tree, source), moment
        borrowed.add(tree.stored_bytes < PAGE)
        await store.drop(f"new{moment}")
        if node.ran_through:
            break
    assert node.ran_through and borrowed == {False, True}


async def test_a_chunk_may_change_hands_at_any_moment_of_a_collection(store, backend, image, restores):
    source = image({"pages": DATA})
    for moment in range(100):
        await store.upload(f"owner{moment}", source)
        await store.upload(f"lender{moment}", source)
        await store.drop(f"owner{moment}")
        server = Stepper(backend.location, moment)
        await server.start(server.store.collect())
        tree = await store.upload(f"new{moment}", source)
        await store.drop(f"lender{moment}")
        await server.finish()
        assert tree.stored_bytes < PAGE
        assert await restores(store, tree, source), moment
        await store.drop(f"new{moment}")
        if server.ran_through:
            break
    assert server.ran_through


async def test_an_upload_that_is_dropped_at_any_moment_leaves_nothing(store, backend, image):
    source = image({"pages": DATA})
    for moment in range(100):
        node = Stepper(backend.location, moment)
        await node.start(node.store.upload(f"c{moment}", source))
        if node.ran_through:
            break
        await store.drop(f"c{moment}")
        await store.collect()
        with pytest.raises(StepError, match="aborted or removed"):
            await node.finish()
        await store.collect()
        assert all(key.startswith("dropped/") for key in backend.sizes())
    assert node.ran_through and moment > 3


async def test_a_damaged_hold_stops_the_collection(store, backend, image, restores):
    source = image({"pages": DATA})
    await store.upload("a", source)
    tree = await store.upload("b", source)
    await store.drop("a")
    [hold] = backend.sizes("checkpoints/b/holds")
    backend.raw.put(hold, backend.read(hold)[:-6])
    with pytest.raises(StepError, match="Remove checkpoint b"):
        await store.collect()
    assert await restores(store, tree, source)


@pytest.mark.parametrize("rounds", [25, pytest.param(200, marks=pytest.mark.full)])
@pytest.mark.parametrize("backend", ["folder"], indirect=True)
async def test_room_stays_bounded_while_memory_keeps_changing(store, backend, image, restores, rounds):
    memory, chance, source = bytearray(noise(8 * MIB)), random.Random(0), image({})
    for number in range(rounds):
        start = chance.randrange(6 * MIB // PAGE) * PAGE
        memory[start : start + 2 * MIB] = noise(2 * MIB, f"round {number}")
        (source / "pages").write_bytes(memory)
        tree = await store.upload(f"c{number + 1}", source, job="job", node="n1")
        await store.drop(f"c{number}")
        await store.collect()
        assert sum(backend.sizes().values()) < 2.5 * len(memory)
    assert await restores(store, tree, source)
