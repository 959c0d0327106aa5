"""The node's side of the agent: starts jobs under their keepers, and reports their coming and going."""

import asyncio
import os
import secrets
import shutil
import socket
from collections.abc import Collection, Coroutine
from datetime import UTC, datetime
from typing import Any

from ranksnap.model.attempt import Attempt
from ranksnap.model.errors import RanksnapError, Refused
from ranksnap.model.events import NewEvent, NodeJoined
from ranksnap.model.host import Footprint
from ranksnap.model.job import Member
from ranksnap.model.steps import Placement
from ranksnap.model.warm import WarmAsk
from ranksnap.node.agent import keepers, late_join, warm_start
from ranksnap.node.agent.uplink import Uplink
from ranksnap.node.agent.waiting import NOT_STARTED, Run, WaitingRuns
from ranksnap.node.linux import wire
from ranksnap.node.state.job_folder import JobFolder, Stay, departure_event
from ranksnap.node.state.keeper_protocol import WAIT, Launch, Orders, RemoteLaunch, Request
from ranksnap.node.state.run_protocol import notice
from ranksnap.settings import Settings

_JOIN_SECONDS = 10.0
_COLD_TRIES = 10
_LONGEST_FAILURE = 1000
_NODE_VARIABLES = ("RANKSNAP_NODE", "RANKSNAP_NODE_ADDRESS", "RANKSNAP_NODE_DIR", "HOSTNAME")


class Agent:
    def __init__(self, settings: Settings, uplink: Uplink) -> None:
        self._settings = settings
        self._uplink = uplink
        self.waiting = WaitingRuns(uplink)
        self._tasks: set[asyncio.Task[None]] = set()

    def take_over(self) -> None:
        """Follows the jobs that an earlier agent has left."""
        keepers.prepare()
        for folder in JobFolder.unreported():
            self._start(self._follow(folder.stay()))

    async def take(self, run: Run) -> None:
        """Starts its command, or restores its job."""
        if run.launch.warm:
            await self._start_warm(run, run.launch.warm)
        elif not (run.launch.restore_wait and await self.waiting.resume(run, self._new_member(run))):
            await self._launch(run)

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
        if any(other.node == stay.node and other.is_of(stay.job, run.caller.user) for other in others):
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
