"""`format1/` was written by the first release, and is never written again: every release must read it."""

import shutil
from pathlib import Path

import numpy as np
import pytest
from blake3 import blake3

from ranksnap.model.errors import StepError
from ranksnap.model.manifest import Tree
from ranksnap.storage import Store
from ranksnap.storage._tree import EXTENT, Index
from tests.storage.images import MIB, PAGE, contents, noise

DIGEST = "6d4e84883a375a6d58b635eebeb7044909a9f2c9ffbc2e7ec0924a59b507cff0"
FILES = {
    "borrowed": noise(3000),
    "compressed": b"ranksnap " * 1000,
    "shm/empty": b"",
    "shm/sparse": bytes(MIB) + noise(PAGE, 1) + bytes(MIB),
}


async def test_a_store_of_format_1_is_read_and_kept(tmp_path, image, restores):
    store = Store(shutil.copytree(Path(__file__).with_name("format1"), tmp_path / "store"))
    assert await store.collect() > 0
    [saved] = (await store.manifest("op-0000000000000002", DIGEST)).images
    await store.download(saved.tree, tmp_path / "out")
    assert contents(tmp_path / "out") == contents(image(FILES))
    assert await store.get_blob("logs/n1") == b"a line\n"

    later = image({"borrowed": FILES["borrowed"]})
    tree = await store.upload("later", later)
    assert tree.stored_bytes < 1000 and await restores(store, tree, later)


@pytest.mark.parametrize(
    ("index", "message"),
    [
        (b"ranksnap tree 2\n", "newer format"),
        (Index("a", [], [("../outside", 1)], [], np.empty(0, EXTENT)).encode(), "outside the image"),
        (Index("a", ["/tmp"], [], [], np.empty(0, EXTENT)).encode(), "outside the image"),
    ],
    ids=["later format", "parent", "absolute"],
)
async def test_an_index_that_cannot_be_followed_is_refused(tmp_path, image, index, message):
    digest = blake3(index).hexdigest()
    store = Store(image({f"trees/{digest}": index}))
    with pytest.raises(StepError, match=message):
        await store.download(Tree(digest=digest, size=1, stored_bytes=1), tmp_path / "out")
