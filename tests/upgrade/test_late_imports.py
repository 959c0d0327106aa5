"""The release loads parts of the store's code at their first use. After an upgrade, it gets the checkout's.

Those find the release's other modules loaded already. So what they need beyond that must be in a module whose
name the release does not have.
"""

import subprocess
import sys

import pytest

from tests.upgrade.installation import CHECKOUT, unpack_release

SCRIPT = """
import asyncio, importlib, os, pathlib, shutil, sys, types
import ranksnap
from ranksnap.storage import Store

async def main(first, checkout):
    package, store = pathlib.Path(ranksnap.__file__).parent, Store(os.path.abspath("store"))
    assert package.is_relative_to(os.getcwd())
    importlib.import_module(f"ranksnap.storage.{first}")
    shutil.rmtree(package / "storage")
    shutil.copytree(f"{checkout}/ranksnap/storage", package / "storage")
    importlib.invalidate_caches()

    (image := pathlib.Path("image")).mkdir()
    (image / "pages").write_bytes(data := os.urandom(1 << 20) + b"text" * (1 << 18))
    for id in ("op-0000000000000001", "op-0000000000000002"):  # the second borrows
        tree = await store.upload(id, image, job="job", node="n1")
    await store.check(types.SimpleNamespace(images=[types.SimpleNamespace(tree=tree)]))
    await store.download(tree, back := pathlib.Path("back"))
    assert (back / "pages").read_bytes() == data

asyncio.run(main(*sys.argv[1:]))
"""


@pytest.mark.parametrize("first", ["_upload", "_download"])
def test_a_process_of_the_release_uses_the_store_after_its_files_were_replaced(tmp_path, first):
    release = unpack_release(tmp_path / "release")
    done = subprocess.run([sys.executable, "-c", SCRIPT, first, CHECKOUT], cwd=release, capture_output=True)
    assert done.returncode == 0, done.stderr.decode()
