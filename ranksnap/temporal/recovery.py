"""`ranksnap recover`: finds what the store and the nodes know and the ledger does not, and records it.

It needs no state of its own. Each run looks afresh, so one that is cut short is finished by the next.
"""

import asyncio
import secrets
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from functools import partial

from temporalio.client import Client

from ranksnap.activities import schedules
from ranksnap.ledger import Ledger
from ranksnap.model import events as ev
from ranksnap.model.errors import Refused
from ranksnap.model.job import Job
from ranksnap.model.recovery import FoundJob, FoundStay, Recovery, RecoveryOrder, Refusal, Roll, RollCall
from ranksnap.model.triggers import Subject
from ranksnap.recovery import lost_checkpoints, lost_events, running_jobs
from ranksnap.recovery.guard import Guard, fence_at
from ranksnap.recovery.lost_checkpoints import LostCheckpoints
from ranksnap.recovery.lost_events import LostEvents
from ranksnap.recovery.signing import NO_KEY
from ranksnap.settings import Settings
from ranksnap.storage import Store
from ranksnap.temporal import roll
from ranksnap.temporal.client import execute, is_running
from ranksnap.temporal.terminated import close_terminated
from ranksnap.workflows.housekeeping import RollCallWorkflow

_NODES_PER_CALL = 100
_CALL_SECONDS = 120
_CLOCKS_DIFFER = timedelta(seconds=2)


@dataclass(frozen=True)
class _Findings:
    events: LostEvents
    checkpoints: LostCheckpoints
    rolls: Sequence[Roll]
    report: Recovery


@dataclass(frozen=True)
class Recoverer:
    settings: Settings
    ledger: Ledger
    store: Store
    temporal: Client
    guard: Guard

    async def look(self, order: RecoveryOrder) -> Recovery:
        return (await self._find(order)).report

    async def recover(self, order: RecoveryOrder, actor: str) -> Recovery:
        """From the first event to the last, the guard holds back all that it did before."""
        found = await self._find(order)
        events, report = found.events, found.report
        names = events.names | found.checkpoints.names
        begun = ev.RecoveryBegun(
            trusted=tuple(sorted(names.intersection(order.trust))),
            ignored=tuple(sorted(names.intersection(order.ignore))),
        )
        # Whoever can write to the store can cut the copy short, just before a token's revocation.
        revoked = [] if order.keep_tokens else [digest for _, digest in events.state.tokens.values()]
        await self.ledger.mending.merge(
            events.branches, ev.NewEvent.now(ev.ACCESS_STREAM, begun, actor), revoked
        )
        refused = await self._record(found, actor)
        await close_terminated(self.temporal, self.ledger, self.store, self.settings)
        unscheduled = await self._unscheduled(await self.ledger.mending.live_jobs())
        for subject, seconds in unscheduled.items():
            await schedules.begin(self.temporal, subject, seconds)
        failed = {refusal.name for refusal in refused}
        report = report.replace(
            done=True,
            checkpoints=tuple(checkpoint for checkpoint in report.checkpoints if checkpoint.id not in failed),
            jobs=tuple(job for job in report.jobs if job.name not in failed),
            schedules=tuple(subject.job for subject in unscheduled),
            refused=(*report.refused, *refused),
        )
        fence = fence_at(datetime.now(UTC) + _CLOCKS_DIFFER)
        finished = ev.RecoveryFinished(
            checkpoints=len(report.checkpoints), jobs=len(report.jobs), fence=fence
        )
        await self.ledger.append([ev.NewEvent.now(ev.ACCESS_STREAM, finished, actor)])
        await self.guard.copy.extend(again="all")
        await self.guard.copy.retire_tips()
        await self.guard.is_behind()
        return report

    async def _find(self, order: RecoveryOrder) -> _Findings:
        enrolled = await roll.enrolled(self.temporal)
        events = await lost_events.find(self.guard, self.store, self.ledger, order)
        running = partial(is_running, self.temporal)
        checkpoints = await lost_checkpoints.find(self.guard, self.store, self.ledger, order, events, running)
        live = await self.ledger.mending.live_jobs()
        asked = running_jobs.calls({*enrolled, *checkpoints.nodes}, [*live, *events.state.jobs.values()])
        rolls = await self._call_roll(asked)
        unknown = await self._unknown_jobs(list(rolls.values()))
        strays = sorted({*order.trust, *order.ignore} - events.names - checkpoints.names)
        report = Recovery(
            done=False,
            events=events.count,
            last_event=events.newest,
            checkpoints=tuple(checkpoints.found),
            removed=tuple(checkpoint.id for checkpoint in checkpoints.removed),
            jobs=tuple(
                FoundJob(name=name, owner=stays[0].member.user, nodes=tuple(s.member.node for s in stays))
                for name, stays in unknown.items()
            ),
            ended=tuple(sorted({event.job for answer in rolls.values() for event in answer.departures})),
            schedules=tuple(subject.job for subject in await self._unscheduled(live)),
            tokens=tuple(sorted(events.state.tokens)),
            refused=(*events.refused, *checkpoints.refused),
            warnings=(
                *(f"the store has nothing named {name} to trust or to ignore." for name in strays),
                *([] if self.guard.signer.has_key else [NO_KEY]),
                *events.warnings,
                *checkpoints.warnings,
                *running_jobs.silences(asked, rolls, enrolled),
            ),
        )
        return _Findings(events, checkpoints, list(rolls.values()), report)

    async def _record(self, found: _Findings, actor: str) -> list[Refusal]:
        """Starts and checkpoints go in by their time, which decides what `run --restore` resumes."""
        ledger = self.ledger
        removals = [(c.job, ev.CheckpointRemoved(checkpoint=c.id)) for c in found.checkpoints.removed]
        for event in (ev.NewEvent.now(job, body, actor) for job, body in removals):
            await ledger.append([event])
        for answer in found.rolls:
            await ledger.append(answer.departures)
        entries: list[tuple[datetime, str, Callable[[], Awaitable[object]]]] = [
            (checkpoint.created, checkpoint.id, partial(ledger.adopt, checkpoint, owner, "recovery", actor))
            for checkpoint, owner in found.checkpoints.unlogged
        ]
        for name, stays in (await self._unknown_jobs(found.rolls)).items():
            entries += [(s.arrival.time, name, partial(ledger.join, s.arrival)) for s in stays if s.arrival]
            if restored := [stay for stay in stays if not stay.arrival]:
                record = partial(running_jobs.record_restored, ledger, name, restored, actor)
                entries.append((datetime.max.replace(tzinfo=UTC), name, record))
        reasons = {}
        for _, name, enter in sorted(entries, key=lambda entry: entry[0]):
            try:
                await enter()
            except Refused as refusal:
                reasons[name] = f"the ledger cannot take it: {refusal}"
        for name, stays in (await self._unknown_jobs(found.rolls)).items():
            nodes = ", ".join(stay.member.node for stay in stays)
            reasons.setdefault(name, f"it runs on {nodes}, but a later job has taken its name")
        return [Refusal(name=name, reason=reason) for name, reason in reasons.items()]

    async def _unknown_jobs(self, rolls: Sequence[Roll]) -> dict[str, list[FoundStay]]:
        """A restore that is under way records its own copy."""
        unknown = await running_jobs.unknown(self.ledger, rolls)
        for operation in await self.ledger.open_operations():
            reviving = operation.job in unknown and operation.kind in ("restore", "migrate")
            if reviving and await is_running(self.temporal, operation.job, operation.id):
                del unknown[operation.job]
        return unknown

    async def _call_roll(self, asked: list[RollCall]) -> dict[str, Roll]:
        limit = timedelta(seconds=_CALL_SECONDS)
        call = partial(execute, self.temporal, RollCallWorkflow.run, execution_timeout=limit)
        groups = (asked[first : first + _NODES_PER_CALL] for first in range(0, len(asked), _NODES_PER_CALL))
        calls = (call(group, f"roll-call:{secrets.token_hex(8)}", _CALL_SECONDS) for group in groups)
        answers = [answer for group in await asyncio.gather(*calls) for answer in group]
        return {one.node: answer for one, answer in zip(asked, answers, strict=True)}

    async def _unscheduled(self, jobs: Sequence[Job]) -> dict[Subject, int]:
        missing = {}
        for job in jobs:
            if (member := job.timekeeper) and member.periodic and job.live == job.members:
                subject = Subject(job=job.name, keeper=member.keeper)
                if not await schedules.exists(self.temporal, subject):
                    missing[subject] = member.periodic.seconds
        return missing
