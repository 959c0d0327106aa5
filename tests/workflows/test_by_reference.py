import pytest
from temporalio.api.common.v1 import Payload

from ranksnap.activities import connection
from ranksnap.activities.connection import LARGEST_INLINE_PAYLOAD, ByReference
from ranksnap.model.errors import NotFound, StepError
from ranksnap.storage import Store


async def test_a_large_value_goes_through_the_store_once_and_is_checked_on_its_way_back(tmp_path):
    codec = ByReference(store := Store(tmp_path))
    small, large = (Payload(data=b"x" * size) for size in (10, LARGEST_INLINE_PAYLOAD + 1))
    encoded = await codec.encode([small, large, large])
    assert encoded[0] == small and encoded[1] == encoded[2] and encoded[1].ByteSize() < 200
    assert await codec.decode(encoded) == [small, large, large]

    await store.put_blob(encoded[1].data.decode(), small.SerializeToString())
    with pytest.raises(StepError, match="altered"):
        await codec.decode(encoded)


async def test_a_value_is_kept_through_the_next_month(tmp_path, monkeypatch):
    codec, made = ByReference(Store(tmp_path)), connection._this_month()
    encoded = await codec.encode([large := Payload(data=b"x" * (LARGEST_INLINE_PAYLOAD + 1))])
    monkeypatch.setattr(connection, "_this_month", lambda: made + 1)
    await codec.expire()
    assert await codec.decode(encoded) == [large]
    monkeypatch.setattr(connection, "_this_month", lambda: made + 2)
    await codec.expire()
    with pytest.raises(NotFound):
        await codec.decode(encoded)
