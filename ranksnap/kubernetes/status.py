"""What a resource's status says of its operation. The conditions are named as a Job's are."""

from collections.abc import Iterator
from datetime import UTC, datetime
from typing import NamedTuple

from ranksnap.kubernetes.resources import Condition, Resource, Status
from ranksnap.model.operation import Operation

_LONGEST_TEXT = 4096
_MOST_WARNINGS = 20


def of_operation(resource: Resource, operation: Operation) -> Status:
    phase = operation.state.title().replace("_", "")
    named = f"{operation.title} {operation.id}"
    running, succeeded = operation.state == "running", operation.state == "succeeded"
    message = operation.error or f"{named} {'is running' if running else operation.state}"
    return Status(
        phase=phase,
        operation=operation.id,
        dry_run=operation.dry_run or None,
        checkpoint=operation.checkpoint,
        rehearsed=operation.rehearsed,
        step=operation.steps[-1].step if operation.steps else None,
        pause_seconds=operation.pause_seconds,
        stored_bytes=operation.stored_bytes or None,
        bandwidth=operation.bandwidth.verdict if succeeded else None,
        warnings=tuple(text[:_LONGEST_TEXT] for text in operation.warnings[:_MOST_WARNINGS]) or None,
        conditions=(
            _condition(resource, "Accepted", True, "Started", f"{named} of job {operation.job}"),
            _condition(
                resource, "Complete", succeeded, f"DryRun{phase}" if operation.dry_run else phase, message
            ),
            _condition(resource, "Failed", not (running or succeeded), phase, message),
        ),
    )


def waiting(resource: Resource, cause: str) -> Status:
    """The server has not taken the request yet."""
    return Status(conditions=(_condition(resource, "Accepted", False, "Waiting", cause),))


def rejected(resource: Resource, reason: str, cause: str) -> Status:
    """No operation began, and none will."""
    truths = {"Accepted": False, "Complete": False, "Failed": True}
    conditions = tuple(_condition(resource, type, holds, reason, cause) for type, holds in truths.items())
    return Status(phase="Refused", conditions=conditions)


class News(NamedTuple):
    reason: str
    message: str
    warning: bool


def news(old: Status, new: Status) -> Iterator[News]:
    """The events by which `kubectl describe` tells of the change."""
    told = {(condition.type, condition.status, condition.reason) for condition in old.conditions}
    for condition in new.conditions:
        holds = condition.status == "True"
        if (holds or condition.reason == "Waiting") and (
            (condition.type, condition.status, condition.reason) not in told
        ):
            yield News(condition.reason, condition.message, warning=not holds or condition.type == "Failed")
    for warning in new.warnings or ():
        if warning not in (old.warnings or ()):
            yield News("OperationWarning", warning, warning=True)


def _condition(resource: Resource, type: str, holds: bool, reason: str, message: str) -> Condition:
    since = (
        old.last_transition_time
        for old in resource.status.conditions
        if (old.type, old.status) == (type, str(holds))
    )
    return Condition(
        type=type,
        status="True" if holds else "False",
        reason=reason,
        message=message[:_LONGEST_TEXT],
        last_transition_time=next(since, datetime.now(UTC).replace(microsecond=0)),
        observed_generation=resource.metadata.generation,
    )
