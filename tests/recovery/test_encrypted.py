"""Recovery from a store that is encrypted."""

import pytest

from ranksnap.model.errors import Refused
from ranksnap.storage import Store, key_file
from tests.recovery.site import KEY, a_days_work


async def test_the_logs_copy_is_sealed_and_comes_back_after_a_rotation_but_only_with_the_key(site, tmp_path):
    def open_with(keys):
        site.store = Store(tmp_path / "store", keys)
        site.set_key(KEY)

    key_file.add(keys := tmp_path / "keys")
    open_with(keys)
    await a_days_work(site)
    await site.lose()
    copy = [file.read_bytes() for file in tmp_path.glob("store/blobs/log/**/*") if file.is_file()]
    assert copy and all(piece.startswith(b"ranksnap sealed 1\n") for piece in copy)
    key_file.add(keys)
    await site.store.keys.rotate()
    old, new = keys.read_text().splitlines()

    keys.write_text(old)
    open_with(keys)
    with pytest.raises(Refused, match="is encrypted with the key"):
        await site.recover()
    assert await site.checkpoints() == []
    keys.write_text(new)
    await site.recover()
    assert await site.checkpoints() == [3, 2]
