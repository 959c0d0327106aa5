"""The node's side of the agent: takes jobs from `ranksnap run`, and reports their coming and going."""

import asyncio
import fcntl
import logging
import os
import secrets
import shutil
import socket
from collections import Counter
from collections.abc import Awaitable, Callable, Coroutine, Iterator
from contextlib import contextmanager, suppress
from datetime import UTC, datetime
from typing import Any

from pydantic import ValidationError

from ranksnap import paths
from ranksnap.model.errors import BadUsage, RanksnapError, Refused
from ranksnap.model.events import NewEvent, NodeJoined
from ranksnap.model.job import Member
from ranksnap.model.names import MAX_NODES, check_name
from ranksnap.model.steps import Attempt, Presence
from ranksnap.node import keepers, wire
from ranksnap.node.caller import Caller, identify
from ranksnap.node.job_folder import JobFolder, Stay, departure_event
from ranksnap.node.keeper_protocol import Launch, Orders, RemoteLaunch, Request
from ranksnap.settings import Settings

log = logging.getLogger(__name__)

MAX_LAUNCH_BYTES = 16 << 20
_REQUEST_SECONDS = 10.0
_MOST_READING = 16
_JOIN_SECONDS = 10.0
_NODE_VARIABLES = ("RANKSNAP_NODE", "RANKSNAP_NODE_ADDRESS", "RANKSNAP_NODE_DIR", "HOSTNAME")

Report = Callable[[NewEvent], Awaitable[None]]
"""Returns once the event is in the ledger, however long that takes. Raises `Refused` for a bad join."""
Forward = Callable[[str, RemoteLaunch], Awaitable[None]]
"""Has another node's agent start a command."""


class Agent:
    def __init__(self, settings: Settings, report: Report, forward: Forward) -> None:
        self._settings = settings
        self._report = report
        self._forward = forward
        self._reading = Counter[int]()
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

    def expect_restore(self, stay: Stay, attempt: Attempt) -> None:
        """Starts the keeper for a restore, unless that was done, or called off, before."""
        folder = JobFolder.of(stay.keeper)
        if folder.claim():
            folder.write_stay(stay)
            with keepers.listen(folder) as listener:
                keepers.spawn(self._orders(stay, listener, restore=attempt))
            self._start(self._follow(stay))

    def _orders(self, stay: Stay, listener: socket.socket, **more: Any) -> Orders:
        # Shorter than a step's deadline, so that the keeper can still say which rank was late.
        seconds = self._settings.step_seconds * 0.6
        return Orders(stay=stay, listener=listener.fileno(), gpu_call_seconds=seconds, **more)

    def _start(self, work: Coroutine[Any, Any, None]) -> None:
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)

    async def _take_job(self, connection: socket.socket) -> None:
        with connection:
            try:
                caller = identify(connection)
                launch = _read_launch(await self._receive(connection, caller.uid))
                if launch.node in (None, self._settings.node):
                    await self._launch(launch, caller, connection)
                else:
                    await self._pass_on(launch, caller)
                    wire.send_json(connection, {"warning": None})
            except (RanksnapError, OSError, ValueError) as error:
                with suppress(OSError):
                    wire.send_json(connection, {"error": str(error)})

    async def _receive(self, connection: socket.socket, uid: int) -> bytes:
        """Any user may connect, so none may hold many connections, or one for long."""
        if self._reading[uid] >= _MOST_READING:
            raise Refused("you have too many unfinished requests to the agent.")
        self._reading[uid] += 1
        try:
            async with asyncio.timeout(_REQUEST_SECONDS):
                _, size = wire.HEADER.unpack(await _read(connection, wire.HEADER.size))
                if size > MAX_LAUNCH_BYTES:
                    raise BadUsage(f"a request of {size} bytes is over the limit of {MAX_LAUNCH_BYTES}")
                return await _read(connection, size)
        finally:
            self._reading[uid] -= 1

    async def _pass_on(self, launch: Launch, caller: Caller) -> None:
        """Only a job can spread to another node, and only as itself."""
        stays = (folder.stay() for folder in JobFolder.running())
        if not any((stay.job, stay.user) == (launch.job, caller.user) for stay in stays):
            raise Refused(f"you have no job {launch.job} running on {self._settings.node}.")
        await self._forward(
            check_name(launch.node or "", "node name"), RemoteLaunch(launch=launch, caller=caller.remote())
        )

    async def launch_for(self, remote: RemoteLaunch) -> None:
        """Starts a command for a caller on another node, and returns once it runs."""
        if not self._settings.remote_launch:
            raise Refused(
                f"{self._settings.node} starts no commands for other nodes: see RANKSNAP_REMOTE_LAUNCH."
            )
        own = {name: value for name, value in os.environ.items() if name in _NODE_VARIABLES}
        env = {name: value for name, value in remote.launch.env.items() if name not in _NODE_VARIABLES} | own
        ours, theirs = socket.socketpair()
        with ours:
            with theirs:
                launch = remote.launch.model_copy(update={"env": env, "detach": True})
                await self._launch(launch, remote.caller, theirs)
            frame = await asyncio.to_thread(wire.receive, ours)
        if error := frame.json().get("error") if frame else "its keeper died":
            raise Refused(error)

    async def _launch(self, launch: Launch, caller: Caller, connection: socket.socket) -> None:
        stay = self._new_stay(launch, caller)
        assert stay.arrival
        if any(folder.stay().job == stay.job for folder in JobFolder.running()):
            raise Refused(f"job {stay.job} is already running on {stay.node}. Choose another name.")
        folder = JobFolder.of(stay.keeper)
        folder.claim()
        folder.write_stay(stay)
        joined = False
        try:
            with keepers.listen(folder) as listener:
                warning = await self._join(stay.arrival)
                joined = warning is None
                details = {
                    "launch": launch,
                    "caller": caller,
                    "handle": connection.fileno(),
                    "warning": warning,
                }
                keepers.spawn(self._orders(stay, listener, **details))
        except Refused:
            shutil.rmtree(folder.path)
            raise
        finally:
            if folder.path.exists():
                self._start(self._follow(stay, joined=joined))

    def _new_stay(self, launch: Launch, caller: Caller) -> Stay:
        member = Member(node=self._settings.node, keeper=secrets.token_hex(8), user=caller.user)
        program = os.path.basename(launch.argv[0]).encode("latin-1").decode(errors="replace")
        arrival = NewEvent(
            key=f"{member.keeper}/joined",
            job=launch.job,
            time=datetime.now(UTC),
            actor=member.user,
            body=NodeJoined(member=member, size=launch.size, program=program[:255]),
        )
        return Stay(
            job=launch.job,
            node=member.node,
            keeper=member.keeper,
            user=member.user,
            size=launch.size,
            arrival=arrival,
        )

    async def _join(self, arrival: NewEvent) -> str | None:
        """A job starts even when the services are down: it must not depend on what is there to save it."""
        try:
            await asyncio.wait_for(self._report(arrival), _JOIN_SECONDS)
        except TimeoutError:
            return (
                f"Temporal at {self._settings.temporal}, the server or PostgreSQL does not answer. "
                "The job starts anyway, and can be checkpointed once they do."
            )
        return None

    async def _follow(self, stay: Stay, *, joined: bool = False) -> None:
        """Reports a stay's beginning and its end. Both may have been reported before."""
        if stay.arrival and not joined:
            try:
                await self._report(stay.arrival)
            except Refused as error:
                log.warning("job %s runs, but cannot be checkpointed: %s", stay.job, error)
        try:
            async with keepers.exchange(stay.keeper, Request(verb="wait")) as reply:
                await self._report_departure(stay, Presence.model_validate(reply.unwrap()).departure)
        except keepers.KeeperGone as gone:
            await self._report_departure(stay, gone.departure)

    async def _report_departure(self, stay: Stay, departure: NewEvent | None) -> None:
        await self._report(departure or departure_event(stay.job, stay.node, stay.keeper, "agent", "lost"))
        folder = JobFolder.of(stay.keeper)
        folder.socket.unlink(missing_ok=True)
        folder.reported.touch()


async def _read(connection: socket.socket, size: int) -> bytes:
    data = bytearray()
    while len(data) < size:
        if not (piece := await asyncio.get_running_loop().sock_recv(connection, size - len(data))):
            raise ConnectionResetError
        data += piece
    return bytes(data)


def _read_launch(data: bytes) -> Launch:
    try:
        launch = Launch.model_validate_json(data)
    except ValidationError as error:
        first = error.errors()[0]
        raise BadUsage(f"bad request: {'.'.join(map(str, first['loc']))}: {first['msg']}") from None
    check_name(launch.job, "job name")
    if not 1 <= launch.size <= MAX_NODES:
        raise BadUsage(f"a job has from 1 to {MAX_NODES} nodes")
    return launch
