import asyncio
import os
import stat
import tempfile
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ranksnap.model.errors import StepError
from ranksnap.storage import Store, _cutting
from tests.storage.images import MIB, PAGE, changed, contents, noise, write

folder_only = pytest.mark.parametrize("backend", ["folder"], indirect=True)


async def test_an_image_comes_back_as_it_was(store, image, tmp_path):
    source = image(
        {
            "pages-1.img": noise(20 * MIB + 5),
            "shm/deep/text": b"some words " * 200_000,
            "shm/empty": b"",
            os.fsdecode(b"odd \xff\n%#name"): b"x",
            **{f"core-{n}.img": noise(n, n) for n in range(1, 40)},
        }
    )
    (source / "no/files").mkdir(parents=True)
    up, down = [], []
    tree = await store.upload("a", source, up.append)
    await store.download(tree, tmp_path / "back", down.append)

    assert contents(tmp_path / "back") == contents(source)
    assert up[-1] == down[-1] == tree.size and up == sorted(up) and len(up) > 2
    assert {stat.S_IMODE(path.stat().st_mode) for path in (tmp_path / "back").rglob("*")} == {0o600, 0o700}


async def test_an_empty_image_comes_back(store, image, restores):
    source = image({})
    assert await restores(store, await store.upload("a", source), source)


_parts = st.tuples(
    st.sampled_from(["noise", "zeros", "hole", "ones"]),
    st.sampled_from([1, PAGE - 1, PAGE, 15 * PAGE, 16 * PAGE, 70 * PAGE, MIB, 3 * MIB, 8 * MIB]),
)


@settings(max_examples=40, deadline=None, database=None)
@given(st.lists(_parts, max_size=6), st.booleans())
def test_any_mix_of_data_zeros_and_holes_comes_back(parts, huge):
    async def round_trip(root):
        with open(write(root / "in", {}) / "file", "wb") as file:
            for number, (kind, size) in enumerate(parts):
                if kind == "hole":
                    file.seek(size, os.SEEK_CUR)
                else:
                    file.write(noise(size, number) if kind == "noise" else bytes([kind == "ones"]) * size)
            file.truncate()
        store = Store(root / "store")
        await store.download(await store.upload("a", root / "in"), root / "out")
        assert contents(root / "out") == contents(root / "in")

    with tempfile.TemporaryDirectory() as root, pytest.MonkeyPatch.context() as patch:
        if huge:
            patch.setattr(_cutting, "_HUGE_FILE", 0)
            patch.setattr(_cutting, "_STRIPE", 9 * MIB)
        asyncio.run(round_trip(Path(root)))


@folder_only
async def test_zeros_are_neither_stored_nor_written(store, image, tmp_path):
    source, size = image({"sparse": bytes(16 * MIB)}), 64 << 30
    with open(source / "sparse", "r+b") as file:
        os.pwrite(file.fileno(), b"far", size // 2)
        file.truncate(size)
    tree = await store.upload("a", source)
    await store.download(tree, tmp_path / "back")

    assert tree.stored_bytes < PAGE
    with open(tmp_path / "back/sparse", "rb") as file:
        status = os.fstat(file.fileno())
        assert status.st_size == size and status.st_blocks * 512 < MIB
        assert os.pread(file.fileno(), 5, size // 2 - 1) == b"\0far\0"


@folder_only
async def test_only_what_compresses_is_compressed(store, backend, image):
    random, text = noise(2 * MIB), b"".join(b"step %d\n" % n for n in range(300_000))
    await store.upload("a", image({"random": random}))
    assert all(backend.read(key) in random for key in backend.sizes("packs/a"))
    assert (await store.upload("b", image({"text": text}))).stored_bytes < len(text) / 3


async def test_a_small_change_that_shifts_pages_stores_little(store, image, restores):
    memory = noise(64 * MIB)
    first = await store.upload("a", image({"pages-1.img": memory}))
    later = image({"pages-7.img": changed(memory, runs=4)})
    second = await store.upload("b", later)

    assert second.stored_bytes <= 0.05 * first.stored_bytes
    assert await restores(store, second, later)


@folder_only
async def test_ranks_on_one_node_share_their_weights(store, image, restores):
    weights = noise(16 * MIB)
    source = image({f"pages-{n}.img": noise(n * 3 * PAGE, n) + weights for n in range(1, 5)})
    tree = await store.upload("a", source)
    assert tree.stored_bytes <= 1.3 * len(weights)
    assert await restores(store, tree, source)


async def test_nodes_that_upload_at_once_share_their_weights(backend, image, restores):
    weights = noise(96 * MIB)
    sources = [image({"pages.img": noise(n * 3 * PAGE, n) + weights}) for n in (1, 2)]
    trees = await asyncio.gather(*(Store(backend.location).upload("a", source) for source in sources))
    assert sum(backend.sizes("packs").values()) <= 1.15 * len(weights)
    for tree, source in zip(trees, sources, strict=True):
        assert await restores(Store(backend.location), tree, source)


@folder_only
async def test_a_node_finds_its_own_last_image_among_many(store, image):
    own = image({"pages.img": noise(MIB)})
    await store.upload("a", own, job="job", node="n0")
    for number in range(1, 12):
        await store.upload("a", image({"pages.img": noise(PAGE, number)}), job="job", node=f"n{number}")
    assert (await store.upload("b", own, job="job", node="n0")).stored_bytes < PAGE


@folder_only
async def test_an_upload_that_is_told_its_like_borrows_from_no_other_image(store, image, restores):
    source = image({"pages.img": noise(MIB)})
    first = await store.upload("a", source)
    assert (await store.upload("b", source, like=[first])).stored_bytes < PAGE
    assert (await store.upload("c", source, like=[])).stored_bytes > MIB

    for checkpoint in "ab":
        await store.drop(checkpoint)
    await store.collect()
    assert await restores(store, await store.upload("d", source, like=[first]), source)


async def test_a_cancelled_upload_resumes(store, backend, image, restores):
    source = image({"pages.img": noise(160 * MIB)})
    upload = asyncio.create_task(store.upload("a", source, lambda done: done > 30 * MIB and upload.cancel()))
    with pytest.raises(asyncio.CancelledError):
        await upload
    arrived = sum(size for key, size in backend.sizes("packs").items() if not key.endswith(".tmp"))
    tree = await store.upload("a", source)

    assert 30 * MIB < arrived < tree.size
    assert tree.stored_bytes < tree.size - arrived + MIB
    assert await restores(store, tree, source)


@folder_only
async def test_a_download_keeps_what_is_right_and_mends_the_rest(store, backend, image):
    data = noise(12 * MIB) + bytes(MIB) + noise(MIB, 1)
    source = image({"staging": data, "small": b"small"})
    tree = await store.upload("a", source)
    stale = bytearray(data + b"too long")
    stale[5 * MIB] ^= 1
    stale[12 * MIB + 70_000] = 1
    warm = image({"staging": stale, "small": b"s"})
    await store.download(tree, warm)
    assert contents(warm) == contents(source)

    backend.raw.delete(list(backend.sizes("packs")))
    await store.download(tree, warm)
    assert contents(warm) == contents(source)


@folder_only
@pytest.mark.parametrize("kind", ["nested link", "link", "link to a folder", "fifo"])
async def test_only_regular_files_are_uploaded(store, image, kind):
    other, source = image({"private": b"secret"}), image({"shm/file": b""})
    {
        "nested link": lambda: (source / "shm/x").symlink_to(other / "private"),
        "link": lambda: (source / "x").symlink_to(other / "private"),
        "link to a folder": lambda: (source / "x").symlink_to(other),
        "fifo": lambda: os.mkfifo(source / "x"),
    }[kind]()
    with pytest.raises(StepError, match="not a regular file"):
        await store.upload("a", source)


@folder_only
@pytest.mark.parametrize("link", ["shm", "shm/file"])
async def test_a_download_follows_no_link(store, image, link):
    tree = await store.upload("a", image({"shm/file": b"new"}))
    other, target = image({"shm/file": b"old"}), image({})
    (target / link).parent.mkdir(exist_ok=True)
    (target / link).symlink_to(other / link)
    with pytest.raises(StepError, match="link"):
        await store.download(tree, target)
    assert (other / "shm/file").read_bytes() == b"old"
