"""Taking a checkpoint."""

from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from datetime import timedelta

from temporalio import workflow

from ranksnap.activities.server import Server
from ranksnap.model import cut, steps
from ranksnap.model.batches import TRANSFER_TRIES, Patience
from ranksnap.model.errors import Cancelled, NotQuiet, RankLost, RanksnapError, Refused, StepError
from ranksnap.model.events import CheckpointCommitted, OperationFinished
from ranksnap.model.host import Footprint
from ranksnap.model.job import Job
from ranksnap.model.manifest import Manifest, NodeImage
from ranksnap.model.placement import cut_short
from ranksnap.model.rdma import lid_problem
from ranksnap.model.steps import CutRound, Done, DrainReports, IdTables, Nothing, Surveyed
from ranksnap.workflows.bandwidth import Bandwidth
from ranksnap.workflows.calls import on_server
from ranksnap.workflows.housekeeping import drop_in_background
from ranksnap.workflows.key_exchange import tables_of
from ranksnap.workflows.kill import dismiss
from ranksnap.workflows.operation import Operation
from ranksnap.workflows.saga import Saga

ATTEMPTS = 4
_BREATH_SECONDS = 0.5
_STOP_SECONDS = 600.0
"""How long a committed --stop waits for a node that is away."""
_TOO_OLD = Done(skipped=True, note="its agent is of a release that cannot")

Approval = Callable[[Sequence[Footprint]], Awaitable[None]]


@workflow.defn(name="checkpoint")
class CheckpointWorkflow(Operation):
    @workflow.run
    async def run(self, request: object = None) -> OperationFinished:
        return await self.conduct(request)

    async def perform(self) -> None:
        await Capture(self, stop=self.request.stop).take()


class Capture:
    def __init__(self, operation: Operation, *, stop: bool, approve: Approval | None = None) -> None:
        """`approve` sees what preflight found, and may refuse before the job is touched."""
        self._operation = operation
        self._request = operation.request
        self._stop = stop
        self._approve = approve
        self._bandwidth = Bandwidth(operation)

    async def take(self) -> Manifest | None:
        """None for a dry run. Ranks that do not come to rest are let go, and asked again."""
        keepers = running_keepers(self._operation.admission.job)
        for _ in range(ATTEMPTS - 1):
            with suppress(NotQuiet):
                return await self._attempt(keepers)
            await workflow.sleep(_BREATH_SECONDS)
        return await self._attempt(keepers)

    async def _attempt(self, keepers: dict[str, str]) -> Manifest | None:
        async with Saga(self._operation, keepers) as saga:
            surveyed = await self._preflight(saga)
            if self._request.dry_run:
                return None
            if not self._request.files_only:
                if any(node.footprint.gpu.ranks or node.footprint.pod for node in surveyed):
                    await saga.step(steps.STAGE, Nothing())
                await self._bandwidth.baseline(saga)
                await _quiesce(saga)
                drained = await saga.step(steps.DRAIN, Nothing())
                await _cuda_checkpoint(saga, drained)
            await saga.step(steps.DUMP, Nothing())
            if not self._stop:
                await _resume(saga)
            images = await self._upload_and_rehearse(saga, surveyed)
            manifest = await self._commit(saga, images)
            if self._stop:
                await self._kill(saga)
            await saga.retire_images(manifest)
            _demand_no_loss(saga, manifest)
            if not (self._stop or self._request.files_only):
                await self._bandwidth.verify(saga)
            return manifest

    async def _preflight(self, saga: Saga) -> list[Surveyed]:
        try:
            surveyed = await saga.step(steps.PREFLIGHT, Nothing())
        except RankLost as error:
            raise Refused(str(error)) from None  # it was lost before this attempt touched anything
        saga.attempt.limits.demand_encryption({node.footprint.host.node: node.encrypts for node in surveyed})
        if problem := lid_problem({node.footprint.host.node: node.footprint.rdma for node in surveyed}):
            raise Refused(problem)
        if self._approve:
            await self._approve([result.footprint for result in surveyed])
        return surveyed

    async def _upload_and_rehearse(self, saga: Saga, surveyed: Sequence[Surveyed]) -> list[NodeImage]:
        """An image that does not restore fails the checkpoint."""
        wanted = saga.attempt.limits.rehearse and not saga.attempt.files_only
        able = [
            node for node, found in zip(saga.keepers, surveyed, strict=True) if wanted and found.rehearses
        ]
        saga.undo_last(lambda: drop_in_background(self._request))
        order, rehearsal = steps.UploadOrder(paused=self._stop), steps.Rehearsal(paused=self._stop)
        uploaded, tried = await saga.beside(
            steps.UPLOAD, order, steps.REHEARSE, dict.fromkeys(able, rehearsal)
        )
        _demand_exact_cut(uploaded)
        ended = {node: tried.get(node, _TOO_OLD) for node in saga.keepers}
        if skipped := [node for node, result in ended.items() if wanted and result.skipped]:
            others = f" and {len(skipped) - 1} more nodes" if skipped[1:] else ""
            self._operation.journal.warn(
                f"the checkpoint was not rehearsed on {skipped[0]}{others}: {ended[skipped[0]].note}. "
                f"`ranksnap verify {self._request.id}` tries again."
            )
        return [result.image.replace(rehearsed=not ended[result.image.node].skipped) for result in uploaded]

    async def _commit(self, saga: Saga, images: list[NodeImage]) -> Manifest:
        """The one decision. The store takes a manifest only if the checkpoint has not been dropped."""
        operation, request, started = self._operation, self._request, workflow.now()
        operation.check_cancelled()
        operation.index.step(steps.COMMIT)
        manifest = Manifest(
            id=request.id,
            job=request.job,
            created=started,
            images=tuple(images),
            bandwidth=self._bandwidth.before,
        )
        seconds = saga.attempt.limits.step_seconds
        try:
            digest = await on_server(
                Server.commit, manifest, TRANSFER_TRIES, seconds, lambda: operation.cancelled
            )
        except RanksnapError as error:
            operation.journal.step(steps.COMMIT, None, started, error)
            raise error if isinstance(error, Cancelled) else type(error)(f"commit failed: {error}") from None
        saga.settle()
        operation.index.set(checkpoint=manifest.id)
        operation.journal.step(steps.COMMIT, None, started, Done())
        operation.journal.add(CheckpointCommitted(checkpoint=manifest.checkpoint(digest)))
        operation.journal.flush()
        return manifest

    async def _kill(self, saga: Saga) -> None:
        journal, limits = self._operation.journal, saga.attempt.limits
        # The ledger should know of the checkpoint before the job is gone, but is not worth a long pause.
        with suppress(TimeoutError):
            await workflow.wait_condition(lambda: journal.written, timeout=limits.lease_seconds)
        if self._request.kind == "checkpoint":
            self._bandwidth.record_baseline()
        patience = Patience(_STOP_SECONDS, limits.step_seconds, tries=0, in_all=_STOP_SECONDS)
        if silent := await dismiss(saga, "stopped", patience):
            raise RankLost(
                f"checkpoint {self._request.id} is committed, but the job could not be stopped on "
                f"{', '.join(silent)}. Stop it with `ranksnap kill {self._request.job}` before restoring."
            )


def running_keepers(job: Job) -> dict[str, str]:
    if not job.live:
        again = f"`ranksnap restore {job.checkpoint}`" if job.checkpoint else "`ranksnap run`"
        raise Refused(f"job {job.name} is not running: it is {job.state}. Start it with {again} first.")
    if len(job.members) < job.size:
        nodes = ", ".join(member.node for member in job.members)
        raise Refused(
            f"only {len(job.members)} of the {job.size} nodes of job {job.name} have joined ({nodes}). "
            "The job was not paused. Start `ranksnap run` on the others, and use `checkpoint --wait`."
        )
    if gone := [member.node for member in job.members if member.left]:
        raise Refused(
            f"job {job.name} has already ended on {', '.join(gone)}, so it cannot be saved whole. "
            f"The rest of it runs on. `ranksnap kill {job.name}` ends that."
        )
    return job.keepers


async def _quiesce(saga: Saga) -> None:
    """Rounds go on until the ranks agree on a cut. A node with nothing to agree on locks in the first."""
    deadline = workflow.now() + timedelta(seconds=saga.attempt.limits.gpu_lock_seconds)
    waiting, order = list(saga.keepers), CutRound()
    while waiting:
        results = await saga.each(steps.QUIESCE, dict.fromkeys(waiting, order))
        waiting = [node for node, result in zip(waiting, results, strict=True) if not result.locked]
        reports = [result.cut for result in results]
        order = CutRound(number=order.number + 1, peers=(cut.lagging(reports),), agreed=cut.agreed(reports))
        if not order.agreed and workflow.now() >= deadline:
            raise NotQuiet(f"the ranks found no common point to stop at: {cut.obstacles(reports)}")


async def _cuda_checkpoint(saga: Saga, drained: Sequence[steps.Drained]) -> None:
    reports = tuple(result.report for result in drained if result.report.ranks)
    if any(report.gpu_memory for report in reports):
        # No node gives up its keys until all are sealed, and so know to wait for the new ones.
        saga.keys.open()
        await saga.step(steps.CUDA_CHECKPOINT, DrainReports(reports=reports, seal_only=True))
    await saga.step(steps.CUDA_CHECKPOINT, DrainReports(reports=reports))


async def _resume(saga: Saga) -> None:
    """A keeper refuses this once its lease has run out, so a dump counts only if every lease held."""
    revived = await saga.step(steps.REREGISTER, Nothing()) if saga.keys.is_open else []
    await saga.step(steps.RESUME, IdTables() if saga.losses else tables_of(revived))
    saga.settle()
    saga.operation.leases.let_go()


def _demand_exact_cut(uploaded: Sequence[steps.Uploaded]) -> None:
    closing = [s for result in uploaded for s in result.closing]
    for image in (result.image for result in uploaded):
        if unfinished := cut_short(image.footprint, closing):
            raise StepError(
                f"{unfinished[0].peer} has closed its connection to {image.node} with data still to send, "
                "which cannot be saved. Try again once the job has read it."
            )


def _demand_no_loss(saga: Saga, manifest: Manifest) -> None:
    if saga.losses:  # which the saga names ahead of this
        raise RankLost(
            f"The dump was whole by then, so checkpoint {manifest.id} is committed, and can be restored."
        )
