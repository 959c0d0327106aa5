"""What a restore does to a job's whereabouts, and to the endpoints in its images."""

from collections import Counter
from collections.abc import Iterator, Sequence
from ipaddress import ip_address

from ranksnap.model.host import Endpoint, Footprint, Host
from ranksnap.model.placement import move_addresses, outside_connections
from ranksnap.model.whereabouts import (
    HostNames,
    KnownAddress,
    NetworkUse,
    Port,
    Protocol,
    Relocation,
    Whereabouts,
    both_ways,
)


def relocate(footprints: Sequence[Footprint], targets: Sequence[Host]) -> list[Relocation]:
    """The targets have yet to choose the ports, so there are no swaps in the result."""
    uses = [footprint.network or NetworkUse() for footprint in footprints]
    hosts = [footprint.host for footprint in footprints]
    before = _with_names(_with_addresses([use.whereabouts for use in uses], hosts), hosts)
    services = _services(footprints)
    moves = [move_addresses(old, new) for old, new in zip(hosts, targets, strict=True)]

    def moved(address: KnownAddress, own: dict[str, str]) -> KnownAddress:
        real = own.get(address.real, address.real)
        left = () if real == address.ip else services.get(address.ip, address.services)
        return KnownAddress(ip=address.ip, real=real, services=left)

    after = [
        Whereabouts(addresses=tuple(moved(address, own) for address in last.addresses), names=last.names)
        for last, own in zip(before, moves, strict=True)
    ]
    return [
        Relocation(
            whereabouts=now,
            moves={address.ip: address.ip for address in host.addresses} | own,
            last_swaps=last.swaps,
        )
        for now, last, host, own in zip(_with_addresses(after, targets), before, hosts, moves, strict=True)
    ]


def _with_addresses(members: Sequence[Whereabouts], hosts: Sequence[Host]) -> list[Whereabouts]:
    """Each member comes to own those of its host's addresses that none has owned before."""
    owned = {address.ip for member in members for address in member.addresses}

    def unowned(host: Host) -> Iterator[KnownAddress]:
        ips = sorted(dict.fromkeys(a.ip for a in host.addresses), key=lambda ip: ip != host.address)
        return (KnownAddress(ip=ip, real=ip) for ip in ips if ip not in owned)

    return [m.replace(addresses=(*m.addresses, *unowned(h))) for m, h in zip(members, hosts, strict=True)]


def _with_names(members: Sequence[Whereabouts], hosts: Sequence[Host]) -> list[Whereabouts]:
    owned = {name for member in members for line in member.names for name in line.names}

    def unowned(member: Whereabouts, host: Host) -> Iterator[HostNames]:
        own, shown = {address.ip for address in member.addresses}, member.shown()
        for line in host.names:
            if names := tuple(name for name in line.names if name not in owned):
                # A new host can have an address that stands for another member.
                borrowed = line.ip not in own and line.ip in shown
                yield HostNames(ip=shown[line.ip].ip if borrowed else line.ip, names=names)

    return [m.replace(names=(*m.names, *unowned(m, h))) for m, h in zip(members, hosts, strict=True)]


def _services(footprints: Sequence[Footprint]) -> dict[str, tuple[Port, ...]]:
    """By address. A port that a firewall forwards has no listener, and shows only while it is in use."""
    found: dict[str, set[Port]] = {}
    for footprint in (footprint for footprint in footprints if not footprint.own_network):
        for address in footprint.host.addresses:
            found.setdefault(address.ip, set()).update(
                footprint.network.services if footprint.network else ()
            )
    for footprint, outside in zip(footprints, outside_connections(footprints), strict=True):
        listening = {s.local.port for s in footprint.sockets if s.peer is None}
        for s in outside:
            if s.peer and s.peer.ip in found and s.local.port not in listening:
                found[s.peer.ip].add(("tcp", s.peer.port))
    return {ip: tuple(sorted(ports)) for ip, ports in found.items()}


class View:
    """All of the job's nodes, as one of them sees them. That one is `members[0]`."""

    def __init__(self, relocations: Sequence[Relocation], position: int) -> None:
        self._relocations = [relocations[position], *relocations[:position], *relocations[position + 1 :]]
        self.members = [relocation.whereabouts for relocation in self._relocations]
        self._last_at = _owners([list(relocation.moves) for relocation in self._relocations])
        self._ports = [(both_ways(r.last_swaps), both_ways(r.whereabouts.swaps)) for r in self._relocations]
        self.services = {(a.ip, port) for m in self.members for a in m.addresses for port in a.services}

    @property
    def is_translated(self) -> bool:
        return any(member.is_translated for member in self.members)

    def known(self) -> Iterator[tuple[int, KnownAddress]]:
        """Each address with the number of its member."""
        owners = _owners([[address.ip for address in member.addresses] for member in self.members])
        for number, member in enumerate(self.members):
            yield from ((number, address) for address in member.addresses if owners.get(address.ip) == number)

    def names(self) -> Iterator[HostNames]:
        """A node often has its own name at a loopback address, which is no use to the others."""
        own, *others = self.members
        yield from own.names
        seen = Counter(name for member in self.members for name in _names_of(member))
        for member in others:
            reachable = {name for line in member.names if not _is_loopback(line.ip) for name in line.names}
            for line in member.names:
                names = [name for name in line.names if seen[name] == 1]
                if not _is_loopback(line.ip):
                    yield from _line(line.ip, names)
                elif member.addresses:
                    yield from _line(member.addresses[0].ip, [n for n in names if n not in reachable])

    def carry(self, protocol: Protocol, end: Endpoint, *, remote: bool) -> Endpoint:
        """Where an end of a saved socket is to be. Both are real."""
        ip = ip_address(end.ip)
        number = 0 if ip.is_loopback or ip.is_unspecified else self._last_at.get(end.ip)
        # A TCP connection that is still open leads to the job: the others have been closed.
        if number is None or (remote and protocol == "udp" and (end.ip, ("udp", end.port)) in self.services):
            return end
        port = end.port
        for swaps in self._ports[number]:
            port = swaps.get((protocol, port), port)
        return Endpoint(ip=self._relocations[number].moves.get(end.ip, end.ip), port=port)


def _owners(addresses: Sequence[Sequence[str]]) -> dict[str, int]:
    """Several nodes can have one address, on a local bridge. It then means only a node's own."""
    counts = Counter(ip for own in addresses for ip in own)
    return {ip: n for n, own in enumerate(addresses) for ip in own if n == 0 or counts[ip] == 1}


def _names_of(member: Whereabouts) -> set[str]:
    return {name for line in member.names for name in line.names}


def _line(ip: str, names: Sequence[str]) -> Iterator[HostNames]:
    if names:
        yield HostNames(ip=ip, names=tuple(names))


def _is_loopback(ip: str) -> bool:
    return ip_address(ip).is_loopback
