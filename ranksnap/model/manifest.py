"""The manifest: everything that is needed to restore a checkpoint, or a reference to it."""

from datetime import datetime
from typing import Literal

from ranksnap.model.bandwidth import Reading
from ranksnap.model.host import Footprint
from ranksnap.model.record import Record


class Tree(Record):
    """A folder in the store."""

    digest: str
    """Of the stored index, which lists the files and their chunks."""
    size: int
    stored_bytes: int
    """What its upload added to the store."""


class NodeImage(Record):
    node: str
    tree: Tree
    footprint: Footprint
    index: int | None = None
    """The node's place in the job, where a scheduler gave it one."""


class Manifest(Record):
    version: Literal[1] = 1
    id: str
    job: str
    created: datetime
    images: tuple[NodeImage, ...]
    bandwidth: Reading
