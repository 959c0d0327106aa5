"""The checkpoints that the store holds and the ledger lacks, and which of them can be believed."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field

from ranksnap.ledger import Ledger
from ranksnap.model.errors import NotFound, Refused, StepError
from ranksnap.model.operation import Checkpoint
from ranksnap.model.recovery import FoundCheckpoint, RecoveryOrder, Refusal
from ranksnap.model.retention import StoredCheckpoint
from ranksnap.recovery.guard import Guard, owner_of
from ranksnap.recovery.lost_events import LostEvents
from ranksnap.storage import Store

IsRunning = Callable[[str, str], Awaitable[bool]]
"""Whether the workflow of a job's operation is."""


@dataclass
class LostCheckpoints:
    found: list[FoundCheckpoint] = field(default_factory=list)
    unlogged: list[tuple[Checkpoint, str]] = field(default_factory=list)
    """Those of `found` that no event tells of, each with its owner."""
    removed: list[Checkpoint] = field(default_factory=list)
    nodes: set[str] = field(default_factory=set)
    refused: list[Refusal] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    names: set[str] = field(default_factory=set)


async def find(
    guard: Guard, store: Store, ledger: Ledger, order: RecoveryOrder, events: LostEvents, running: IsRunning
) -> LostCheckpoints:
    lost = LostCheckpoints()
    recorded = await ledger.mending.checkpoints()
    lost.names = set(await store.checkpoint_ids())
    logged = events.state.checkpoints
    for id in sorted(logged.keys() - await ledger.audit.ever_committed(logged)):
        if not await _is_gone(lost, store, logged[id]):
            await _check_logged(lost, store, logged[id])
    for checkpoint in recorded:
        if checkpoint.id not in events.settled:
            await _is_gone(lost, store, checkpoint)
    for id in await guard.unknown_checkpoints(running=True):
        if id not in events.settled and id not in order.ignore:
            await _check_unlogged(lost, guard, store, id, id in order.trust, running)
    lost.found.sort(key=lambda found: (found.job, found.created))
    return lost


async def _is_gone(lost: LostCheckpoints, store: Store, checkpoint: Checkpoint) -> bool:
    if checkpoint.id in lost.names:
        return False
    if await store.is_dropped(checkpoint.id):
        lost.removed.append(checkpoint)
    else:
        lost.warnings.append(f"checkpoint {checkpoint.id} of job {checkpoint.job} is missing from the store.")
    return True


async def _check_logged(lost: LostCheckpoints, store: Store, checkpoint: StoredCheckpoint) -> None:
    try:
        manifest = await store.manifest(checkpoint.id, checkpoint.digest)
    except (NotFound, Refused, StepError) as error:
        reason = f"the log has it, but it cannot be restored: {error}"
        lost.refused.append(Refusal(name=checkpoint.id, reason=reason))
        return
    facts = dict(checkpoint) | {"owner": owner_of(manifest), "pinned": checkpoint.pin is not None}
    lost.found.append(FoundCheckpoint.model_validate(facts | {"vouched_by": "log"}))


async def _check_unlogged(
    lost: LostCheckpoints, guard: Guard, store: Store, id: str, trusted: bool, running: IsRunning
) -> None:
    ignore = f"`--ignore {id}` leaves it out for good."
    try:
        manifest, digest = await store.found_manifest(id)
    except NotFound:
        return
    except (Refused, StepError) as error:
        lost.refused.append(Refusal(name=id, reason=f"{str(error).rstrip('.')}. {ignore}"))
        return
    signature = await store.signature(id)
    signed, owner = guard.signer.has_signed_manifest(digest, signature), owner_of(manifest)
    if await running(manifest.job, id):
        lost.warnings.append(f"checkpoint {id} is left to its operation, which is still running.")
    elif signed or trusted:
        checkpoint = manifest.checkpoint(digest)
        lost.unlogged.append((checkpoint, owner))
        lost.nodes.update(checkpoint.nodes)
        facts = dict(checkpoint) | {"owner": owner, "vouched_by": "signature" if signed else "trust"}
        lost.found.append(FoundCheckpoint.model_validate(facts))
    else:
        why = (
            "its signature does not match: it was forged or altered, or signed with another key"
            if signature
            else "nothing signed it: it was forged, or written by an earlier release or with no key"
        )
        claim = f"it claims to be of {owner}'s job {manifest.job}, from {manifest.created:%Y-%m-%d %H:%M %Z}"
        trust = f"`--trust {id}` takes it all the same, and a restore then runs what it holds."
        lost.refused.append(Refusal(name=id, reason=f"{claim}, but {why}. {trust} {ignore}"))
