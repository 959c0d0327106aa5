"""Trying a checkpoint out: all of a restore that starts nothing and leaves a running job alone."""

from collections.abc import Mapping

from temporalio import workflow

from ranksnap.model import steps
from ranksnap.model.events import CheckpointVerified, OperationFinished
from ranksnap.model.host import Footprint
from ranksnap.model.placement import choose_targets
from ranksnap.model.steps import IdTables, Placement, Rehearsal
from ranksnap.workflows.operation import Operation
from ranksnap.workflows.restore import check_targets, place, read_manifest
from ranksnap.workflows.saga import Saga

_MOST_NAMED = 8


@workflow.defn(name="verify")
class VerifyWorkflow(Operation):
    """Its steps have no undo, so each runs to its end on every node, and all that is wrong is reported."""

    @workflow.run
    async def run(self, request: object = None) -> OperationFinished:
        return await self.conduct(request)

    async def perform(self) -> None:
        # The setting spares checkpoints the rehearsal. Here it is what was asked for.
        limits = self.admission.limits.replace(rehearse=True)
        self.admission = self.admission.replace(limits=limits)
        manifest = await read_manifest(self)
        targets = choose_targets([image.node for image in manifest.images], self.request.node_map)
        footprints = [self._checkable(image.footprint) for image in manifest.images]
        saga = Saga(self, dict.fromkeys(targets.values(), ""))
        try:
            async with saga:
                checked = await check_targets(saga, footprints, self.request.gpu_map, {}, trial=True)
                placements = dict(zip(saga.keepers, place(manifest, checked), strict=True))
                self.journal.note_change()
                await saga.each(steps.READ_IMAGE, placements)
                self.journal.flush()
                rehearsed = not footprints[0].files_only and await self._rehearse(saga, placements)
        finally:
            if steps.READ_IMAGE in saga.begun:
                await saga.tidy(steps.DROP_IMAGE, [IdTables()] * len(footprints))
        self.journal.add(
            CheckpointVerified(checkpoint=manifest.id, nodes=tuple(saga.keepers), rehearsed=rehearsed)
        )

    def _checkable(self, footprint: Footprint) -> Footprint:
        if not footprint.container:
            return footprint
        self.journal.warn(
            "the job ran in a container, so the files that it needs were not checked. "
            "A restore checks them in the new container."
        )
        return footprint.replace(container=False, files=())

    async def _rehearse(self, saga: Saga, placements: Mapping[str, Placement]) -> bool:
        orders = {node: Rehearsal(placement=placement) for node, placement in placements.items()}
        results = await saga.each(steps.REHEARSE, orders)
        skipped = [(node, done.note) for node, done in zip(orders, results, strict=True) if done.skipped]
        for node, why in skipped[:_MOST_NAMED]:
            self.journal.warn(f"the image was not rehearsed on {node}: {why}")
        if len(skipped) > _MOST_NAMED:
            self.journal.warn(f"nor was it on {len(skipped) - _MOST_NAMED} more nodes.")
        return not skipped
