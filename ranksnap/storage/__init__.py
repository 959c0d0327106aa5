"""Checkpoints as checksummed chunks, in a folder or an object store. See docs/storage.md."""

from ranksnap.storage._tasks import bound_memory
from ranksnap.storage.store import Store

__all__ = ["Store", "bound_memory"]
