"""The node's side of the agent: takes jobs from `ranksnap run`, and reports their coming and going."""

import asyncio
import fcntl
import logging
import os
import secrets
import shutil
import socket
from collections import Counter
from collections.abc import Collection, Coroutine, Iterator
from contextlib import contextmanager
from datetime import UTC, datetime
from typing import Any, TypeVar

from pydantic import ValidationError

from ranksnap import paths
from ranksnap.model.attempt import Attempt
from ranksnap.model.errors import BadUsage, RanksnapError, Refused, Unavailable
from ranksnap.model.events import NewEvent, NodeJoined
from ranksnap.model.host import Footprint
from ranksnap.model.job import Member
from ranksnap.model.names import MAX_NODES, check_name, is_operation_id, short
from ranksnap.model.os_errors import explained
from ranksnap.model.pod import inherits
from ranksnap.model.record import Record
from ranksnap.model.steps import Placement
from ranksnap.model.triggers import Subject
from ranksnap.model.warm import WarmAsk
from ranksnap.node.agent import keepers, late_join, warm_start
from ranksnap.node.agent.tickets import Tickets
from ranksnap.node.agent.uplink import Uplink
from ranksnap.node.agent.waiting import NOT_STARTED, Run, WaitingRuns
from ranksnap.node.linux import wire
from ranksnap.node.linux.caller import Caller, identify
from ranksnap.node.pods import identity
from ranksnap.node.state.job_folder import JobFolder, Stay, departure_event
from ranksnap.node.state.keeper_protocol import WAIT, Launch, Orders, RemoteLaunch, Request, Stop, TicketOrder
from ranksnap.node.state.run_protocol import Issued, Started, Stopped, notice
from ranksnap.settings import Settings

log = logging.getLogger(__name__)
R = TypeVar("R", bound=Record)

MAX_LAUNCH_BYTES = 16 << 20
_REQUEST_SECONDS = 10.0
_MOST_READING = 16
_MOST_WAITING = 128
_JOIN_SECONDS = 10.0
_COLD_TRIES = 10
_LONGEST_FAILURE = 1000
_NODE_VARIABLES = ("RANKSNAP_NODE", "RANKSNAP_NODE_ADDRESS", "RANKSNAP_NODE_DIR", "HOSTNAME")


class Agent:
    def __init__(self, settings: Settings, uplink: Uplink) -> None:
        self._settings = settings
        self._uplink = uplink
        self.waiting = WaitingRuns(uplink)
        self._tickets = Tickets(settings.node, uplink)
        self._requests = Counter[tuple[int, str]]()
        self._tasks: set[asyncio.Task[None]] = set()

    @contextmanager
    def listening(self) -> Iterator[socket.socket]:
        paths.node_dir().mkdir(parents=True, exist_ok=True)
        with (paths.node_dir() / "agent.lock").open("w") as lock:
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise Refused(f"an agent is already running for {paths.node_dir()}.") from None
            with wire.listen(paths.agent_socket(), 0o666) as listener:
                listener.setblocking(False)
                _link_for_containers()
                yield listener

    async def serve(self, listener: socket.socket) -> None:
        keepers.prepare()
        for folder in JobFolder.unreported():
            self._start(self._follow(folder.stay()))
        while True:
            try:
                connection, _ = await asyncio.get_running_loop().sock_accept(listener)
                self._start(self._take_job(connection))
                await asyncio.sleep(0)  # so that a flood is refused as it comes
            except OSError as error:
                log.warning("cannot accept a connection: %s", error)
                await asyncio.sleep(1)

    def expect_restore(self, stay: Stay, attempt: Attempt, placement: Placement) -> None:
        """Starts the keeper for a restore, unless that was done, or called off, before."""
        folder = JobFolder.of(stay.keeper)
        if folder.path.exists():
            return
        if placement.remote:
            self._demand_remote_launch()
        details = self.waiting.run_of(stay.keeper).orders() if placement.attended else {}
        folder.claim()
        folder.write_stay(stay)
        with keepers.listen(folder) as listener:
            keepers.spawn(self._orders(stay, listener, restore=attempt, **details))
        self._start(self._follow(stay))

    def _orders(self, stay: Stay, listener: socket.socket, **more: Any) -> Orders:
        # Shorter than a step's deadline, so that the keeper can still say which rank was late.
        seconds = self._settings.step_seconds * 0.6
        if (launch := more.get("launch")) and launch.own_gpu_memory is None:
            more["launch"] = launch.replace(own_gpu_memory=self._settings.own_gpu_memory)
        return Orders(stay=stay, listener=listener.fileno(), gpu_call_seconds=seconds, **more)

    def _start(self, work: Coroutine[Any, Any, None]) -> None:
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)

    async def _take_job(self, connection: socket.socket) -> None:
        with connection:
            try:
                caller = identify(connection)
                claimed = identity.claims(caller)
                with self._counted(caller, claimed, "reading", _MOST_READING):
                    if claimed:
                        runtime = self._settings.container_runtime
                        caller = await asyncio.to_thread(identity.verified, caller, claimed, runtime)
                    kind, data = await _receive(connection)
                with self._counted(caller, claimed, "waiting", _MOST_WAITING):
                    if kind == wire.STOP:
                        await self._stop(_parse(Stop, data), caller)
                        wire.offer_json(connection, Stopped(kind="done"))
                    elif kind == wire.TICKET:
                        wire.offer_json(connection, await self._ticket(_parse(TicketOrder, data), caller))
                    else:
                        await self._take_run(Run(_as_of(caller, _read_launch(data)), caller, connection))
            except (RanksnapError, OSError, ValueError) as error:
                if isinstance(error, OSError) and not isinstance(error, ConnectionError | TimeoutError):
                    log.exception("cannot serve a caller")
                cause = explained(error, f"the agent on {self._settings.node}")
                failed = wire.Failed(kind="error", error=cause)
                wire.offer_json(connection, {**failed, "passing": isinstance(error, Unavailable)})

    @contextmanager
    def _counted(
        self, caller: Caller, claimed: list[identity.Claim], phase: str, most: int
    ) -> Iterator[None]:
        """Any user may connect, so none may hold many connections. Pods with one uid are not one user."""
        key = caller.uid, phase + "".join(claim.container for claim in claimed[:1])
        if self._requests[key] >= most:
            raise Refused("you have too many unfinished requests to the agent.")
        self._requests[key] += 1
        try:
            yield
        finally:
            self._requests -= Counter([key])

    async def _take_run(self, run: Run) -> None:
        elsewhere = run.launch.node not in (None, self._settings.node)
        if (run.caller.container or run.caller.network) and (elsewhere or run.launch.others):
            raise Refused("a container cannot start commands on other nodes. Use `ranksnap run` on each.")
        if elsewhere:
            await self._pass_on(run.launch, run.caller)
            wire.offer_json(run.connection, Started(kind="started", warning=None))
        elif run.launch.warm:
            await self._start_warm(run, run.launch.warm)
        elif not (run.launch.restore_wait and await self.waiting.resume(run, self._new_member(run))):
            await self._launch(run)

    async def _ticket(self, order: TicketOrder, caller: Caller) -> Issued:
        api = self._settings.api if "api" in self._settings.model_fields_set else None
        return Issued(secret=await self._tickets.secret_for(caller, order.refused), api=api)

    async def _start_warm(self, run: Run, ask: WarmAsk) -> None:
        """A pod that cannot be restored starts cold, and the ledger has the reason."""
        warm, failure = await asyncio.to_thread(warm_start.key_of, ask, run.launch, run.caller), ""
        try:
            if await self.waiting.resume(run, self._new_member(run).replace(warm=warm)):
                return
        except RanksnapError as error:
            failure = " ".join(str(error).removesuffix(NOT_STARTED).split("\n"))[:_LONGEST_FAILURE]
            run.tell(f"job {run.launch.job} starts cold: {failure}", waiting=False)
        for tries_left in reversed(range(_COLD_TRIES)):
            try:
                await self._launch(run, self._new_member(run).replace(warm=warm, warm_failure=failure))
                return
            except Refused:  # the ledger may not have heard yet that the failed copy is gone
                if not (failure and tries_left):
                    raise
                await asyncio.sleep(1)

    async def _stop(self, stop: Stop, caller: Caller) -> None:
        check_name(stop.job, "job name")
        folder = JobFolder.of(stop.keeper)
        try:
            stay = folder.stay()
        except FileNotFoundError:
            stay = None
        if not (stay and _is_of(stay, stop.job, caller)):
            raise Refused(f"you have no job {stop.job} running on {self._settings.node}.")
        if not folder.departure():
            await self._uplink.stop(Subject(job=stay.job, keeper=stay.keeper), stay.user)

    async def _pass_on(self, launch: Launch, caller: Caller) -> None:
        """Only a job can spread to another node, and only as itself."""
        stays = (folder.stay() for folder in JobFolder.running())
        if not any(_is_of(stay, launch.job, caller) for stay in stays):
            raise Refused(f"you have no job {launch.job} running on {self._settings.node}.")
        await self._uplink.forward(
            check_name(launch.node or "", "node name"), RemoteLaunch(launch=launch, caller=caller.remote())
        )

    async def launch_for(self, remote: RemoteLaunch) -> None:
        """Starts a command for a caller on another node, and returns once it runs."""
        self._demand_remote_launch()
        own = {name: value for name, value in os.environ.items() if name in _NODE_VARIABLES}
        named = self._settings.model_dump(include={"node", "node_address"}, exclude_unset=True)
        own |= {f"RANKSNAP_{key.upper()}": value for key, value in named.items()}
        env = {name: value for name, value in remote.launch.env.items() if name not in _NODE_VARIABLES} | own
        ours, theirs = socket.socketpair()
        with ours:
            with theirs:
                launch = remote.launch.replace(env=env, detach=True)
                await self._launch(Run(launch, remote.caller, theirs))
            frame = await asyncio.to_thread(wire.receive, ours)
        if not frame:
            raise Refused("its keeper died")
        answer = notice(frame)
        if answer["kind"] == "error":
            raise Refused(answer["error"])

    def demand_visitor_may(self, groups: Collection[int], saved: Footprint) -> None:
        """A restore that a user asks for runs outside any scheduler, with the rights that the job had."""
        if not self._settings.remote_launch:
            raise Refused(
                f"{self._settings.node} has remote_launch off, so a job comes there only with a token. "
                "Use `ranksnap run --restore` there, or ask an operator."
            )
        if not saved.owner:
            raise Refused(
                "the job is of an earlier release, which did not note its groups, so it comes back only with "
                "a token. Use `ranksnap run --restore`, or ask an operator."
            )
        if lacking := sorted({saved.owner.gid, *saved.owner.groups} - set(groups)):
            raise Refused(
                f"the job ran in group {', '.join(map(str, lacking))}, which you are not in. "
                "Join it, or ask an operator."
            )

    def _demand_remote_launch(self) -> None:
        if not self._settings.remote_launch:
            raise Refused(
                f"{self._settings.node} starts no commands for other nodes: see RANKSNAP_REMOTE_LAUNCH."
            )

    async def _launch(self, run: Run, member: Member | None = None) -> None:
        stay = self._new_stay(run.launch, member or self._new_member(run))
        others = (folder.stay() for folder in JobFolder.running())
        if any(other.node == stay.node and _is_of(other, stay.job, run.caller) for other in others):
            raise Refused(f"job {stay.job} is already running on {stay.node}. Choose another name.")
        folder = JobFolder.of(stay.keeper)
        folder.claim()
        folder.write_stay(stay)
        joined = False
        try:
            with keepers.listen(folder) as listener:
                warning = await self._join(folder)
                stay = folder.stay()
                joined = warning is None
                keepers.spawn(self._orders(stay, listener, warning=warning, **run.orders()))
        except Refused:
            shutil.rmtree(folder.path)
            raise
        finally:
            if folder.path.exists():
                self._start(self._follow(stay, joined=joined))

    def _new_member(self, run: Run) -> Member:
        keeper, periodic = secrets.token_hex(8), run.launch.periodic
        return Member(
            node=run.place(self._settings.node), keeper=keeper, user=run.caller.user, periodic=periodic
        )

    def _new_stay(self, launch: Launch, member: Member) -> Stay:
        program = os.path.basename(launch.argv[0]).encode("latin-1").decode(errors="replace")
        arrival = NewEvent(
            key=f"{member.keeper}/joined",
            job=launch.job,
            time=datetime.now(UTC),
            actor=member.user,
            body=NodeJoined(member=member, size=launch.size, program=program[:255]),
        )
        who = member.model_dump(include={"node", "keeper", "user"})
        return Stay(job=launch.job, size=launch.size, arrival=arrival, index=launch.index, **who)

    async def _join(self, folder: JobFolder) -> str | None:
        """A job starts even when the services are down: it must not depend on what is there to save it."""
        arrival = folder.stay().arrival
        assert arrival
        try:
            joining = self._uplink.report(arrival.replace(may_rename=True))
            folder.rename(await asyncio.wait_for(joining, _JOIN_SECONDS))
        except TimeoutError:
            return (
                f"Temporal at {self._settings.temporal}, the server or PostgreSQL does not answer. "
                "The job starts anyway, and can be checkpointed once they do."
            )
        return None

    async def _follow(self, stay: Stay, *, joined: bool = False) -> None:
        """Reports a stay's beginning and its end. Both may have been reported before."""
        if stay.arrival and not joined:
            await late_join.join(self._uplink, stay, stay.arrival)
            stay = JobFolder.of(stay.keeper).stay()
        try:
            async with keepers.exchange(stay.keeper, Request(verb=WAIT.verb)) as reply:
                await self._report_departure(stay, reply.unwrap(WAIT).departure)
        except keepers.KeeperGone as gone:
            await self._report_departure(stay, gone.departure)

    async def _report_departure(self, stay: Stay, departure: NewEvent | None) -> None:
        departure = departure or departure_event(stay.job, stay.node, stay.keeper, "agent", "lost")
        await self._uplink.report(departure.replace(job=stay.job))  # its keeper may have the name as typed
        folder = JobFolder.of(stay.keeper)
        folder.socket.unlink(missing_ok=True)
        folder.reported.touch()


def _is_of(stay: Stay, job: str, caller: Caller) -> bool:
    return short(stay.job) == job and inherits(caller.user, stay.user, job)


def _link_for_containers() -> None:
    """In a folder that holds nothing else, and stays, so that a mount of it sees the next agent too."""
    (folder := paths.node_dir() / "socket").mkdir(exist_ok=True)
    folder.chmod(0o755)
    (link := folder / paths.agent_socket().name).unlink(missing_ok=True)
    link.hardlink_to(paths.agent_socket())


async def _receive(connection: socket.socket) -> tuple[int, bytes]:
    async with asyncio.timeout(_REQUEST_SECONDS):
        kind, size = wire.HEADER.unpack(await _read(connection, wire.HEADER.size))
        if size > MAX_LAUNCH_BYTES:
            raise BadUsage(f"a request of {size} bytes is over the limit of {MAX_LAUNCH_BYTES}")
        return kind, await _read(connection, size)


async def _read(connection: socket.socket, size: int) -> bytes:
    data = bytearray()
    while len(data) < size:
        if not (piece := await asyncio.get_running_loop().sock_recv(connection, size - len(data))):
            raise ConnectionResetError
        data += piece
    return bytes(data)


def _parse(kind: type[R], data: bytes) -> R:
    try:
        return kind.model_validate_json(data)
    except ValidationError as error:
        first = error.errors()[0]
        raise BadUsage(f"bad request: {'.'.join(map(str, first['loc']))}: {first['msg']}") from None


def _as_of(caller: Caller, launch: Launch) -> Launch:
    if caller.pod:
        identity.demand_own_name(caller.pod, launch.job)
        if launch.pattern and not is_operation_id(launch.pattern.name):  # or it could tell which jobs exist
            identity.demand_own_name(caller.pod, launch.pattern.name)
    return launch.replace(argv=identity.command(caller.pod, launch.argv))


def _read_launch(data: bytes) -> Launch:
    launch = _parse(Launch, data)
    check_name(launch.job, "job name")
    if not 1 <= launch.size <= MAX_NODES:
        raise BadUsage(f"a job has from 1 to {MAX_NODES} nodes")
    if (launch.index or 0) >= launch.size or len(launch.others) not in (0, launch.size - 1):
        raise BadUsage(f"the node index, or the list of nodes, does not fit a job of {launch.size}")
    return launch
