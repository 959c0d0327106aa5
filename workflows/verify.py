"""Trying a checkpoint out: all of a restore that starts nothing and leaves a running job alone."""

import asyncio
from collections.abc import Mapping

from temporalio import workflow

from ranksnap.activities.node import Node
from ranksnap.model.events import CheckpointVerified, OperationFinished
from ranksnap.model.host import Footprint
from ranksnap.model.operation import OperationRequest
from ranksnap.model.placement import choose_targets
from ranksnap.model.steps import IdTables, Placement, Rehearsal
from ranksnap.workflows.calls import Patience
from ranksnap.workflows.operation import Operation
from ranksnap.workflows.restore import check_targets, place, read_manifest
from ranksnap.workflows.saga import Saga

_MOST_NAMED = 8


@workflow.defn(name="verify")
class VerifyWorkflow(Operation):
    """Its steps have no undo, so each runs to its end on every node, and all that is wrong is reported."""

    @workflow.run
    async def run(self, request: OperationRequest) -> OperationFinished:
        return await self.conduct(request)

    async def perform(self) -> None:
        # The setting spares checkpoints the rehearsal. Here it is what was asked for.
        limits = self.admission.limits.model_copy(update={"rehearse": True})
        self.admission = self.admission.model_copy(update={"limits": limits})
        manifest = await read_manifest(self)
        targets = choose_targets([image.node for image in manifest.images], self.request.node_map)
        footprints = [self._checkable(image.footprint) for image in manifest.images]
        saga = Saga(self, dict.fromkeys(targets.values(), ""))
        try:
            async with saga:
                checked = await check_targets(saga, footprints, self.request.gpu_map, {}, trial=True)
                placements = dict(zip(saga.calls, place(manifest, checked), strict=True))
                self.journal.flush()
                self.touched = True
                await saga.step_each(Node.read_image, placements, transfer=True)
                self.journal.flush()
                rehearsed = not footprints[0].files_only and await self._rehearse(saga, placements)
        finally:
            if self.touched:
                await _drop_images(saga)
        self.journal.add(
            CheckpointVerified(checkpoint=manifest.id, nodes=tuple(saga.calls), rehearsed=rehearsed)
        )

    def _checkable(self, footprint: Footprint) -> Footprint:
        if not footprint.container:
            return footprint
        self.warnings.append(
            "the job ran in a container, so the files that it needs were not checked. "
            "A restore checks them in the new container."
        )
        return footprint.model_copy(update={"container": False, "files": ()})

    async def _rehearse(self, saga: Saga, placements: Mapping[str, Placement]) -> bool:
        orders = {node: Rehearsal(placement=placement) for node, placement in placements.items()}
        results = await saga.step_each(Node.rehearse, orders, transfer=True)
        skipped = [(node, done.note) for node, done in zip(orders, results, strict=True) if done.skipped]
        self.warnings += [
            f"the image was not rehearsed on {node}: {why}" for node, why in skipped[:_MOST_NAMED]
        ]
        if len(skipped) > _MOST_NAMED:
            self.warnings.append(f"nor was it on {len(skipped) - _MOST_NAMED} more nodes.")
        return not skipped


async def _drop_images(saga: Saga) -> None:
    """An agent that misses this does it when it next tidies up, so it is no part of the verdict."""
    patience = Patience.step(saga.attempt.limits)
    await asyncio.gather(*(saga.call(node, Node.drop_image, IdTables(), patience) for node in saga.calls))
