"""Which of a saved job's files a node must have, where that job is a replica or is to become one."""

from collections.abc import Iterator

from ranksnap.model.host import Footprint, OpenFile
from ranksnap.node.job_files.check import SOCKETS
from ranksnap.node.job_files.description import bare


def needed(saved: Footprint, *, new_replica: bool) -> Iterator[OpenFile]:
    """By the node's own paths. A new replica takes none of the original's sockets."""
    for file in saved.files:
        if file.carried or (new_replica and file.role in SOCKETS):
            continue
        if saved.replica and (path := saved.replica.behind(file.name)) != file.name:
            yield file.replace(**bare(path, {"read"}).model_dump(include={"path", "raw"}))
        else:
            yield file
