"""The keeper: one process for each job on each node. It owns the job, and outlives the agent."""

import logging
import os
import signal
import socket
import threading
import time
from contextlib import suppress
from typing import Any

from ranksnap import paths, release
from ranksnap.model import steps
from ranksnap.model.attempt import Attempt
from ranksnap.model.errors import RanksnapError, StepError, Unsupported
from ranksnap.model.events import NewEvent
from ranksnap.model.os_errors import explained
from ranksnap.model.record import Record
from ranksnap.model.step import Step
from ranksnap.model.steps import Done, Presence
from ranksnap.node.keeper import connections, file_steps
from ranksnap.node.keeper.attempts import Attempts
from ranksnap.node.keeper.attended_restore import AttendedRestore
from ranksnap.node.keeper.barrier import Barrier
from ranksnap.node.keeper.deputy import Deputy
from ranksnap.node.keeper.handle import Handle
from ranksnap.node.keeper.launch import start_command
from ranksnap.node.keeper.lease import Lease
from ranksnap.node.keeper.memo import Memo
from ranksnap.node.keeper.orphans import Orphans
from ranksnap.node.keeper.restore_steps import RestoreSteps
from ranksnap.node.keeper.workload import Workload
from ranksnap.node.linux import network_namespace, processes
from ranksnap.node.linux.caller import surprise
from ranksnap.node.state import keeper_protocol as protocol
from ranksnap.node.state.job_folder import JobFolder, departure_event
from ranksnap.node.state.keeper_protocol import Orders, Reply, Request

log = logging.getLogger("keeper")

_TICK_SECONDS = 0.1
_PATIENCE_SECONDS = 5.0


class Keeper:
    def __init__(self, orders: Orders, handle: Handle | None, deputy: Deputy, memo: Memo | None) -> None:
        """With a `memo`, it takes the place of a keeper that has died."""
        kept = deputy.descriptors | (memo.job.descriptors if memo else set())
        strays = processes.own_descriptors() - kept
        self._orders = orders
        self._handle = handle
        self._deputy = deputy
        self._writing = threading.Lock()
        self._replaceable = False
        """Until the job has been started or released, a keeper's death ends it."""
        stay = orders.stay
        self._listener = socket.socket(fileno=orders.listener)
        self._folder = JobFolder.of(stay.keeper)
        terms = (paths.tools(), orders.caller, orders.gpu_call_seconds)
        self._job = Workload(stay.node, self._folder, *terms, self._write_memo, memo.job if memo else None)
        self._lease = Lease(changed=self._write_memo)
        self._barrier = Barrier(self._folder, self._lease)
        self._attempts = Attempts(self._job, stay, self._lease, self._barrier)
        self._confirmed: Attempt | None = None
        """One with `--stop` that has passed the barrier, and waits only for its commit."""
        self._dismissed_by: Attempt | None = None
        self._departure: NewEvent
        self._departed = threading.Event()
        self._answering: set[threading.Thread] = set()
        if memo:
            self._take_over(memo, strays)
        else:
            self._begin()

    def run(self) -> None:
        job = self._job
        signal.signal(signal.SIGTERM, lambda *_: job.end("killed"))
        if self._deputy.told_to_end:
            job.end("killed")
        threading.Thread(target=self._accept, daemon=True).start()
        if not job.ended.is_set():  # a successor must not resume a job that was being ended
            threading.Thread(target=self._watch_lease, daemon=True).start()
        job.ended.wait()
        self._barrier.outlast()
        self._wind_up()

    def _begin(self) -> None:
        orders, job = self._orders, self._job
        if orders.restore:
            self._attempts.current = restore = (
                AttendedRestore(job, self._lease, orders, self._handle)
                if self._handle
                else RestoreSteps(job, orders.stay, self._lease, orders.restore)
            )
            restore.expect()
        elif orders.launch and orders.caller and self._handle:
            job.belong_to(orders.launch, orders.caller)
            file_steps.begin(job, orders.stay.job)
            start_command(job)
            self._handle.take_streams(job)
            self._handle.attach(
                job, " ".join(filter(None, (orders.warning, surprise(orders.caller)))) or None
            )
            job.streams.begin()
            self._become_replaceable()

    def _take_over(self, memo: Memo, strays: set[int]) -> None:
        """`strays` are the dead keeper's other descriptors. Its calls end once they find them closed."""
        job = self._job
        self._confirmed, self._dismissed_by = memo.confirmed, memo.dismissed_by
        orphans = Orphans(job, self._deputy.orphans, self._orders.gpu_call_seconds)
        self._attempts.take_over(memo.attempts, orphans.outwait, memo.confirmed)
        waiting = {fd: connections.accepted_by(self._listener, fd) for fd in strays}
        for fd in (fd for fd, connection in waiting.items() if not connection):
            os.close(fd)
        if self._handle:
            self._handle.take_over(job, evicted=memo.evicted)
        else:
            job.streams.go_on(None)
        self._become_replaceable()
        for connection in filter(None, waiting.values()):
            self._start_serving(connection)

    def _become_replaceable(self) -> None:
        self._replaceable = True
        self._write_memo()

    def _write_memo(self) -> None:
        if self._replaceable:
            with self._writing:
                job, attempts = self._job.memo(), self._attempts.memo()
                evicted = bool(self._handle and self._handle.evicted)
                self._deputy.slate.write(Memo(job, attempts, self._confirmed, self._dismissed_by, evicted))

    def _watch_lease(self) -> None:
        while True:
            time.sleep(_TICK_SECONDS)
            self._lease.tick()

    def _wind_up(self) -> None:
        job, stay, by = self._job, self._orders.stay, self._dismissed_by or self._orders.restore
        reason, exit_code = job.departure
        last = self._attempts.current
        paused = last.held() if last and exit_code and self._lease.holding else ()
        with self._lease.last_turn(_PATIENCE_SECONDS):
            job.namespaces.creations.settle(job.pids())
            job.remove()
            if last:
                last.unpin()
        self._lease.end_pause()
        job.flush(_PATIENCE_SECONDS)
        recorded = "killed" if reason == "exited" and self._handle and self._handle.evicted else reason
        self._departure = departure_event(
            stay.job, stay.node, stay.keeper, stay.user, recorded, exit_code, paused
        )
        if by and reason in ("stopped", "killed"):
            self._departure = self._departure.replace(actor=by.actor, operation=by.operation)
        with suppress(OSError):  # on a full disk, the agent still hears of it below
            self._departure = self._folder.departure() or self._departure  # an earlier keeper's stands
            self._folder.write_departure(self._departure)
        self._departed.set()
        # The agent hangs up once the ledger knows, so what follows `run` in a script sees the job gone.
        deadline = time.monotonic() + _PATIENCE_SECONDS
        for thread in list(self._answering):
            thread.join(max(0.0, deadline - time.monotonic()))
        job.flush(None)
        # Why a restore failed is for the agent to tell, which hears it from the workflow.
        if self._handle and self._handle.attached and not self._rolled_back():
            self._handle.report_end(reason, exit_code)

    def _rolled_back(self) -> bool:
        return self._dismissed_by is not None and self._dismissed_by == self._orders.restore

    def _accept(self) -> None:
        while True:
            try:
                connection = self._listener.accept()[0]
            except OSError as error:  # out of descriptors, for now
                log.warning("cannot accept a connection: %s", error)
                time.sleep(1)
                continue
            self._start_serving(connection)

    def _start_serving(self, connection: socket.socket) -> None:
        thread = threading.Thread(target=self._serve, args=(connection,), daemon=True)
        thread.start()
        self._answering = {thread, *(other for other in self._answering if other.is_alive())}

    def _serve(self, connection: socket.socket) -> None:
        with connection, suppress(ConnectionError):
            try:
                if (request := connections.request_on(connection)) is None:
                    return
                reply = Reply.of(self._answer(Request.model_validate_json(request), connection))
            except Exception as error:
                if self._job.ended.is_set():
                    self._barrier.give_up()
                    self._departed.wait()
                    return  # how the job ended is the better explanation, and the agent will read it
                log.warning("%s", error, exc_info=not isinstance(error, RanksnapError))
                cause = explained(error, "the job's keeper")
                reply = Reply.of(error if isinstance(error, RanksnapError) else StepError(cause))
            connections.answer(connection, reply.model_dump_json().encode())

    def _answer(self, request: Request, connection: socket.socket) -> Record:
        job, attempt = self._job, request.attempt
        if not (step := protocol.BY_VERB.get(request.verb)):
            raise Unsupported(f"the job's keeper does not know {request.verb!r}: it is older than the agent")
        argument = step.argument.model_validate(request.argument or {})
        match step:
            case protocol.WAIT:
                while not self._departed.wait(60):
                    connection.send(b"")  # raises once that agent is gone
                return Presence(departure=self._departure)
            case protocol.TELL:
                job.streams.tell(argument.note)
                return Done()
            case protocol.CENSUS:
                ranks = job.processes()
                census = protocol.Census(processes=tuple(ranks), devices=job.verbs.survey(ranks).devices)
                return census if network_namespace.is_nodes() else census.replace(network=os.getpid())
            case steps.EXCHANGE_KEYS:
                return job.verbs.exchange_keys(job.processes(), argument)
            case steps.STOP:
                self._dismissed_by = self._dismissed_by or attempt
                self._barrier.give_up()
                job.end(argument.reason)
                self._departed.wait()
                return Presence(departure=self._departure, pause_seconds=self._lease.pause_seconds)
        assert attempt
        return self._answer_within(attempt, step, argument)

    def _answer_within(self, attempt: Attempt, step: Step[Any, Record], argument: Any) -> Record:
        job = self._job
        match step:
            case protocol.RENEW:
                if not self._barrier.awaited:
                    job.demand_running()
                return protocol.LeaseState(held=self._lease.renew(attempt))
            case protocol.CONFIRM:
                self._lease.demand(attempt)
                self._barrier.passed(attempt)
                self._confirmed = attempt
                self._write_memo()
                return Done()
            case protocol.UNDO:
                job.demand_running()
                return self._attempts.undo(attempt, argument)
            case protocol.INSPECT:
                who = f"the keeper of job {attempt.job} on {job.node}"
                release.RUNNING.demand_server(attempt.limits.server, who)
        result = self._attempts.step(attempt, step, argument)
        if step is steps.RELEASE:
            self._become_replaceable()
        return result
