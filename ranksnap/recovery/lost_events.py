"""The events that the store's copies of the log have and the ledger lacks, and what they come to."""

from dataclasses import dataclass, field
from datetime import datetime

from ranksnap.ledger import Ledger, log
from ranksnap.ledger.projection import Projection
from ranksnap.model import events as ev
from ranksnap.model.errors import BadUsage
from ranksnap.model.recovery import LogRow, RecoveryOrder, Refusal
from ranksnap.recovery.guard import Guard
from ranksnap.recovery.log_copy import FOLDER, Branch, LogCopy
from ranksnap.recovery.signing import Signer
from ranksnap.storage import Store


@dataclass
class LostEvents:
    branches: list[Branch] = field(default_factory=list)
    count: int = 0
    newest: datetime | None = None
    state: Projection = field(default_factory=Projection)
    """What they alone make of an empty ledger."""
    settled: set[str] = field(default_factory=set)
    """The checkpoints that they commit or give up."""
    refused: list[Refusal] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    names: set[str] = field(default_factory=set)
    """All that an order could name."""

    def add(self, row: LogRow) -> None:
        event = log.decode(dict(row))
        self.count, self.newest = self.count + 1, max(self.newest or row.recorded, row.recorded)
        match body := event.body:
            case ev.CheckpointCommitted() if body.checkpoint.id not in self.settled:
                self.settled.add(body.checkpoint.id)
                self.state.apply(event)
            case ev.OperationFinished(outcome="rolled_back" | "refused") if event.operation:
                self.settled.add(event.operation)
            case ev.CheckpointRemoved():
                self.settled.add(body.checkpoint)
                self.state.apply(event)
            case ev.CheckpointCommitted() | ev.OperationRequested() | ev.StepEnded():
                pass
            case _:
                self.state.apply(event)


async def find(guard: Guard, store: Store, ledger: Ledger, order: RecoveryOrder) -> LostEvents:
    lost, seen = LostEvents(), set[str]()
    ignored = (await ledger.mending.standing()).ignored.union(order.ignore)
    for name in sorted(await store.blob_folders(FOLDER)):
        own = name == guard.copy.name
        copy = guard.copy if own else LogCopy(store, ledger, name, Signer(None))
        lost.names.add(name)
        if not ((own and guard.signer.has_key) or name in order.trust):
            if own or name not in ignored:
                await _pass_over(lost, copy, own, ignored)
            continue
        branches, faults = await copy.branches()
        for branch in branches:
            before = lost.count
            for piece in branch:
                for row in await ledger.mending.lacking(piece):
                    if row.key not in seen:
                        seen.add(row.key)
                        lost.add(row)
            if lost.count > before:
                lost.branches.append(branch)
        for place, fault in faults.items():
            lost.names.add(place.label)
            if place.label not in ignored:
                remedy = f"Put a sound one back, or go on without it by `--ignore {place.label}`."
                lost.refused.append(Refusal(name=place.label, reason=f"{fault}. {remedy}"))
    return lost


async def _pass_over(lost: LostEvents, copy: LogCopy, own: bool, ignored: frozenset[str]) -> None:
    try:
        tips = await copy.tips_ahead()
    except BadUsage:
        return  # no server would give a folder that name
    lost.names.update(tip.label for tip in tips)
    if not (tips := [tip for tip in tips if tip.label not in ignored]):
        return
    found = f"the log's copy {copy.name} has events that the ledger lacks, up to {tips[-1].end.position}"
    way = f"If you trust all who could write to the store, add `--trust {copy.name}`."
    if own:
        way += f" To go on without it, add `{' '.join(f'--ignore {tip.label}' for tip in tips)}`."
        lost.refused.append(Refusal(name=copy.name, reason=f"{found}, but nothing signed it. {way}"))
    else:
        whose = "It is another installation's, or this one had another RANKSNAP_RECOVERY_KEY, or none."
        lost.warnings.append(f"{found}. {whose} {way}")
