"""A store that throttles, resets or refuses."""

import asyncio
import errno
import os
from collections import Counter

import pytest

from ranksnap.model.errors import StepError, Unavailable
from ranksnap.storage import Store, _retries
from tests.storage.images import MIB, manifest_of, noise


def each_request_fails(fault, times):
    tries = Counter()

    def decide(*request):
        tries[request] += 1
        return fault if tries[request] % (times + 1) else None

    return decide


@pytest.fixture(autouse=True)
def _hurried(monkeypatch):
    monkeypatch.setattr(_retries, "BRIEF_SECONDS", 0)
    monkeypatch.setattr(_retries, "PATIENT_SECONDS", 30)
    monkeypatch.setattr(_retries, "_FIRST_PAUSE", 0.001)
    monkeypatch.setattr(_retries, "_LONGEST_PAUSE", 0.01)


@pytest.mark.parametrize(("fault", "times"), [(503, 7), (429, 1), ("reset", 1), ("lost answer", 1)])
async def test_every_request_of_a_checkpoint_and_its_restore_is_repeated(
    flaky, image, restores, fault, times
):
    flaky.fault = each_request_fails(fault, times)
    store, source = Store(flaky.location), image({"pages": noise(10 * MIB)})
    await store.upload("a", source)
    manifest = manifest_of("b", tree := await store.upload("b", source))
    assert await store.manifest("b", await store.commit(manifest), patient=True) == manifest
    assert await restores(store, tree, source)


async def test_an_answer_that_breaks_off_is_not_taken_for_damage(flaky, image, restores):
    store, source = Store(flaky.location), image({"pages": noise(MIB)})
    tree = await store.upload("a", source)
    flaky.fault = each_request_fails("half an answer", 1)
    assert await restores(store, tree, source)
    assert (await store.upload("b", source)).stored_bytes < MIB / 100


async def test_one_throttled_pack_does_not_make_the_others_go_again(flaky, image):
    failing, packs = each_request_fails(503, 20), []

    def fault(method, path):
        if method == "PUT" and "/packs/" in path:
            packs.append(path)
            return failing(path) if path == packs[0] else None
        return None

    flaky.fault = fault
    await Store(flaky.location).upload("a", image({"pages": noise(20 * MIB)}))
    first, *others = Counter(packs).values()
    assert first == 21 and set(others) == {1}


@pytest.mark.parametrize("status", [400, 403, 404, 501, 507])
async def test_a_refusal_is_not_repeated(flaky, image, status):
    flaky.fault = lambda method, path: status if method == "PUT" else None
    with pytest.raises(Unavailable, match={403: "credentials", 507: "is full"}.get(status, str(status))):
        await Store(flaky.location).upload("a", image({"pages": noise(100)}))
    assert [method for method, _ in flaky.requests].count("PUT") == 1


async def test_patience_ends_in_an_error_that_the_workflow_does_not_retry(flaky, image, monkeypatch):
    monkeypatch.setattr(_retries, "PATIENT_SECONDS", 0.2)
    flaky.fault = lambda *_: 503
    with pytest.raises(StepError, match=r"503.*tried for 0.2 s"):
        await Store(flaky.location).upload("a", image({}))


async def test_a_waiting_upload_can_be_cancelled_and_lends_its_patience_to_no_small_value(flaky, image):
    flaky.fault = lambda *_: 503
    store = Store(flaky.location)
    upload = asyncio.create_task(store.upload("a", image({})))
    while len(flaky.requests) < 10 and not upload.done():
        await asyncio.wait([upload], timeout=0.01)
    with pytest.raises(Unavailable, match="503"):
        await store.put_blob("value", b"")
    upload.cancel()
    with pytest.raises(asyncio.CancelledError):
        await upload


async def test_a_network_file_system_that_stumbles_is_tried_again(tmp_path, image, restores, monkeypatch):
    store, source, fsync = Store(tmp_path / "store"), image({"pages": noise(MIB)}), os.fsync
    faults = [errno.ESTALE, errno.ETIMEDOUT] * 3

    def stumbling(descriptor):
        if faults:
            raise OSError(faults.pop(), "the server stumbled")
        fsync(descriptor)

    monkeypatch.setattr(os, "fsync", stumbling)
    assert await restores(store, await store.upload("a", source), source) and not faults
