"""The manifest: everything that is needed to restore a checkpoint, or a reference to it."""

from datetime import datetime
from typing import Literal

from ranksnap.model.bandwidth import Reading
from ranksnap.model.host import Footprint
from ranksnap.model.operation import Checkpoint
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
    rehearsed: bool = False
    """CRIU restored it on trial before the commit."""


class Manifest(Record):
    version: Literal[1] = 1
    id: str
    job: str
    created: datetime
    images: tuple[NodeImage, ...]
    bandwidth: Reading

    def checkpoint(self, digest: str) -> Checkpoint:
        """The ledger's record of it. `digest` is the one that the store gave at the commit."""
        return Checkpoint(
            id=self.id,
            job=self.job,
            created=self.created,
            nodes=tuple(image.node for image in self.images),
            digest=digest,
            size=sum(image.tree.size for image in self.images),
            stored_bytes=sum(image.tree.stored_bytes for image in self.images),
            files_only=self.images[0].footprint.files_only,
            rehearsed=all(image.rehearsed for image in self.images),
        )
