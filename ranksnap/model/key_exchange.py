"""Exchanging RDMA keys after their operation has ended. `workflows/key_exchange.py` has the rounds."""

from ranksnap.model.rdma import IdTable
from ranksnap.model.record import Record
from ranksnap.model.steps import Attempt, Done


class KeyExchange(Record):
    attempt: Attempt
    """It gives the limits, and names the operation. Its fence plays no part."""
    keepers: dict[str, str]


class KeyRound(Record):
    """With neither field, a node only says how it stands."""

    marks: tuple[str, ...] = ()
    """Every node's, from the first round. Asks for the node's table."""
    tables: tuple[IdTable, ...] = ()
    """Every node's, from the second round, for the ranks to load."""


class KeyStanding(Done):
    mark: str | None = None
    """It changes whenever an operation drains the node. None if the job has left the node."""
    waiting: bool = False
    """Whether the node's ranks hold their sends until they are given the tables."""
    table: IdTable | None = None
