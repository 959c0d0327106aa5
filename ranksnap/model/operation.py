"""An operation: what was asked for, and what came of it."""

from datetime import datetime
from typing import Literal, Self

from pydantic import Field, model_validator

from ranksnap.model.bandwidth import Bandwidth
from ranksnap.model.ids import JobName, OperationId, Place
from ranksnap.model.includes import Includes
from ranksnap.model.job import Member
from ranksnap.model.record import Record
from ranksnap.model.replica import Replica
from ranksnap.model.warm import Warm

Kind = Literal["checkpoint", "restore", "migrate", "kill", "verify"]

Outcome = Literal["succeeded", "rolled_back", "refused", "failed"]
"""`rolled_back` and `refused` leave the job as it was. After `failed`, a rank needs attention."""

DRY_RUN_NOTE = "This is a dry run: it only checks. Nothing is saved, and the job is not paused."


def _title(kind: Kind, dry_run: bool) -> str:
    return f"{kind} (dry run)" if dry_run else kind


class OperationRequest(Record):
    """The input of every operation's workflow."""

    id: OperationId
    kind: Kind
    job: JobName
    actor: str = "temporal"
    trace_id: str | None = None

    stop: bool = False
    dry_run: bool = False
    max_pause_seconds: float | None = Field(default=None, gt=0, allow_inf_nan=False)
    checkpoint: OperationId | None = None
    """What to restore or verify. By default, the job's newest checkpoint."""
    node_map: dict[Place, Place] = Field(default_factory=dict)
    gpu_map: dict[str, str] = Field(default_factory=dict)
    force: bool = False
    """For a kill: take the caller's word that the job is gone from nodes that do not answer."""
    files_only: bool = False
    """For a checkpoint: save only the job's --include files."""
    includes: Includes = ()
    """For a checkpoint or a migration: paths to save beside those that the job was started with."""
    trigger: Literal["restart", "signal", "schedule"] | None = None
    """Set where `ranksnap run` asked for it. The actor is then the job's user."""
    runs: tuple[Member, ...] = ()
    """For a restart: the `run` processes that wait to take the job over."""
    replica: Replica | None = None
    """For a restore: the checkpoint is another job's, and this job is to begin as a copy of it."""
    warm: Warm | None = None
    """For a checkpoint: it is to be the one for this key, which is that of the job's member."""
    owner: str | None = None
    """Whose the job was when a limited caller asked. It is refused if the name has changed hands since."""
    visitor_groups: tuple[int, ...] | None = None
    """Set where a node's user asked with no token. The job comes back only with groups among these."""

    @property
    def only_checks(self) -> bool:
        """Earlier releases carried out any other kind, whatever its request said."""
        return self.dry_run and self.kind in ("checkpoint", "migrate")

    @property
    def title(self) -> str:
        return _title(self.kind, self.only_checks)

    @model_validator(mode="after")
    def _fits_its_kind(self) -> Self:
        if self.files_only and self.kind != "checkpoint":
            raise ValueError("files_only is for a checkpoint")
        if self.includes and self.kind not in ("checkpoint", "migrate"):
            raise ValueError("includes are for a checkpoint or a migration")
        if self.warm and (self.kind != "checkpoint" or self.files_only or self.dry_run):
            raise ValueError("warm is for a whole checkpoint")
        if self.replica and (self.kind, self.checkpoint) != ("restore", self.replica.source.checkpoint):
            raise ValueError("a replica is made by a restore of its source's checkpoint")
        return self


class StepRecord(Record):
    step: str
    node: str | None
    """None for a step that the server runs."""
    state: Literal["completed", "skipped", "failed", "undone", "undo_failed"]
    started: datetime
    seconds: float
    note: str = ""


class Operation(Record):
    id: str
    kind: Kind
    job: str
    actor: str
    trace_id: str | None = None
    state: Literal["running"] | Outcome
    requested: datetime
    finished: datetime | None = None
    checkpoint: str | None = None
    """The checkpoint that it made, restored or verified."""
    rehearsed: bool | None = None
    """If it made or verified a checkpoint: whether it restored every node's image on trial."""
    pause_seconds: float | None = None
    stored_bytes: int = 0
    steps: tuple[StepRecord, ...] = ()
    error: str | None = None
    warnings: tuple[str, ...] = ()
    bandwidth: Bandwidth = Field(default_factory=Bandwidth)
    replica_of: str | None = None
    """For a restore that makes a replica: the job whose checkpoint it is."""
    dry_run: bool = False
    """It only checked. Its success saved and moved nothing."""
    busy: bool = False
    """It was refused only because another operation had the job."""

    @property
    def title(self) -> str:
        """Its kind, as people are to read it."""
        return _title(self.kind, self.dry_run)


class Checkpoint(Record):
    id: str
    job: str
    created: datetime
    nodes: tuple[str, ...]
    digest: str
    """Of the manifest. Restoring an image runs its contents, so the store alone is not trusted."""
    size: int
    stored_bytes: int
    files_only: bool = False
    """It holds only the job's --include files, and a restore starts the command afresh."""
    rehearsed: bool = False
    """CRIU has restored every node's image on trial."""
