"""Which checkpoint a job comes back from: when one is asked for, and when `run --restore` starts."""

from collections.abc import Iterable, Sequence
from itertools import takewhile

from ranksnap.model.audit import Descent
from ranksnap.model.errors import NotFound, Refused
from ranksnap.model.job import Job
from ranksnap.model.operation import Checkpoint, Kind
from ranksnap.model.pod import inherits
from ranksnap.model.replica import Replica, Source, Terms
from ranksnap.model.triggers import Arrival, Choice


def wanted(job: Job, kind: Kind, asked: str | None) -> str:
    """The id of the checkpoint that a restore or a verify reads."""
    if chosen := asked or job.checkpoint:
        return chosen
    raise NotFound(
        f"job {job.name} has no checkpoint to {kind}. Take one with `ranksnap checkpoint {job.name}`."
    )


def owned(job: Job, checkpoint: Checkpoint) -> Checkpoint:
    if checkpoint.job != job.name:
        raise NotFound(f"checkpoint {checkpoint.id} belongs to job {checkpoint.job}, not to {job.name}.")
    return checkpoint


def demand_name(job: Job, owner: str) -> None:
    """For a replica, which takes the name over."""
    if job.members and (job.live or job.checkpoint) and not inherits(owner, job.members[0].user, job.name):
        raise Refused(f"job {job.name} is another user's. Choose another name for the replica.")


def by_state(arrival: Arrival, job: Job) -> Choice | None:
    """None if the job is gone and has left a checkpoint, so that its past must decide."""
    if job.state == "joining":
        return Choice()
    foreign = job.members and not inherits(arrival.member.user, job.members[0].user, job.name)
    if foreign and (job.live or job.checkpoint):
        raise Refused(f"job {job.name} belongs to {job.members[0].user}. Choose another name.")
    if job.operation:
        return Choice(obstacle=f"job {job.name} is busy with {job.operation}", busy=True)
    if job.live:
        return Choice(obstacle=f"job {job.name} is still running on {', '.join(job.keepers)}")
    return None if job.checkpoint else Choice()


def by_past(arrival: Arrival, job: Job, lineage: Sequence[Descent], existing: Iterable[Checkpoint]) -> Choice:
    """Resumes the last checkpoint that the job took or was restored from since it was started."""
    by_id: dict[str | None, Checkpoint] = {checkpoint.id: checkpoint for checkpoint in existing}
    since_start = takewhile(lambda link: link.kind != "start" and not link.replica_of, reversed(lineage))
    ids = (link.operation if link.kind == "checkpoint" else link.parent for link in since_start)
    checkpoint = next((by_id[id] for id in ids if id in by_id), None)
    if job.finished or not checkpoint:
        since = "finished" if job.finished else "been started again"
        return Choice(
            note=f"job {job.name} has {since} since checkpoint {job.checkpoint}, so it starts afresh. "
            f"`ranksnap restore {job.checkpoint}` would go back to that."
        )
    _demand_size(arrival, checkpoint, "--restore")
    return Choice(checkpoint=checkpoint)


def as_replica(arrival: Arrival, terms: Terms, source: Job, checkpoint: Checkpoint) -> Choice:
    """`source` is the checkpoint's job. The gathering checks the owner again, against the manifest."""
    user = arrival.member.user
    if not (source.members and inherits(user, source.members[0].user, source.name)):
        raise Refused(f"checkpoint {checkpoint.id} is not yours. --from takes only those of {user}.")
    _demand_size(arrival, checkpoint, "--from")
    origin = Source(job=source.name, checkpoint=checkpoint.id)
    replica = Replica(source=origin, owner=user, ports=terms.ports, shared=terms.shared)
    return Choice(checkpoint=checkpoint, replica=replica)


def _demand_size(arrival: Arrival, checkpoint: Checkpoint, option: str) -> None:
    if len(checkpoint.nodes) != arrival.size:
        raise Refused(
            f"checkpoint {checkpoint.id} of job {checkpoint.job} has {len(checkpoint.nodes)} nodes, not "
            f"{arrival.size}. Give it as many, or leave out {option} to start afresh."
        )
