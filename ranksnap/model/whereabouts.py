"""The names, addresses and ports by which a job knows each of its nodes, and where they lead now.

A moved job goes on seeing the *known* addresses and ports, which are translated to the *real* ones.
An address belongs to the first of the job's nodes that had it, for as long as the job lives.
"""

from typing import Literal

from ranksnap.model.record import Record

Protocol = Literal["tcp", "udp"]
Port = tuple[Protocol, int]


class KnownAddress(Record):
    ip: str
    real: str
    services: tuple[Port, ...] = ()
    """What listened at `ip` itself when the job was last there, and is still reached there."""


class HostNames(Record):
    """A line of /etc/hosts."""

    ip: str
    names: tuple[str, ...]


class Swap(Record):
    """Two ports that have changed places: what the job knows as either one is really the other."""

    protocol: Protocol
    ports: tuple[int, int]


class Whereabouts(Record):
    """Of one of the job's nodes."""

    addresses: tuple[KnownAddress, ...] = ()
    """The first that leads to a real address is the one that the job is shown for it."""
    names: tuple[HostNames, ...] = ()
    swaps: tuple[Swap, ...] = ()
    drawn: tuple[Port, ...] = ()
    """Known ports that the kernel chose. It has forgotten that, since the restore bound them by number."""

    @property
    def is_translated(self) -> bool:
        return bool(self.swaps) or any(address.ip != address.real for address in self.addresses)

    def shown(self) -> dict[str, KnownAddress]:
        """By real address."""
        return {address.real: address for address in reversed(self.addresses)}


def both_ways(swaps: tuple[Swap, ...]) -> dict[Port, int]:
    return {(swap.protocol, a): b for swap in swaps for a, b in (swap.ports, swap.ports[::-1])}


class Binding(Record):
    protocol: Protocol
    ip: str
    port: int


class NetworkUse(Record):
    whereabouts: Whereabouts = Whereabouts()
    """Empty until the job is first restored."""
    numbered: tuple[Binding, ...] | None = None
    """The known ports that the job asked for by number, at real addresses. None if the node cannot tell."""
    services: tuple[Port, ...] = ()
    """What else listens on the node."""


class Relocation(Record):
    """What a restore does to one of the job's nodes."""

    whereabouts: Whereabouts
    moves: dict[str, str]
    """Each of its last real addresses, and the new one."""
    last_swaps: tuple[Swap, ...] = ()
