"""Taking a checkpoint."""

from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from datetime import timedelta

from temporalio import workflow

from ranksnap.activities.node import Node
from ranksnap.activities.server import Server
from ranksnap.model import cut
from ranksnap.model.bandwidth import Reading, compare
from ranksnap.model.errors import NotQuiet, RankLost, RanksnapError, Refused, StepError
from ranksnap.model.events import BandwidthMeasured, CheckpointCommitted, OperationFinished
from ranksnap.model.host import Footprint
from ranksnap.model.job import Job
from ranksnap.model.manifest import Manifest, NodeImage
from ranksnap.model.operation import OperationRequest
from ranksnap.model.placement import cut_short
from ranksnap.model.steps import (
    CutRound,
    Done,
    DrainReports,
    IdTables,
    Nothing,
    Rehearsal,
    Surveyed,
    Uploaded,
    UploadOrder,
)
from ranksnap.workflows import bandwidth
from ranksnap.workflows.calls import Cancelled, Patience, on_server
from ranksnap.workflows.housekeeping import drop_in_background
from ranksnap.workflows.kill import dismiss
from ranksnap.workflows.operation import Operation
from ranksnap.workflows.saga import Beside, Saga, tables_of

ATTEMPTS = 4
_MOST_LOSSES = 20
_BREATH_SECONDS = 0.5
_STOP_SECONDS = 600.0
"""How long a committed --stop waits for a node that is away."""
_TOO_OLD = Done(skipped=True, note="its agent is of a release that cannot")

Approval = Callable[[Sequence[Footprint]], Awaitable[None]]


@workflow.defn(name="checkpoint")
class CheckpointWorkflow(Operation):
    @workflow.run
    async def run(self, request: OperationRequest) -> OperationFinished:
        return await self.conduct(request)

    async def perform(self) -> None:
        await Capture(self, stop=self.request.stop).take()


class Capture:
    def __init__(self, operation: Operation, *, stop: bool, approve: Approval | None = None) -> None:
        """`approve` sees what preflight found, and may refuse before the job is touched."""
        self._operation = operation
        self._stop = stop
        self._approve = approve
        self._before: Reading | None = None
        self._uploading = False

    async def take(self) -> Manifest | None:
        """None for a dry run. Ranks that do not come to rest are let go, and asked again."""
        operation = self._operation
        keepers = running_keepers(operation.admission.job)
        for attempts_left in reversed(range(ATTEMPTS)):
            try:
                async with Saga(operation, keepers, operation.request.max_pause_seconds) as saga:
                    return await self._attempt(saga)
            except RanksnapError as error:
                if self._uploading:
                    await drop_in_background(operation.request)
                if not (attempts_left and isinstance(error, NotQuiet)):
                    raise
            await workflow.sleep(_BREATH_SECONDS)
        raise AssertionError

    async def _attempt(self, saga: Saga) -> Manifest | None:
        journal = self._operation.journal
        surveyed = await self._preflight(saga)
        footprints = [result.footprint for result in surveyed]
        if self._operation.request.dry_run:
            return None
        files_only = self._operation.request.files_only
        before = Reading() if files_only else await self._bring_to_rest(saga, footprints)
        await saga.step(Node.dump, Nothing(), undo=Node.thaw)
        losses = [] if self._stop else await _resume(saga)

        journal.flush()
        self._uploading = True
        try:
            manifest = await self._commit(await self._upload(saga, surveyed), before)
        except RanksnapError as error:
            if losses:
                raise RankLost("\n".join([*losses, str(error)])) from None
            raise
        self._uploading = False
        saga.settle()

        if self._stop:
            await self._kill(saga, before)
        await saga.retire_images(manifest)
        if losses:
            saved = (
                f"The dump was whole by then, so checkpoint {manifest.id} is committed, and can be restored."
            )
            raise RankLost("\n".join([*losses, saved]))
        if not (self._stop or files_only):
            await bandwidth.verify(saga, before)
        return manifest

    async def _bring_to_rest(self, saga: Saga, footprints: Sequence[Footprint]) -> Reading:
        """Returns the bandwidth from before."""
        if any(footprint.gpu.ranks for footprint in footprints):
            await saga.step(Node.stage, Nothing(), undo=Node.drop_image)
        self._operation.journal.flush()
        self._before = self._before or await bandwidth.measure(saga, "baseline")

        await _quiesce(saga)
        drained = await saga.step(Node.drain, Nothing(), undo=Node.release_sends)
        reports = DrainReports(reports=tuple(result.report for result in drained if result.report.ranks))
        if any(report.gpu_memory for report in reports.reports):
            # No node gives up its keys until all are sealed, and so know to wait for the new ones.
            saga.exchange_after = Node.cuda_restore
            await saga.step(
                Node.cuda_checkpoint, reports.model_copy(update={"seal_only": True}), undo=Node.cuda_restore
            )
        await saga.step(Node.cuda_checkpoint, reports, undo=Node.cuda_restore)
        return self._before

    async def _preflight(self, saga: Saga) -> list[Surveyed]:
        try:
            surveyed = await saga.step(Node.preflight, Nothing())
        except RankLost as error:
            raise Refused(str(error)) from None  # it was lost before this attempt touched anything
        if self._approve:
            await self._approve([result.footprint for result in surveyed])
        return surveyed

    async def _upload(self, saga: Saga, surveyed: Sequence[Surveyed]) -> list[NodeImage]:
        """Each node rehearses its image meanwhile. One that does not restore fails the checkpoint."""
        wanted = saga.attempt.limits.rehearse and not saga.attempt.files_only
        able = [node for node, found in zip(saga.calls, surveyed, strict=True) if wanted and found.rehearses]
        rehearsals = Beside(Node.rehearse, dict.fromkeys(able, Rehearsal(paused=self._stop)))
        orders = dict.fromkeys(saga.calls, UploadOrder(paused=self._stop))
        uploaded = await saga.step_each(
            Node.upload, orders, undo=Node.drop_image, transfer=True, beside=rehearsals
        )
        _demand_exact_cut(uploaded)
        ended = {node: rehearsals.results.get(node, _TOO_OLD) for node in saga.calls}
        if skipped := [node for node, result in ended.items() if wanted and result.skipped]:
            others = f" and {len(skipped) - 1} more nodes" if skipped[1:] else ""
            self._operation.warnings.append(
                f"the checkpoint was not rehearsed on {skipped[0]}{others}: {ended[skipped[0]].note}. "
                f"`ranksnap verify {self._operation.request.id}` tries again."
            )
        return [
            result.image.model_copy(update={"rehearsed": not ended[result.image.node].skipped})
            for result in uploaded
        ]

    async def _commit(self, images: list[NodeImage], before: Reading) -> Manifest:
        """The one decision. The store takes a manifest only if the checkpoint has not been dropped."""
        operation, request, started = self._operation, self._operation.request, workflow.now()
        limits = operation.admission.limits
        operation.check_cancelled()
        operation.index.step("commit")
        manifest = Manifest(
            id=request.id, job=request.job, created=started, images=tuple(images), bandwidth=before
        )
        try:
            digest = await on_server(
                Server.commit,
                manifest,
                Patience.transfer(limits).tries,
                limits.step_seconds,
                cancelled=lambda: operation.cancelled,
            )
        except RanksnapError as error:
            operation.journal.step("commit", None, started, error)
            raise error if isinstance(error, Cancelled) else type(error)(f"commit failed: {error}") from None
        checkpoint = manifest.checkpoint(digest)
        operation.index.set(checkpoint=checkpoint.id)
        operation.journal.step("commit", None, started, Done())
        operation.journal.add(CheckpointCommitted(checkpoint=checkpoint))
        operation.journal.flush()
        return manifest

    async def _kill(self, saga: Saga, before: Reading) -> None:
        operation, limits = self._operation, saga.attempt.limits
        # The ledger should know of the checkpoint before the job is gone, but is not worth a long pause.
        with suppress(TimeoutError):
            await workflow.wait_condition(lambda: operation.journal.written, timeout=limits.lease_seconds)
        if operation.request.kind == "checkpoint":
            operation.journal.add(
                BandwidthMeasured(bandwidth=compare(before, Reading(), limits.degraded_below))
            )
        if silent := await dismiss(
            saga, "stopped", Patience(_STOP_SECONDS, limits.step_seconds, tries=0, in_all=_STOP_SECONDS)
        ):
            raise RankLost(
                f"checkpoint {operation.request.id} is committed, but the job could not be stopped on "
                f"{', '.join(silent)}. Stop it with `ranksnap kill {operation.request.job}` before restoring."
            )


def running_keepers(job: Job) -> dict[str, str]:
    if not job.live:
        raise Refused(f"job {job.name} is not running: it is {job.state}.")
    if len(job.members) < job.size:
        nodes = ", ".join(member.node for member in job.members)
        raise Refused(
            f"only {len(job.members)} of the {job.size} nodes of job {job.name} have joined ({nodes}). "
            "Start `ranksnap run` on the others."
        )
    if gone := [member.node for member in job.members if member.left]:
        raise Refused(f"job {job.name} has already ended on {', '.join(gone)}, so it cannot be saved whole.")
    return job.keepers


async def _quiesce(saga: Saga) -> None:
    """Rounds go on until the ranks agree on a cut. A node with nothing to agree on locks in the first."""
    deadline = workflow.now() + timedelta(seconds=saga.attempt.limits.gpu_lock_seconds)
    waiting, order = list(saga.calls), CutRound()
    while waiting:
        results = await saga.step_each(Node.quiesce, dict.fromkeys(waiting, order), undo=Node.unlock)
        waiting = [node for node, result in zip(waiting, results, strict=True) if not result.locked]
        reports = [result.cut for result in results]
        order = CutRound(number=order.number + 1, peers=(cut.lagging(reports),), agreed=cut.agreed(reports))
        if not order.agreed and workflow.now() >= deadline:
            raise NotQuiet(f"the ranks found no common point to stop at: {cut.obstacles(reports)}")


def _demand_exact_cut(uploaded: Sequence[Uploaded]) -> None:
    closing = [s for result in uploaded for s in result.closing]
    for image in (result.image for result in uploaded):
        if unfinished := cut_short(image.footprint, closing):
            raise StepError(
                f"{unfinished[0].peer} has closed its connection to {image.node} with data still to send, "
                "which cannot be saved. Try again once the job has read it."
            )


async def _resume(saga: Saga) -> list[str]:
    """A keeper refuses this once its lease has run out, so a dump counts only if every lease held.

    Returns what was lost after that, which leaves the checkpoint as all that there is of the job.
    """
    revived = await saga.step(Node.reregister, Nothing()) if saga.exchange_after else []
    # A table replaces the last one whole, so it is all nodes' or none.
    tables = IdTables() if any(result.lost for result in revived) else tables_of(revived)
    revived += await saga.step(Node.resume, tables)
    saga.settle()
    saga.operation.held = None
    return list(dict.fromkeys(result.note for result in revived if result.lost))[:_MOST_LOSSES]
