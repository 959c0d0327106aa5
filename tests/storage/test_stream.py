"""Files that go to a sink, and not to the disk."""

import asyncio
import errno
import math
import os
import threading

import pytest

from ranksnap.model.errors import StepError
from ranksnap.storage import Store, _image, _stream, _tasks, _tree
from ranksnap.storage._folder import Folder
from ranksnap.storage._objects import Objects
from tests.storage.images import MIB, changed, contents, noise
from tests.storage.test_faults import DAMAGE, KINDS, harm


class Collector:
    def __init__(self, stream):
        self.buffers = [memoryview(bytearray(stream.buffer_bytes)) for _ in range(stream.lanes)]
        self.taken = []
        self.open, self.asked = threading.Event(), threading.Event()
        self.open.set()

    def buffer(self, lane):
        return self.buffers[lane]

    def take(self, lane, parts):
        self.asked.set()
        self.open.wait()
        self.taken += [(part, bytes(self.buffers[lane][part.start :][: part.length])) for part in parts]

    def interrupt(self):
        self.open.set()

    def file(self, name, size):
        data = bytearray(size)
        for part, taken in self.taken:
            if part.file == name:
                data[part.offset : part.offset + part.length] = taken
        return data


async def streaming(store, tree, *names):
    stream = await (await store.image(tree)).stream(names)
    return stream, Collector(stream)


def lanes_at_work():
    return [thread for thread in threading.enumerate() if thread.name.startswith("ranksnap-stream")]


async def test_chosen_files_reach_the_sink_without_their_holes_and_the_others_the_disk(store, image):
    weights, text = noise(9 * MIB), b"".join(b"%9d\n" % n for n in range(2_000_000))
    files = {"g/0": weights + bytes(8 * MIB) + text, "g/1": noise(MIB, 1) + weights, "g/2": bytes(MIB)}
    others = {"a": b"first", "g/index": b"between", "z": noise(MIB, 2)}
    tree = await store.upload("a", image(files | others), streamed=files)
    stream, sink = await streaming(store, tree, *files)
    await stream.into(sink)

    assert all(sink.file(name, len(data)) == data for name, data in files.items())
    assert sum(part.length for part, _ in sink.taken) <= 2 * len(weights) + len(text) + MIB + 4096
    assert (stream.done, stream.seconds_left()) == (sum(map(len, files.values())), 0)
    await (await store.image(tree)).download(others, back := image({}))
    assert contents(back) == contents(image(others))


async def test_a_file_of_zeros_is_a_stream_of_nothing(store, image):
    stream, sink = await streaming(store, await store.upload("a", image({"f": bytes(MIB)})), "f")
    await stream.into(sink)
    assert (sink.taken, stream.done, stream.seconds_left()) == ([], MIB, 0)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("damage", DAMAGE)
async def test_a_bad_chunk_is_named_and_never_reaches_the_sink(store, backend, image, damage, kind):
    tree = await store.upload("a", image({"pages": KINDS[kind]}))
    key = harm(backend, "packs", damage)
    stream, sink = await streaming(store, tree, "pages")
    with pytest.raises(StepError, match=rf"chunk \w{{64}} of pages is {damage.split()[0]} .*{key}"):
        await stream.into(sink)
    assert all(data == KINDS[kind][part.offset :][: part.length] for part, data in sink.taken)
    assert bool(backend.sizes("damaged")) == (damage == "altered")


async def test_a_read_that_fails_in_a_folder_is_made_again(store, image, monkeypatch):
    def stale(*_):
        raise OSError(errno.ESTALE, "stale")

    data = KINDS["raw"] + KINDS["compressed"]
    stream, sink = await streaming(store, await store.upload("a", image({"f": data})), "f")
    monkeypatch.setattr(_image, "read_into", stale)
    await stream.into(sink)
    assert sink.file("f", len(data)) == data


async def test_the_time_left_is_known_before_the_sink_takes_anything(store, image, monkeypatch):
    tree = await store.upload("a", image({"f": noise(24 * MIB)}))
    monkeypatch.setattr(_tasks, "IN_FLIGHT", 1)
    stream, sink = await streaming(store, tree, "f")
    assert stream.seconds_left() == math.inf
    sink.open.clear()
    task = asyncio.create_task(stream.into(sink))
    await asyncio.to_thread(sink.asked.wait)
    assert 0 < stream.seconds_left() < math.inf and not stream.done

    task.cancel()
    with pytest.raises(asyncio.CancelledError):
        await task
    assert len({part.start for part, _ in sink.taken}) == len(sink.taken), "it went on to another pack"
    assert not lanes_at_work()


async def test_a_stream_that_waits_for_the_store_can_be_cancelled(tmp_path, image, monkeypatch):
    asked = asyncio.Event()

    async def never(*_):
        asked.set()
        await asyncio.Future()

    store = Store(tmp_path / "store")
    stream, sink = await streaming(store, await store.upload("a", image({"f": noise(MIB)})), "f")
    monkeypatch.setattr(Folder, "path", lambda *_: None)
    monkeypatch.setattr(Folder, "get_range", never)
    task = asyncio.create_task(stream.into(sink))
    await asked.wait()
    task.cancel()
    with pytest.raises(asyncio.CancelledError):
        await task
    assert not lanes_at_work()


async def test_a_streamed_file_has_large_chunks_and_shares_them_with_the_next_checkpoint(
    store, backend, image
):
    data = noise(48 * MIB)
    first = await store.upload("a", image({"f": data}), streamed=["f"])
    second = await store.upload("b", image({"f": changed(data, runs=1)}), streamed=["f"])
    assert len(_tree.decode(backend.read(f"trees/{first.digest}"), first.digest).extents) <= 48
    assert second.stored_bytes < first.stored_bytes / 4


@pytest.mark.parametrize(("processors", "lanes"), [(2, 8), (16, 10), (200, 20)])
def test_a_folders_lanes_leave_processors_free(tmp_path, monkeypatch, processors, lanes):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(processors))
    assert (_stream._most_lanes(Folder(tmp_path)), _stream._most_lanes(Objects("bucket"))) == (lanes, 20)
