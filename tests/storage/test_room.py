"""What preflight asks of the store."""

import os
import subprocess

import pytest

from ranksnap.model.errors import Refused
from ranksnap.storage import Store, _room
from tests.storage.images import MIB


async def test_a_sound_store_is_accepted_and_left_as_it_was(store, backend):
    assert await store.demand_room("n1", MIB) == ()
    assert not backend.sizes()


@pytest.mark.root
async def test_a_folder_is_refused_only_if_sharing_could_not_save_the_checkpoint(small_disk):
    store = Store(small_disk / "store")
    assert await store.demand_room("n1", 8 * MIB) == ()
    warnings = await store.demand_room("n1", 8 * MIB, nodes=1024)
    assert "may fill up" in warnings[0]
    assert await store.demand_room("n2", 1024 * MIB, again=True) == warnings
    with pytest.raises(Refused, match="is full: it has 16 MiB free, and n1 has 1,024 MiB to save"):
        await store.demand_room("n1", 1024 * MIB)

    with open(small_disk / "filler", "wb") as filler:
        os.posix_fallocate(filler.fileno(), 0, 16 * MIB)
    with pytest.raises(Refused, match=r"n1 cannot store a checkpoint: .* is full"):
        await store.demand_room("n1")
    assert not os.listdir(small_disk / "store/dropped") and os.listdir(small_disk / "store") == ["dropped"]

    subprocess.run(["mount", "-o", "remount,ro", small_disk], check=True)
    with pytest.raises(Refused, match="Read-only file system"):
        await store.demand_room("n1")


@pytest.mark.parametrize(("status", "words"), [(403, "credentials"), (404, "404"), (507, "is full")])
async def test_a_bucket_that_takes_no_writes_is_refused(flaky, status, words):
    flaky.fault = lambda method, path: status if method == "PUT" else None
    with pytest.raises(Refused, match=words):
        await Store(flaky.location).demand_room("n1")


@pytest.mark.parametrize("fault", [503, 429, "reset", "silence"])
async def test_a_bucket_that_is_busy_or_away_is_neither_refused_nor_waited_for(flaky, monkeypatch, fault):
    monkeypatch.setattr(_room, "_ANSWER_SECONDS", 0.5 if fault == "silence" else 30)
    flaky.fault = lambda *_: fault
    assert await Store(flaky.location).demand_room("n1", 1 << 40) == ()
    assert len(flaky.requests) <= 1
