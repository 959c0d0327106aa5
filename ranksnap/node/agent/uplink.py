"""What an agent asks of the rest of the system. It has no way to the database of its own."""

from collections.abc import Callable
from typing import Protocol

from ranksnap.model.access import Visitor
from ranksnap.model.events import NewEvent
from ranksnap.model.triggers import Arrival, Choice, Gathered, Gathering, Subject
from ranksnap.node.state.keeper_protocol import RemoteLaunch


class Uplink(Protocol):
    async def report(self, event: NewEvent) -> str | None:
        """Returns once the event is in the ledger, however long that takes. A bad join is `Refused`.

        A join that was recorded under another name gives that name.
        """

    async def vouch(self, visitor: Visitor, digest: str) -> None:
        """Makes the secret with that digest the visitor's ticket."""

    async def forward(self, node: str, remote: RemoteLaunch) -> None:
        """Has another node's agent start a command."""

    async def choose(self, arrival: Arrival) -> Choice:
        """Raises `Unavailable` within seconds if a service is away."""

    async def gather(self, gathering: Gathering, arrival: Arrival, early: Callable[[int], None]) -> Gathered:
        """Returns once the restore is over. `early` is told how many nodes have yet to come, if any."""

    async def stop(self, subject: Subject, user: str) -> None:
        """Returns once the job has been checkpointed and stopped."""
