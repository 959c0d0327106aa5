"""The agent's socket, which any user may call: finds out who does, bounds what they send, and serves it."""

import asyncio
import fcntl
import logging
import socket
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TypeVar

from pydantic import ValidationError

from ranksnap import paths
from ranksnap.model.errors import BadUsage, RanksnapError, Refused, Unavailable
from ranksnap.model.names import MAX_NODES, check_name, is_operation_id
from ranksnap.model.os_errors import explained
from ranksnap.model.record import Record
from ranksnap.model.triggers import Subject
from ranksnap.node.agent.agent import Agent
from ranksnap.node.agent.tickets import Tickets
from ranksnap.node.agent.uplink import Uplink
from ranksnap.node.agent.waiting import Run
from ranksnap.node.linux import wire
from ranksnap.node.linux.caller import Caller, identify
from ranksnap.node.pods import identity
from ranksnap.node.state.job_folder import JobFolder
from ranksnap.node.state.keeper_protocol import Launch, RemoteLaunch, Stop, TicketOrder
from ranksnap.node.state.run_protocol import Issued, Started, Stopped
from ranksnap.settings import Settings

log = logging.getLogger(__name__)
R = TypeVar("R", bound=Record)

MAX_LAUNCH_BYTES = 16 << 20
_REQUEST_SECONDS = 10.0
_MOST_READING = 16
_MOST_WAITING = 128


class Door:
    def __init__(self, settings: Settings, uplink: Uplink, agent: Agent) -> None:
        self._settings = settings
        self._uplink = uplink
        self._agent = agent
        self._tickets = Tickets(settings.node, uplink)
        self._requests = Counter[tuple[int, str]]()
        self._visits: set[asyncio.Task[None]] = set()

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
        self._agent.take_over()
        while True:
            try:
                connection, _ = await asyncio.get_running_loop().sock_accept(listener)
                self._visits.add(visit := asyncio.create_task(self._answer(connection)))
                visit.add_done_callback(self._visits.discard)
                await asyncio.sleep(0)  # so that a flood is refused as it comes
            except OSError as error:
                log.warning("cannot accept a connection: %s", error)
                await asyncio.sleep(1)

    async def _answer(self, connection: socket.socket) -> None:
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
        else:
            await self._agent.take(run)

    async def _ticket(self, order: TicketOrder, caller: Caller) -> Issued:
        api = self._settings.api if "api" in self._settings.model_fields_set else None
        return Issued(secret=await self._tickets.secret_for(caller, order.refused), api=api)

    async def _stop(self, stop: Stop, caller: Caller) -> None:
        check_name(stop.job, "job name")
        folder = JobFolder.of(stop.keeper)
        try:
            stay = folder.stay()
        except FileNotFoundError:
            stay = None
        if not (stay and stay.is_of(stop.job, caller.user)):
            raise Refused(f"you have no job {stop.job} running on {self._settings.node}.")
        if not folder.departure():
            await self._uplink.stop(Subject(job=stay.job, keeper=stay.keeper), stay.user)

    async def _pass_on(self, launch: Launch, caller: Caller) -> None:
        """Only a job can spread to another node, and only as itself."""
        stays = (folder.stay() for folder in JobFolder.running())
        if not any(stay.is_of(launch.job, caller.user) for stay in stays):
            raise Refused(f"you have no job {launch.job} running on {self._settings.node}.")
        await self._uplink.forward(
            check_name(launch.node or "", "node name"), RemoteLaunch(launch=launch, caller=caller.remote())
        )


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
