"""What the steps of every kind of attempt have in common."""

from collections.abc import Collection
from typing import Any

from ranksnap.model.attempt import Attempt
from ranksnap.model.step import Entry
from ranksnap.node.keeper.lease import Lease, Undo
from ranksnap.node.keeper.workload import Workload
from ranksnap.node.state.image import Image
from ranksnap.node.state.job_folder import Stay


class KeeperSteps:
    """One attempt's steps and their state. The next attempt gets a new object."""

    def __init__(self, job: Workload, stay: Stay, lease: Lease, attempt: Attempt) -> None:
        self._job = job
        self._stay = stay
        self._lease = lease
        self._image = Image.of(attempt)
        self.attempt = attempt

    def memo(self) -> Any:
        """What the undos need that only this object knows."""
        return None

    def take_over(self, memo: Any, begun: Collection[Entry]) -> dict[Entry, Undo]:
        """In a keeper's successor. Gives the undo of every step that has one, whether `begun` or not."""
        return {}

    def held(self) -> tuple[str, ...]:
        """For when the job fails in a pause: the ranks that are known to have died, or else all."""
        return ()

    def unpin(self) -> None:
        """Once the ranks are gone, nothing depends on their staging files, and their GPU memory is freed."""
