"""What must hold before an event is accepted. Each rule runs with the job's stream locked."""

from ranksnap.ledger.projection import Projection
from ranksnap.model.errors import NotFound, Refused
from ranksnap.model.events import (
    CheckpointCommitted,
    CheckpointRemoved,
    NewEvent,
    NodeJoined,
    OperationFinished,
    OperationRequested,
)
from ranksnap.model.pod import inherits
from ranksnap.model.retention import last_rehearsed

_REVIVING = ("restore", "migrate")


def no_job(name: str) -> NotFound:
    return NotFound(f"there is no job named {name}. `ranksnap ls` lists the jobs.")


def no_operation(id: str) -> NotFound:
    return NotFound(f"there is no operation {id}. `ranksnap ls --operations` lists them.")


def no_checkpoint(checkpoint: str) -> NotFound:
    return NotFound(f"there is no checkpoint {checkpoint}. `ranksnap ls` lists those that exist.")


def one_operation_at_a_time(state: Projection, event: NewEvent) -> NewEvent | None:
    assert isinstance(event.body, OperationRequested)
    job, owner = state.jobs.get(event.job), event.body.request.owner
    if job and owner and job.owner != owner:
        raise no_job(event.job)
    if (other := state.rival(event.job, event.body.request.kind)) is None:
        return None
    busy, asked = other.operation, event.body.request.id
    refusal = OperationFinished(
        outcome="refused",
        error=f"job {event.job} is busy with {busy.title} {busy.id}. "
        f"Wait for it, as `checkpoint --wait` does, or run `ranksnap cancel {busy.id}`.",
    )
    return event.replace(key=f"busy:{asked}", operation=asked, body=refusal)


def one_copy_at_a_time(state: Projection, event: NewEvent) -> None:
    assert isinstance(event.body, NodeJoined)
    job, joiner = state.jobs.get(event.job), event.body.member
    other = state.open_operation(event.job)
    way_out = f"Choose another name, or run `ranksnap kill {event.job}` first."
    if job is None or not job.live:
        if other and other.operation.kind in _REVIVING:
            raise Refused(
                f"job {event.job} is being restored by {other.operation.id}. "
                "Choose another name, or cancel that operation."
            )
        if (
            job
            and job.checkpoint
            and job.members
            and not inherits(joiner.user, job.members[0].user, job.name)
        ):
            raise Refused(
                f"job {job.name} has checkpoints that belong to {job.members[0].user}. Choose another name."
            )
    elif job.state != "joining":
        nodes = ", ".join(member.node for member in job.live)
        raise Refused(f"job {job.name} is already running on {nodes}. {way_out}")
    elif any(member.node == joiner.node for member in job.members):
        raise Refused(f"node {joiner.node} has already joined job {job.name}. {way_out}")
    elif job.members[0].user != joiner.user:
        raise Refused(f"job {job.name} belongs to {job.members[0].user}. Choose another name.")
    elif job.size != event.body.size:
        raise Refused(
            f"job {job.name} was started with --nodes {job.size}, not {event.body.size}. "
            "Give the same number on every node."
        )


def name_is_the_owners(state: Projection, event: NewEvent) -> None:
    assert isinstance(event.body, CheckpointCommitted)
    job, owner = state.jobs.get(event.job), event.body.owner
    if job and job.members and (job.live or job.checkpoint) and job.members[0].user != owner:
        raise Refused(f"job {job.name} belongs to {job.members[0].user}, not to {owner}.")


def checkpoint_is_unused(state: Projection, event: NewEvent) -> None:
    assert isinstance(event.body, CheckpointRemoved)
    checkpoint = event.body.checkpoint
    if checkpoint not in state.checkpoints:
        raise no_checkpoint(checkpoint)
    if pin := state.checkpoints[checkpoint].pin:
        raise Refused(
            f"{pin.actor} has pinned checkpoint {checkpoint}. Run `ranksnap unpin {checkpoint}` first."
        )
    if other := state.user_of(event.job, checkpoint):
        raise Refused(
            f"checkpoint {checkpoint} may be in use by {other.kind} {other.id}. "
            "Remove it when that has ended."
        )
    if event.body.policy and (replica := state.replicated().get(checkpoint)):
        raise Refused(
            f"checkpoint {checkpoint} is all that job {replica}, its replica, could start again from."
        )
    if event.body.policy and checkpoint == last_rehearsed(state.newest_first(event.job)):
        raise Refused(f"checkpoint {checkpoint} is the last of job {event.job} that was rehearsed.")
