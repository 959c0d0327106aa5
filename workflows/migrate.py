"""Moving a job: a checkpoint that stops it, and a restore, as one operation."""

from collections.abc import Sequence

from temporalio import workflow

from ranksnap.model.errors import RankLost, RanksnapError, StepError
from ranksnap.model.events import OperationFinished
from ranksnap.model.host import Footprint
from ranksnap.model.manifest import Manifest
from ranksnap.model.operation import OperationRequest
from ranksnap.model.placement import choose_targets
from ranksnap.workflows.checkpoint import Capture, running_keepers
from ranksnap.workflows.operation import Operation
from ranksnap.workflows.restore import check_targets, restore
from ranksnap.workflows.saga import Saga


@workflow.defn(name="migrate")
class MigrateWorkflow(Operation):
    @workflow.run
    async def run(self, request: OperationRequest) -> OperationFinished:
        return await self.conduct(request)

    async def perform(self) -> None:
        manifest = await Capture(self, stop=True, approve=self._check_targets).take()
        if manifest is None:
            return
        stopped = workflow.now()
        try:
            await restore(self, manifest, self.request.node_map, self.request.gpu_map)
        except RanksnapError as error:
            if isinstance(error, RankLost) and self.releasing:
                raise RankLost(f"{error}\n{_stopped(manifest)}") from None  # that copy may still run there
            await self._go_back(manifest, error)
        finally:
            if self.released:
                self.pause_seconds = (self.pause_seconds or 0.0) + (self.released - stopped).total_seconds()

    async def _check_targets(self, footprints: Sequence[Footprint]) -> None:
        keepers = running_keepers(self.admission.job)
        targets = choose_targets(list(keepers), self.request.node_map)
        saga = Saga(self, dict.fromkeys(targets.values(), ""))
        await check_targets(saga, footprints, self.request.gpu_map, keepers)

    async def _go_back(self, manifest: Manifest, cause: RanksnapError) -> None:
        """A failed migration must not cost the job either: it is restored where it was."""
        self.cancelled = False
        try:
            await restore(self, manifest, {}, {})
        except RanksnapError as error:
            raise RankLost(
                f"{cause}\nThe job could not be brought back on its own nodes either: {error}\n"
                + _stopped(manifest)
            ) from None
        raise StepError(f"{cause}\nThe job was restored on the nodes that it came from.")


def _stopped(manifest: Manifest) -> str:
    return f"The job is stopped. Restore it with `ranksnap restore {manifest.id}`."
