"""Which of a job's checkpoints are kept, and why."""

from collections.abc import Container, Iterable, Mapping, Sequence
from datetime import datetime
from typing import Annotated, Literal

from pydantic import ConfigDict, Field

from ranksnap.model.operation import Checkpoint
from ranksnap.model.record import Record
from ranksnap.model.warm import Warm

MAX_KEEP_LAST = 1_000_000
MAX_KEEP_SECONDS = 100 * 365 * 86_400
MAX_LABEL = 256

KeepLast = Annotated[int, Field(ge=1, le=MAX_KEEP_LAST)]
KeepSeconds = Annotated[float, Field(gt=0, le=MAX_KEEP_SECONDS, allow_inf_nan=False)]
Reason = Literal[
    "pinned",
    "in use",
    "has replicas",
    "no policy",
    "newest",
    "recent",
    "last rehearsed",
    "last restorable",
    "none restorable",
]


class Policy(Record):
    """A checkpoint stays if either rule keeps it. With neither, all stay."""

    keep_last: KeepLast | None = None
    keep_seconds: KeepSeconds | None = None

    @property
    def keeps_all(self) -> bool:
        return self.keep_last is None and self.keep_seconds is None


class NewPolicy(Policy):
    # A misspelt rule must not pass for a policy that keeps less.
    model_config = ConfigDict(extra="forbid", strict=True, defer_build=False)


class NewPin(Record):
    model_config = ConfigDict(extra="forbid", defer_build=False)

    label: Annotated[str, Field(max_length=MAX_LABEL)] = ""


class JobPolicy(Record):
    job: str | None
    """None for the default, which covers each job that has no policy of its own."""
    policy: Policy


class Pin(Record):
    label: str
    actor: str
    time: datetime


Origin = Literal["import", "recovery"]
"""How a checkpoint came into the ledger, if none of its operations recorded it."""


class StoredCheckpoint(Checkpoint):
    pin: Pin | None = None
    origin: Origin | None = None
    warm: Warm | None = None
    """Set if pods with that key start from it."""


class Fate(Record):
    checkpoint: str
    created: datetime
    size: int
    kept: Reason | None
    """None if it is to be removed."""
    fault: str | None = None
    """Why it cannot be restored, if the store was looked at and showed that."""
    rehearsed: bool = False


class Plan(Record):
    job: str
    policy: Policy
    fates: tuple[Fate, ...]
    """Newest first."""
    survivor: str | None = None
    """One that is kept, and was found whole in the store. Nothing is removed without one."""
    rehearsed_survivor: str | None = None
    """The same among those that were rehearsed, if there is one."""

    @property
    def due(self) -> list[str]:
        """Oldest first."""
        return [fate.checkpoint for fate in reversed(self.fates) if fate.kept is None]

    def sparing(self, survivor: str | None, proven: str | None, faults: Mapping[str, str | None]) -> "Plan":
        """With what the store showed: the newest that is whole, and the newest such that was rehearsed."""

        def checked(fate: Fate) -> Fate:
            spared = {proven: "last rehearsed", survivor: "last restorable"}.get(fate.checkpoint)
            # More likely than all being damaged is a server that looks at the wrong store.
            kept = fate.kept or (spared if survivor else "none restorable")
            return fate.replace(kept=kept, fault=faults.get(fate.checkpoint))

        fates = tuple(map(checked, self.fates))
        return self.replace(fates=fates, survivor=survivor, rehearsed_survivor=proven)


class RetentionOrder(Record):
    job: str
    actor: str
    trace_id: str | None = None


class Expiry(Record):
    """Some of a plan's removals, with what the plan counted on."""

    order: RetentionOrder
    policy: Policy
    survivor: str
    checkpoints: tuple[str, ...]
    rehearsed_survivor: str | None = None


class Retained(Record):
    """What one run did."""

    job: str
    removed: tuple[str, ...] = ()
    freed_bytes: int = 0
    warnings: tuple[str, ...] = ()


def last_rehearsed(checkpoints: Iterable[Checkpoint]) -> str | None:
    """`checkpoints` are one job's, newest first."""
    return next((checkpoint.id for checkpoint in checkpoints if checkpoint.rehearsed), None)


def fates(
    checkpoints: Sequence[StoredCheckpoint],
    policy: Policy,
    covered: Container[str],
    in_use: Container[str],
    now: datetime,
    replicated: Container[str] = (),
) -> list[Fate]:
    """`checkpoints` are one job's, newest first. The policy counts and removes only the `covered`.

    The newest and the last rehearsed always stay.
    """
    proven = last_rehearsed(checkpoints)
    ranks = {c.id: rank for rank, c in enumerate(c for c in checkpoints if c.id in covered)}

    def reason(checkpoint: StoredCheckpoint) -> Reason | None:
        if checkpoint.pin:
            return "pinned"
        if policy.keeps_all or checkpoint.id not in covered:
            return "no policy"
        if ranks[checkpoint.id] < (policy.keep_last or 1):
            return "newest"
        if policy.keep_seconds and (now - checkpoint.created).total_seconds() < policy.keep_seconds:
            return "recent"
        if checkpoint.id == proven:
            return "last rehearsed"
        if checkpoint.id in replicated:
            return "has replicas"
        return "in use" if checkpoint.id in in_use else None

    return [
        Fate(checkpoint=c.id, created=c.created, size=c.size, kept=reason(c), rehearsed=c.rehearsed)
        for c in checkpoints
    ]
