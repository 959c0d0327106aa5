"""A job, and its part on each node."""

from datetime import datetime
from typing import Literal

from pydantic import Field, computed_field

from ranksnap.model.names import qualified
from ranksnap.model.record import Record
from ranksnap.model.replica import Source
from ranksnap.model.warm import Warm

Departure = Literal["exited", "stopped", "killed", "lost"]
"""Why a job left a node. `stopped` means checkpointed first; `lost`, that its keeper or node is gone."""


class Periodic(Record):
    """`run --every`."""

    seconds: int = Field(ge=1, le=365 * 86_400)
    keep: int | None = Field(default=None, ge=1)
    """How many of these checkpoints are kept. By default, all."""


class Member(Record):
    """One stay of a job on one node. A restore makes new members."""

    node: str
    keeper: str
    """Unique to this stay, and the name of its folder on the node. Empty if only a checkpoint tells of it."""
    user: str = ""
    left: Departure | None = None
    exit_code: int | None = None
    periodic: Periodic | None = None
    ports: dict[str, int] = Field(default_factory=dict)
    """For a replica: where its ports are on the node, such as {"8000": 41234, "53/udp": 53}."""
    warm: Warm | None = None
    """Set for a pod that was to start warm, whether it did or not."""
    warm_failure: str = ""
    """Why it started cold, unless there simply was no checkpoint."""


class Job(Record):
    name: str
    state: Literal["joining", "running", "stopped", "exited", "killed", "lost"]
    size: int
    """The number of nodes that the job is meant to have."""
    members: tuple[Member, ...]
    """Those of the newest copy, in the order in which they joined."""
    earlier: tuple[Member, ...] = ()
    """Those of earlier copies since the job was last started afresh, oldest first."""
    operation: str | None = None
    """The operation in progress."""
    checkpoint: str | None = None
    """The newest checkpoint that still exists."""
    updated: datetime
    source: Source | None = None
    """For a replica: what it began as a copy of."""

    @computed_field  # type: ignore[prop-decorator]
    @property
    def owner(self) -> str:
        return self.members[0].user if self.members else ""

    @property
    def address(self) -> str:
        """A name that means this job, whoever else uses its short one."""
        return qualified(self.name, self.owner) if self.owner and "@" not in self.name else self.name

    @property
    def in_use(self) -> bool:
        return bool(self.live or self.checkpoint or self.operation)

    @property
    def live(self) -> tuple[Member, ...]:
        return tuple(member for member in self.members if member.left is None)

    @property
    def finished(self) -> bool:
        return all((member.left, member.exit_code) == ("exited", 0) for member in self.members)

    @property
    def timekeeper(self) -> Member | None:
        """The member whose stay the job's schedule begins and ends with."""
        return next((member for member in self.members if member.periodic), None)

    @property
    def keepers(self) -> dict[str, str]:
        """The keeper of each live member, by node, in the order of the nodes' names."""
        return dict(sorted((member.node, member.keeper) for member in self.live))


class NodeLog(Record):
    """What a job has written on one node."""

    node: str
    text: str = ""
    error: str | None = None
    """Why it could not be read."""


class LogTail(Record):
    """What a job has written since a reader last asked."""

    logs: tuple[NodeLog, ...]
    after: dict[str, str]
    """To be sent with the next request."""
    ended: bool
    """The job runs nowhere, and no operation is bringing it back."""
