"""Moving a job: a checkpoint that stops it, and a restore, as one operation."""

from collections.abc import Sequence

from temporalio import workflow

from ranksnap.model.errors import RankLost, RanksnapError, StepError
from ranksnap.model.events import OperationFinished
from ranksnap.model.host import Footprint
from ranksnap.model.placement import choose_targets
from ranksnap.workflows.checkpoint import Capture, running_keepers
from ranksnap.workflows.operation import Operation
from ranksnap.workflows.restore import CopyMayRun, check_targets, restore
from ranksnap.workflows.saga import Saga


@workflow.defn(name="migrate")
class MigrateWorkflow(Operation):
    @workflow.run
    async def run(self, request: object = None) -> OperationFinished:
        return await self.conduct(request)

    async def perform(self) -> None:
        """A failed migration must not cost the job either: it is restored where it was."""
        if not (manifest := await Capture(self, stop=True, approve=self._check_targets).take()):
            return
        stopped, cause = workflow.now(), None
        remedy = f"The job is stopped. Restore it with `ranksnap restore {manifest.id}`."
        try:
            released = await restore(self, manifest, self.request.node_map, self.request.gpu_map)
        except CopyMayRun as error:
            raise RankLost(f"{error}\n{remedy}") from None
        except RanksnapError as error:
            cause, self.cancelled = error, False
            self.request = self.request.replace(visitor_groups=None)  # it only gets back what it had
            try:
                released = await restore(self, manifest, {}, {})
            except RanksnapError as again:
                either = f"The job could not be brought back on its own nodes either: {again}"
                raise RankLost(f"{cause}\n{either}\n{remedy}") from None
        self.journal.add_pause((released - stopped).total_seconds())
        if cause:
            raise StepError(f"{cause}\nThe job was restored on the nodes that it came from.")

    async def _check_targets(self, footprints: Sequence[Footprint]) -> None:
        keepers = running_keepers(self.admission.job)
        targets = choose_targets(list(keepers), self.request.node_map)
        saga = Saga(self, dict.fromkeys(targets.values(), ""))
        await check_targets(saga, footprints, self.request.gpu_map, keepers)
