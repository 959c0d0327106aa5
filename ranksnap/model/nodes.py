"""What the cluster's nodes say of themselves, and what they are asked outside any operation."""

from ranksnap.model.gpu import GpuUse
from ranksnap.model.record import Record
from ranksnap.model.release import Release


class NodeFacts(Record):
    release: Release
    machine: str
    kernel: str
    criu: str
    gpu: GpuUse
    rdma: tuple[str, ...]
    """The devices that have a port up."""
    newest_key: str | None = None
    """The id of the last in its key file."""
    key_problem: str | None = None


class NodeReport(Record):
    node: str
    facts: NodeFacts | None = None
    error: str | None = None
    """Why it can take no part in an operation."""


class LaunchOrder(Record):
    """A command for another node. It waits in the store, since its environment holds secrets."""

    node: str
    blob: str
    sha256: str


class LogOrder(Record):
    keeper: str
    blob: str
    """Where in the store to put it: a job's output does not belong in a workflow's history."""
    after: str | None = None
    """A mark from the last answer, or empty at first. With None, the answer is the bare log."""

    def pack(self, data: bytes, mark: str, skipped: bool) -> bytes:
        """It begins with the blob's random name, which no job's output does."""
        return f"{self.blob} {mark} {skipped:d}\n".encode() + data

    def unpack(self, answer: bytes) -> tuple[bytes, str, bool] | None:
        if not answer.startswith(f"{self.blob} ".encode()):
            return None
        head, _, data = answer.partition(b"\n")
        _, mark, skipped = head.decode().split(" ")
        return data, mark, skipped == "1"
