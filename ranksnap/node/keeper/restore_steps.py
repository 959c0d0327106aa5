"""A restore's steps on one node. They have one undo between them: the new copy is removed."""

import os
from collections.abc import Callable, Iterable
from contextlib import suppress

from ranksnap.model import steps
from ranksnap.model.attempt import Attempt
from ranksnap.model.errors import StepError
from ranksnap.model.process import Process
from ranksnap.model.relocation import View
from ranksnap.model.steps import Atlas, Done, IdTables, Nothing, Placement, Prepared, Revived
from ranksnap.model.whereabouts import HostNames, Relocation
from ranksnap.node.criu.images import CriuImages
from ranksnap.node.gpu import Loading
from ranksnap.node.gpu.transfer import Transfer
from ranksnap.node.job_files import reopened
from ranksnap.node.keeper import file_steps
from ranksnap.node.keeper.gpu_arrival import GpuArrival
from ranksnap.node.keeper.launch import start_command
from ranksnap.node.keeper.lease import Lease
from ranksnap.node.keeper.replica.separation import Separation
from ranksnap.node.keeper.steps import KeeperSteps
from ranksnap.node.keeper.workload import Workload
from ranksnap.node.linux import processes, tcp
from ranksnap.node.network import names
from ranksnap.node.sandbox import shm
from ranksnap.node.state.image import SavedJob
from ranksnap.node.state.job_folder import JobFolder, Stay
from ranksnap.node.state.keeper_protocol import AWAIT_FILL, FILL, FillOrder

_NAMED = 4


class RestoreSteps(KeeperSteps):
    def __init__(self, job: Workload, stay: Stay, lease: Lease, attempt: Attempt) -> None:
        super().__init__(job, stay, lease, attempt)
        self._saved: SavedJob
        self._images: CriuImages
        self._finish_repairs: Callable[[], None] = lambda: None
        self._gpu_map: dict[str, str] = {}
        self._position = 0
        self._moves: dict[str, str] = {}
        self._separation: Separation | None = None
        self._loading: Loading | None = None
        self._gpu_arrival: GpuArrival
        self._restoring = False
        self._held: list[Process] = []
        """The processes that cannot have come to their own end before the release."""

    def expect(self) -> None:
        """Starts the lease, so that a keeper whose restore never comes goes away."""
        self._lease.step(self.attempt, "expect", lambda: self._lease.will_undo(steps.FETCH, self._discard))

    def _discard(self) -> None:
        self._job.end("killed")

    @FILL.in_keeper
    def fill(self, order: FillOrder) -> Done:
        if self._restoring:
            raise StepError("the order to fill the GPUs came too late: the restore has begun")
        self.unpin()
        folder = self._image.gpu_memory
        self._loading = self._job.gpus.loading(folder, order.gpu_map, order.remainder, order.feed)
        return Done()

    @AWAIT_FILL.in_keeper
    def await_fill(self, _: Nothing) -> Done:
        """For an agent whose feed has broken, and which wants the reason."""
        if self._loading:
            self._loading.finish()
        return Done()

    @steps.FETCH.in_keeper
    def prepare(self, placement: Placement) -> Prepared:
        job, image = self._job, self._image
        self._saved, self._gpu_map = image.read(), placement.gpu_map
        self._settle_in()
        if self._saved.has_gpu_memory and not self._loading:  # an earlier release's agent sends no `fill`
            self.fill(FillOrder(gpu_map=self._gpu_map, remainder=self._saved.footprint.gpu.bytes, feed=None))
        own = self._separation = Separation.of(job, self.attempt, self._stay.keeper, self._saved)
        warnings = file_steps.restore(job, self.attempt, placement.image.footprint, own)
        if self._saved.footprint.files_only:
            return Prepared(note="files only", warnings=warnings + (own.report() if own else ()))
        self._gpu_arrival = GpuArrival(job, self._saved, self._gpu_map)
        self._images = images = CriuImages(job.tools, image.criu)
        if own:
            own.edit(images)
        self._moves = {} if placement.relocation else placement.addresses
        images.prepare(self._moves, set(placement.outside), job.namespaces.root)
        shm.load(job.namespaces.root, image.shm)
        relocation = self._take_ports(placement)
        closed, swaps = len(placement.outside), relocation.whereabouts.swaps if relocation else ()
        notes = [f"closed {closed} connections that led outside the job"] if closed else []
        notes += [f"{swap.protocol} port {swap.ports[0]} is {swap.ports[1]} here" for swap in swaps[:_NAMED]]
        notes += [f"{len(swaps) - _NAMED} more ports have changed"] if swaps[_NAMED:] else []
        prepared = Prepared(note="; ".join(notes), warnings=warnings, relocation=relocation)
        if not own:
            return prepared
        own.announce()
        ports = job.addresses.listed(self._saved.footprint.network, images.bound())
        return prepared.replace(warnings=warnings + own.report(ports), ports=ports)

    def _take_ports(self, placement: Placement) -> Relocation | None:
        """The peers' new ports are not known yet, so with a relocation only the listeners are locked."""
        job, sockets, relocation = self._job, self._images.sockets(), placement.relocation
        if relocation and (saved := self._saved.footprint.network):
            asked = job.apart.replica.ports if job.apart else None
            connected = {s.local.port for s in sockets if s.peer}
            own = job.addresses.settle(relocation.whereabouts, saved, self._images.bound(), asked, connected)
            self._position, relocation = placement.position, relocation.replace(whereabouts=own)
            view, listening = View([relocation], 0), (s for s in sockets if s.peer is None)
            sockets = tuple(s.replace(local=view.carry("tcp", s.local, remote=False)) for s in listening)
        tcp.wait_until_free(s.local for s in sockets if s.peer is None)
        job.network.take(sockets)
        return relocation

    def _follow(self, atlas: Atlas) -> View | None:
        """A new pod's /etc/hosts lacks the job's hostname, even where the job's address is the same."""
        saved = self._saved.footprint
        if not atlas.members:
            if saved.own_network:
                self._pin_names(
                    line.replace(ip=self._moves.get(line.ip, line.ip)) for line in saved.host.names
                )
            return None
        job, view = self._job, View(atlas.members, self._position)
        self._images.carry(view)
        job.network.take(self._images.sockets())
        if view.is_translated or saved.own_network:
            self._pin_names(view.names())
        return view

    def _pin_names(self, lines: Iterable[HostNames]) -> None:
        job = self._job
        names.pin(job.files(), job.namespaces.init, lines, JobFolder.of(self._stay.keeper).hosts)

    def unpin(self) -> None:
        if self._loading:
            self._loading.close()
        self._job.gpus.forget()

    def _settle_in(self) -> None:
        self._job.belong_to(self._saved.launch, self._saved.caller)

    @steps.RESTORE.in_keeper
    def restore(self, atlas: Atlas) -> Revived:
        job, saved, self._restoring = self._job, self._saved, True
        if saved.footprint.files_only:
            return Revived(skipped=True, note="the command starts afresh")
        streams = job.streams.replacing(saved.streams)
        with job.addresses.restoring(self._follow(atlas), job.caller) as caller:
            job.criu().restore(self._image.criu, saved.threads, streams, caller, self._demand_rights)
        job.streams.begin()
        if self._separation:
            self._separation.own_sockets()
        ranks = job.processes()
        job.stopped = [rank.pid for rank in ranks if rank.job_pid in saved.running]
        self._finish_repairs = self._images.repair(ranks)
        for rank in ranks:
            self._pin(rank.pid)
        self._gpu_arrival.settle()
        # The driver and the verbs library work on the ranks' own threads. Other jobs stay stopped.
        if saved.footprint.gpu.ranks or saved.verbs_ranks:
            job.proceed()
        self._held = [rank for rank in ranks if job.stopped or rank.job_pid in saved.footprint.gpu.ranks]
        self._held = list(dict.fromkeys(self._held + job.verbs.members(ranks)))
        if saved.footprint.gpu.ranks:
            job.gpus.restored([rank for rank in ranks if rank.job_pid in saved.footprint.gpu.ranks])
            job.gpus.restore(ranks, self._gpu_map, job.staging(self._image), self._loading or Transfer())
        return Revived(table=job.verbs.rebuild(ranks), gpus=self._gpus())

    def _demand_rights(self, pids: list[int]) -> None:
        job = self._job
        ranks = list(filter(None, (processes.describe(pid, job.node) for pid in pids)))
        reopened.demand_rights(job.namespaces.root, ranks, job.caller, job.criu().log)

    def _pin(self, pid: int) -> None:
        """Each thread gets its old CPUs, unless a scheduler has given the job others."""
        allowed = self._job.caller.cpus
        for tid in processes.threads(pid):
            inner = processes.inner_pid(processes.read_fields(pid, f"task/{tid}/status"))
            old = self._saved.threads.get(inner, ())
            if cpus := (old if not allowed or set(old) <= set(allowed) else ()) or allowed:
                with suppress(OSError):  # this node has none of them
                    os.sched_setaffinity(tid, cpus)

    @steps.CONNECT.in_keeper
    def connect(self, tables: IdTables) -> Done:
        # Ahead of the release: a restored connection takes a second to get over one dropped packet.
        self._job.network.release()
        self._finish_repairs()
        self._job.verbs.connect(self._job.processes(), tables.tables)
        return Done() if self._saved.verbs_ranks else Done(skipped=True, note="no rank uses RDMA")

    @steps.RELEASE.in_keeper
    def release(self, _: Nothing) -> Done:
        job = self._job
        if dead := processes.dead(self._held):
            raise StepError(f"{', '.join(map(str, dead))} died before the job was released")
        if self._saved.footprint.files_only:
            start_command(job)
            job.streams.begin()
        else:
            job.proceed()
            job.verbs.release(job.processes())
            job.unlock(self.attempt.limits.gpu_lock_seconds)
        self._lease.finish()
        if self._separation:
            self._separation.released = True
        return Done(gpus=self._gpus())

    def _gpus(self) -> tuple[str, ...]:
        used = self._saved.footprint.gpu
        return tuple(self._gpu_map.get(gpu.uuid, gpu.uuid) for gpu in used.gpus) if used.ranks else ()
