"""The agent's side of `run --restore`: holds a caller until a restore's keeper takes it over."""

import asyncio
import socket
import time
from dataclasses import dataclass
from typing import Any

from ranksnap.model import places
from ranksnap.model.errors import Refused, StepError, Unavailable
from ranksnap.model.job import Member
from ranksnap.model.names import short
from ranksnap.model.triggers import Arrival, Choice, Gathering
from ranksnap.node.agent.uplink import Uplink
from ranksnap.node.linux import wire
from ranksnap.node.linux.caller import Caller
from ranksnap.node.state.job_folder import JobFolder
from ranksnap.node.state.keeper_protocol import Launch
from ranksnap.node.state.run_protocol import Waiting

NOT_STARTED = "\nThe job has not started. Its checkpoint is as it was."
_LAG_SECONDS = 8.0
"""How long the ledger may still show a job that has just ended."""


@dataclass(frozen=True)
class Run:
    """A `ranksnap run` that has called the agent."""

    launch: Launch
    caller: Caller
    connection: socket.socket

    def orders(self) -> dict[str, Any]:
        return {"launch": self.launch, "caller": self.caller, "handle": self.connection.fileno()}

    def place(self, node: str) -> str:
        """Callers with networks of their own can share a node, as members of one job."""
        if not self.caller.network or self.launch.size == 1:
            return node
        return places.place(node, self.caller.pod.name if self.caller.pod else f"net-{self.caller.network}")

    def tell(self, note: str | None, *, waiting: bool, early: bool = False) -> None:
        wire.offer_json(self.connection, Waiting(kind="waiting", note=note, waiting=waiting, early=early))


class WaitingRuns:
    def __init__(self, uplink: Uplink) -> None:
        self._uplink = uplink
        self._runs: dict[str, Run] = {}
        """By the id that their keeper will have."""

    def find(self, keeper: str) -> Run | None:
        return self._runs.get(keeper)

    def run_of(self, keeper: str) -> Run:
        if not (run := self._runs.get(keeper)):
            raise StepError("its `ranksnap run` has gone")
        return run

    def hand_over(self, keeper: str) -> None:
        """Until then a signal calls the restore off, even if its keeper has been started."""
        run = self.run_of(keeper)
        del self._runs[keeper]
        asyncio.get_running_loop().remove_reader(run.connection)
        run.tell(None, waiting=False)

    async def resume(self, run: Run, member: Member) -> bool:
        """True once the job has been restored, and False if the command is to start afresh."""
        launch, loop = run.launch, asyncio.get_running_loop()
        node = places.machine_of(member.node)
        rivals = ((o.launch.job, o.caller.uid, o.place(node)) for o in self._runs.values())
        if (launch.job, run.caller.uid, member.node) in rivals:
            raise Refused(f"another `ranksnap run` already waits for job {launch.job} on {member.node}.")
        arrival = Arrival(
            job=launch.job, size=launch.size, member=member, index=launch.index, others=launch.others
        ).replace(pattern=launch.pattern, resumes=launch.resumes)
        work = asyncio.create_task(self._resume(run, arrival))

        def hung_up() -> None:
            loop.remove_reader(run.connection)
            self._runs.pop(member.keeper, None)
            work.cancel()

        self._runs[member.keeper] = run
        loop.add_reader(run.connection, hung_up)
        try:
            await asyncio.wait([work])
        finally:
            hung_up()
        if work.cancelled():
            raise ConnectionResetError
        return work.result()

    async def _resume(self, run: Run, arrival: Arrival) -> bool:
        deadline = time.monotonic() + (run.launch.restore_wait or 0)

        def early(missing: int) -> None:
            if arrival.member.keeper in self._runs:
                run.tell(f"waiting for {missing} more of its {arrival.size} nodes.", waiting=True, early=True)

        while checkpoint := (choice := await self._choose(run, arrival, deadline)).checkpoint:
            taken = f"{checkpoint.created:%Y-%m-%d %H:%M:%S %Z}"
            how = f"starts as a replica of {short(checkpoint.job)}," if choice.replica else "resumes"
            run.tell(f"job {arrival.job} {how} from checkpoint {checkpoint.id} of {taken}.", waiting=True)
            gathering = Gathering(checkpoint=checkpoint, wait_seconds=max(1.0, deadline - time.monotonic()))
            gathering = gathering.replace(replica=choice.replica, job=choice.job or arrival.job)
            gathered = await self._uplink.gather(gathering, arrival, early)
            if arrival.member.keeper in gathered.keepers:
                if (
                    gathered.error
                    and choice.replica
                    and await self._is_outdated(run, arrival, choice, deadline)
                ):
                    continue
                if gathered.error:
                    raise Refused(gathered.error + NOT_STARTED)
                return True
        run.tell(choice.note, waiting=False)
        return False

    async def _is_outdated(self, run: Run, arrival: Arrival, choice: Choice, deadline: float) -> bool:
        """Whether the checkpoint was removed, or replaced, between the choice and the restore."""
        return (
            arrival.member.keeper in self._runs
            and not JobFolder.of(arrival.member.keeper).path.exists()
            and ((await self._choose(run, arrival, deadline)).replica != choice.replica)
        )

    async def _choose(self, run: Run, arrival: Arrival, deadline: float) -> Choice:
        began = settled = time.monotonic()
        told = None
        while True:
            try:
                choice = await self._uplink.choose(arrival)
            except Unavailable as error:
                choice = Choice(obstacle=str(error), busy=True)
            if not choice.obstacle:
                return choice
            now = time.monotonic()
            settled = now if choice.busy else settled
            if not choice.busy and (now >= deadline or now - settled >= _LAG_SECONDS):
                raise Refused(
                    f"{choice.obstacle}. Choose another name, or run `ranksnap kill {arrival.job}` first."
                )
            if now >= deadline:
                raise Refused(f"{choice.obstacle}, and --wait is over. The job has not started.")
            if choice.obstacle != told:
                run.tell(f"{(told := choice.obstacle)}. Waiting.", waiting=True)
            await asyncio.sleep(min(10.0, 0.5 + (now - began) / 10))
