"""A checkpoint's steps on one node, each beside its undo. The lease runs them one at a time."""

import os
import time
from collections.abc import Collection
from contextlib import ExitStack, suppress
from typing import NamedTuple

from ranksnap.model import steps
from ranksnap.model.attempt import Attempt
from ranksnap.model.cut import CutReport
from ranksnap.model.errors import NotQuiet, RankLost, Refused, StepError
from ranksnap.model.host import Footprint, Host
from ranksnap.model.process import Process
from ranksnap.model.rdma import IdTable
from ranksnap.model.step import Entry
from ranksnap.model.steps import Done, Drained, IdTables, Nothing, Quiesced, Revived, Surveyed
from ranksnap.node.criu import dropped, snapshot
from ranksnap.node.criu.dropped import timeouts
from ranksnap.node.criu.folder import CriuFolder
from ranksnap.node.gpu import Staging
from ranksnap.node.keeper import file_steps, preflight
from ranksnap.node.keeper.lease import Lease, Undo
from ranksnap.node.keeper.steps import KeeperSteps
from ranksnap.node.keeper.workload import Workload
from ranksnap.node.linux import processes, tcp
from ranksnap.node.pods.saving import Copy
from ranksnap.node.ranks import nccl_timers, rdma_switches
from ranksnap.node.sandbox import shm
from ranksnap.node.sandbox.init_protocol import LEADER
from ranksnap.node.state.image import SavedJob
from ranksnap.node.state.job_folder import Stay
from ranksnap.node.state.keeper_protocol import INSPECT

_MOST_NAMED = 8
_ACCEPT_SECONDS = 2.0
_NO_CUDA = "no rank has a CUDA context"


class _Memo(NamedTuple):
    drained: list[Process]
    ranks: list[Process]
    locked: list[Process]
    frozen: list[Process]
    lost: list[Process]
    uuids: tuple[str, ...]
    exchange: bool
    timeouts: list[timeouts.Timeout]


class CheckpointSteps(KeeperSteps):
    def __init__(
        self, job: Workload, stay: Stay, lease: Lease, attempt: Attempt, last: KeeperSteps | None
    ) -> None:
        super().__init__(job, stay, lease, attempt)
        self._drained: list[Process] = []
        """All that an attempt takes over from an earlier one of its operation."""
        if isinstance(last, CheckpointSteps) and last.attempt.operation == attempt.operation:
            self._drained = last._drained
        self._footprint: Footprint
        self._ranks: list[Process] = []
        self._locked: list[Process] = []
        self._frozen: list[Process] = []
        self._lost: list[Process] = []
        self._timeouts: list[timeouts.Timeout] = []
        self._uuids: tuple[str, ...] = ()
        self._exchange = False
        self._verbs_ranks = 0
        self._pin = ExitStack()
        self._own_files = Copy(self._image)
        self._saving = job.gpus.saving(self._image.gpu_memory, lambda: lease.is_open(attempt))
        self._table: IdTable | None = None
        """This node's new RDMA keys."""
        self._tables = IdTables()
        """Every node's, which the ranks load before their sends are released."""

    def memo(self) -> _Memo:
        ranks = (self._drained, self._ranks, self._locked, self._frozen, self._lost)
        return _Memo(*ranks, self._uuids, self._exchange, self._timeouts)

    def take_over(self, memo: _Memo | None, begun: Collection[Entry]) -> dict[Entry, Undo]:
        if memo:
            self._drained, self._ranks, self._locked, self._frozen, self._lost = memo[:5]
            self._uuids, self._exchange, self._timeouts = memo.uuids, memo.exchange, memo.timeouts
        if steps.DRAIN in begun:
            self._job.verbs.hold()
        if steps.CUDA_CHECKPOINT in begun:
            self._job.gpus.doubt(self._locked)
            with suppress(FileNotFoundError):
                self._pin.enter_context(self._image.pinned())
        return {
            steps.QUIESCE: self._unlock,
            steps.DRAIN: self._release,
            steps.CUDA_CHECKPOINT: self._restore_and_disarm,
            steps.DUMP: self._thaw,
        }

    def _restore_and_disarm(self) -> None:
        """The dead keeper may have left a rank ready for a copy that never began."""
        self._cuda_restore(staging := self._job.staging(self._image))
        staging.discard(self._job.processes())

    @INSPECT.in_keeper
    def preflight(self, host: Host) -> Surveyed:
        job = self._job
        self._demand_none_ended()
        ranks = job.processes()
        with_nccl = job.cut.nccl_ranks(ranks)
        gpu = job.gpus.survey(ranks, with_nccl, job.hooks.ranks(ranks), job.gpu_access())
        rdma = job.verbs.survey(ranks)
        self._uuids = tuple(each.uuid for each in gpu.gpus)
        found = preflight.Inspection(ranks, gpu)
        shortages = found.shortages(job.node, shm.seen_from(job.namespaces.root, shm.FOLDER))
        if problems := [*found.problems, *gpu.problems, *rdma.problems, *shortages]:
            raise Refused("\n".join(problems))
        footprint = Footprint(
            host=job.seen_from_inside(host),
            user=self._stay.user,
            gpu=gpu,
            rdma=rdma,
            memory_bytes=found.memory_bytes,
            sockets=tuple(e.socket() for e in tcp.held_by(job.pids()) if e.state == tcp.LISTEN),
            container=job.caller.container,
            network=job.addresses.survey(job.pids(), job.pids_of_kin(), own_network=bool(job.caller.network)),
            replica=job.apart,
            own_network=bool(job.caller.network),
        )
        self._footprint, of_files = file_steps.survey(job, self.attempt, footprint, self._stay.size)
        switches = rdma_switches.warnings(ranks) if self._stay.size > 1 else ()
        timers = nccl_timers.warnings([rank for rank in ranks if rank.job_pid in with_nccl])
        warnings = (*of_files, *gpu.warnings, *rdma.warnings, *switches, *timers)
        note = f"{found.memory_bytes + gpu.bytes + gpu.owned_bytes >> 20:,} MiB of memory"
        return Surveyed(footprint=self._footprint, warnings=warnings, note=note)

    @steps.STAGE.in_keeper
    def stage(self, _: Nothing) -> Done:
        """While the job still runs: copies a pod's own files, and makes the files for the GPU memory."""
        if not (self._footprint.gpu.ranks or self._footprint.pod):
            return Done(skipped=True, note=_NO_CUDA)
        self._image.create()
        note = file_steps.copy_ahead(self._job, self._own_files)
        if not self._footprint.gpu.ranks:
            return Done(note=note)
        staging, ranks = self._job.staging(self._image), self._job.processes()
        staging.prepare(ranks, self._footprint.gpu)
        if self._footprint.gpu.owned_bytes:
            self._saving.prepare(ranks, self._job.verbs.members(ranks))
        return Done(note=note, warnings=(*staging.notes, *self._saving.notes))

    @steps.QUIESCE.in_keeper
    def quiesce(self, cut: steps.CutRound) -> Quiesced:
        job, limits = self._job, self.attempt.limits
        self._lease.will_undo(steps.QUIESCE, self._unlock)
        ranks = job.processes()
        self._ranks, report = ranks, CutReport()
        if not cut.agreed:
            report = job.cut.hold(ranks, cut.peers, self._lease.bounded(limits.gpu_lock_seconds))
            if not report.empty:
                self._lease.start_pause()
                return Quiesced(cut=report, locked=False)
        if self._footprint.gpu.ranks:
            self._lease.start_pause()
        job.hooks.on_checkpoint(ranks, self._lease.bounded(limits.gpu_lock_seconds))
        ranks = job.processes()
        locked = job.gpus.lock(ranks, self._lease.bounded(limits.gpu_lock_seconds))
        self._locked = [rank for rank in ranks if rank.job_pid in locked]
        if not self._locked:
            return Quiesced(cut=report, locked=True, skipped=not cut.agreed, note=_NO_CUDA)
        self._lease.start_pause()
        return Quiesced(cut=report, locked=True, gpus=self._gpus(), note=self._describe("locked", ranks))

    def _unlock(self) -> None:
        self._lost += processes.dead(self._locked)
        self._saving.finish()
        self._job.unlock(self.attempt.limits.gpu_lock_seconds)

    @steps.UNLOCK.in_keeper
    def unlock(self, _: IdTables) -> Revived:
        self._lease.unwind(steps.QUIESCE)
        self._demand_all_alive()
        return self._revived()

    @steps.DRAIN.in_keeper
    def drain(self, _: Nothing) -> Drained:
        self._lease.will_undo(steps.DRAIN, self._release)
        if self._footprint.rdma.devices:
            self._lease.start_pause()
        timeout = self._lease.bounded(self.attempt.limits.drain_seconds)
        ranks = self._job.processes()
        self._drained = self._job.verbs.members(ranks)
        report = self._job.verbs.drain(ranks, timeout)
        self._verbs_ranks = report.ranks
        return Drained(
            report=report, skipped=not report.ranks, note="" if report.ranks else "no rank uses RDMA"
        )

    def _release(self) -> None:
        ranks = self._job.processes()
        try:
            if self._tables.tables:
                self._job.verbs.connect(ranks, self._tables.tables)
        finally:
            self._job.verbs.release(ranks)

    @steps.RELEASE_SENDS.in_keeper
    def release_sends(self, tables: IdTables) -> Revived:
        self._tables = tables
        if tables.tables:  # which a node that has resumed by itself is still waiting for
            self._lease.will_undo(steps.DRAIN, self._release)
        self._lease.unwind(steps.DRAIN)
        return Revived(pause_seconds=self._lease.pause_seconds)

    @steps.CUDA_CHECKPOINT.in_keeper
    def cuda_checkpoint(self, drained: steps.DrainReports) -> Done:
        job, image, ranks = self._job, self._image, self._job.processes()
        self._exchange = any(report.gpu_memory for report in drained.reports)
        staging = job.staging(image)
        self._lease.will_undo(steps.CUDA_CHECKPOINT, lambda: self._cuda_restore(staging))
        if image.gpu.exists():
            self._pin.enter_context(image.pinned())
        job.verbs.seal(ranks, drained.reports, self._lease.bounded(self.attempt.limits.drain_seconds))
        if drained.seal_only:
            return Done(note="sealed RDMA")
        job.verbs.deregister_gpu_memory(ranks)
        told = len(self._saving.notes)
        saved = job.gpus.checkpoint(ranks, staging, self._saving, self._drained)
        self._freeze()
        if not saved:
            return Done(skipped=True, note=_NO_CUDA)
        warnings = (*staging.notes, *self._saving.notes[told:])
        return Done(gpus=self._gpus(), note=self._describe("saved", ranks), warnings=warnings)

    def unpin(self) -> None:
        self._pin.close()
        self._saving.outlive_job()
        self._job.gpus.forget()

    def _freeze(self) -> None:
        """A barrier ahead of the TCP lock, so that the lock misses no connection and drops no data.

        A dropped packet would be sent again only after a timeout, which doubles while the pause lasts.
        """
        job = self._job
        self._lease.start_pause()
        if self._footprint.pod or self.attempt.number > 1:
            self._hold_newcomers()
        job.freeze(self._lease.bounded(self.attempt.limits.drain_seconds))
        self._frozen = job.processes()
        self._timeouts = timeouts.find(self._frozen)
        job.changed()
        timeouts.suspend(self._timeouts)
        self._lost += processes.dead(self._locked)
        self._demand_all_alive()
        self._demand_none_ended()
        job.gpus.demand_released(self._frozen)
        if late := [rank for rank in self._locked if rank.job_pid not in self._footprint.gpu.ranks]:
            raise NotQuiet(f"{late[0]} began to use CUDA after preflight")

    def _hold_newcomers(self) -> None:
        """Or a busy server would never be saved: between its freeze and the lock, a client always comes.

        A client that is held tries again by itself. Finding the listeners lengthens the pause, so this is for
        pods, which are called every few seconds, and for a job that has not come to rest at the first try.
        """
        listeners = [entry for entry in tcp.held_by(self._job.pids()) if entry.state == tcp.LISTEN]
        self._job.network.take([entry.socket() for entry in listeners])
        deadline = time.monotonic() + self._lease.bounded(_ACCEPT_SECONDS)
        while tcp.unaccepted(listeners) and time.monotonic() < deadline:
            time.sleep(0.005)

    def _cuda_restore(self, staging: Staging) -> None:
        self._thaw()
        ranks = self._job.processes()
        self._job.gpus.restore(ranks, {}, staging, self._saving)
        self._pin.close()
        if self._exchange:
            self._register()

    def _register(self) -> None:
        self._table = self._job.verbs.register_gpu_memory(self._job.processes())

    @steps.CUDA_RESTORE.in_keeper
    def cuda_restore(self, tables: IdTables) -> Revived:
        if tables.wanted and not self._table:  # a node that never sealed must still give its keys
            self._lease.will_undo(steps.CUDA_CHECKPOINT, self._register)
        self._lease.unwind(steps.CUDA_CHECKPOINT)
        self._image.remove()
        return self._revived()

    @steps.DUMP.in_keeper
    def dump(self, _: Nothing) -> Done:
        job, image = self._job, self._image
        self._lease.will_undo(steps.DUMP, self._thaw)
        image.create()
        slow = snapshot.obstacle(self._frozen, image.pool)

        def save_rest() -> None:
            self._save_files(files)
            snapshot.take(CriuFolder(job.tools, image.criu), job.processes(), image.pool)

        with file_steps.Saving(job, self.attempt, image, self._own_files) as files:
            job.criu().dump(image.criu, self._lock_and_describe, save_rest, pages=bool(slow))
        dropped.note(image.criu, self._frozen, self._timeouts)
        self._lost += processes.dead(self._frozen)  # it would have been saved as one that had exited
        self._demand_all_alive()
        notes = (slow and f"CRIU wrote the pages on one thread, because {slow}", files.note)
        return Done(note="; ".join(filter(None, notes)))

    def _lock_and_describe(self) -> None:
        job = self._job
        preflight.demand_fit(self._frozen)
        sockets = tcp.held_by(rank.pid for rank in self._frozen)
        job.network.take([entry.socket() for entry in sockets])
        if waiting := tcp.unaccepted(sockets):
            raise NotQuiet(f"a connection to {waiting[0]} is waiting to be accepted, and would be lost")
        saved = SavedJob(
            version=2 if self._saving.copying else 1,
            footprint=self._footprint,
            launch=job.launch,
            caller=job.caller.remote(),
            root=job.namespaces.root,
            streams=job.streams.inodes,
            threads=_threads(job.pids()),
            verbs_ranks=self._verbs_ranks,
            closing=tcp.closing(),
            running=tuple(rank.job_pid for rank in self._frozen if rank.pid in job.stopped),
        )
        self._image.write(saved)

    def _save_files(self, files: file_steps.Saving) -> None:
        shm.save(self._job.namespaces.root, self._image.shm)
        files.finish()

    def _thaw(self) -> None:
        # A stopped process cannot exit, so one that is gone was killed.
        self._lost += processes.dead(self._frozen)
        self._frozen = []
        try:
            self._job.network.release()
        finally:
            timeouts.resume(self._timeouts)
            self._timeouts = []
            self._job.proceed()

    @steps.REREGISTER.in_keeper
    def reregister(self, _: Nothing) -> Revived:
        """The first half of `resume`, for a job whose nodes must then exchange new memory keys."""
        self._lease.unwind(steps.CUDA_CHECKPOINT)
        return self._revived()

    @steps.RESUME.in_keeper
    def resume(self, tables: IdTables) -> Revived:
        self._tables = tables
        self._lease.unwind()
        self._lease.finish()
        self._demand_all_alive()
        self._saving.demand_whole()
        return Revived(pause_seconds=self._lease.pause_seconds, gpus=self._gpus())

    def _revived(self) -> Revived:
        return Revived(table=self._table, pause_seconds=self._lease.pause_seconds, gpus=self._gpus())

    def held(self) -> tuple[str, ...]:
        ranks = self._lost or [rank for rank in self._ranks if rank.job_pid != LEADER]
        return tuple(map(str, dict.fromkeys(ranks)))[:_MOST_NAMED]

    def _demand_all_alive(self) -> None:
        if self._lost:
            raise RankLost(f"{', '.join(map(str, dict.fromkeys(self._lost)))} died while the job was paused")

    def _demand_none_ended(self) -> None:
        """A rank's end can be why its peer's drain timed out. The next attempt must not save the rest."""
        if ended := processes.dead(self._drained):
            raise StepError(f"{ended[0]} ended during the checkpoint")

    def _gpus(self) -> tuple[str, ...]:
        return self._uuids if self._locked else ()

    def _describe(self, verb: str, ranks: list[Process]) -> str:
        others = len(ranks) - 1 - len(self._locked)
        skipped = f"; {others} without a CUDA context skipped" if others > 0 else ""
        return f"{verb} {len(self._locked)} CUDA processes with {self._footprint.gpu.capture}{skipped}"


def _threads(pids: list[int]) -> dict[int, tuple[int, ...]]:
    everywhere = os.sched_getaffinity(0)
    found = {}
    for pid in pids:
        for tid in processes.threads(pid):
            with suppress(ProcessLookupError, KeyError):
                cpus = os.sched_getaffinity(tid)
                inner = processes.inner_pid(processes.read_fields(pid, f"task/{tid}/status"))
                found[inner] = () if cpus == everywhere else tuple(cpus)
    return found
