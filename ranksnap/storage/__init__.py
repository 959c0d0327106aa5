"""Checkpoints as checksummed chunks, in a folder or an object store. See docs/storage.md."""

from ranksnap.storage._cache import Cache
from ranksnap.storage._stored_image import StoredImage
from ranksnap.storage._stream import Part, Sink, Stream
from ranksnap.storage._tasks import bound_memory
from ranksnap.storage.store import Store

__all__ = ["Cache", "Part", "Sink", "Store", "StoredImage", "Stream", "bound_memory"]
