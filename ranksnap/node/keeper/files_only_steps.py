"""The steps of `checkpoint --files-only`, which calls neither CRIU nor cuda-checkpoint."""

from collections.abc import Collection

from ranksnap.model import steps
from ranksnap.model.errors import Refused
from ranksnap.model.gpu import GpuUse
from ranksnap.model.host import Footprint, Host
from ranksnap.model.rdma import RdmaUse
from ranksnap.model.step import Entry
from ranksnap.model.steps import Done, IdTables, Nothing, Revived, Surveyed
from ranksnap.node.job_files.root import owner_of
from ranksnap.node.keeper import included
from ranksnap.node.keeper.lease import Undo
from ranksnap.node.keeper.steps import KeeperSteps
from ranksnap.node.state.image import SavedJob
from ranksnap.node.state.keeper_protocol import INSPECT


class FilesOnlySteps(KeeperSteps):
    _footprint: Footprint

    @INSPECT.in_keeper
    def preflight(self, host: Host) -> Surveyed:
        job = self._job
        missing = included.check(job, self.attempt.includes, alone=False)
        if not included.present(job, self.attempt.includes):
            raise Refused(
                f"job {self.attempt.job} has no --include files on {job.node}, so --files-only would save "
                "nothing. Name some with --include PATH."
            )
        self._footprint = Footprint(
            host=host,
            user=self._stay.user,
            gpu=GpuUse(),
            rdma=RdmaUse(),
            memory_bytes=0,
            container=job.caller.container,
            own_network=bool(job.caller.network),
            files_only=True,
            owner=owner_of(job.caller),
            replica=job.apart,
        )
        warning = "only the job's --include files are saved. A restore starts its command afresh."
        return Surveyed(footprint=self._footprint, warnings=(warning, *missing))

    @steps.DUMP.in_keeper
    def dump(self, _: Nothing) -> Done:
        """The processes are stopped meanwhile, so that the files are as a crash would have left them."""
        job, image = self._job, self._image
        self._lease.will_undo(steps.DUMP, job.proceed)
        self._lease.start_pause()
        job.freeze(self._lease.bounded(self.attempt.limits.drain_seconds))
        image.create()
        image.write(SavedJob(footprint=self._footprint, launch=job.launch, caller=job.caller.remote()))
        included.save(job, image.included, self.attempt.includes)
        return Done(note="files only")

    def take_over(self, memo: None, begun: Collection[Entry]) -> dict[Entry, Undo]:
        return {steps.DUMP: self._job.proceed}

    @steps.RESUME.in_keeper
    def resume(self, _: IdTables) -> Revived:
        self._lease.unwind()
        self._lease.finish()
        return Revived(pause_seconds=self._lease.pause_seconds)
