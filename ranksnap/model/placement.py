"""Where each node's image goes in a restore, and what that does to the job's addresses."""

from collections.abc import Collection, Mapping, Sequence
from ipaddress import ip_address

from ranksnap.model.errors import Refused
from ranksnap.model.host import Footprint, Host, TcpSocket
from ranksnap.model.places import machine_of, part_of, place


def choose_targets(nodes: Sequence[str], node_map: Mapping[str, str]) -> dict[str, str]:
    """The target of each of the job's nodes. One that the map leaves out stays where it is.

    A machine's name in the map stands for all of the job's pods on it.
    """
    known = {*nodes, *map(machine_of, nodes)}
    if unknown := [node for node in node_map if node not in known]:
        raise Refused(f"--map names {', '.join(unknown)}, but the job's nodes are {', '.join(nodes)}.")
    sources: dict[str, str] = {}
    for node in nodes:
        machine = machine_of(node)
        target = node_map.get(node) or place(node_map.get(machine, machine), part_of(node))
        if target in sources:
            raise Refused(
                f"--map puts both {sources[target]} and {node} on {target}. Give each its own node."
            )
        sources[target] = node
    return {node: target for target, node in sources.items()}


def pair_nodes(saved: Mapping[str, int | None], targets: Mapping[str, int | None]) -> dict[str, str]:
    """A target for each saved node. Both come with their places in the job, where those are known.

    Places are matched first, then names, and what is left goes in order.
    """
    at: dict[int, str] = {}
    for target, index in targets.items():
        if index is not None and at.setdefault(index, target) != target:
            raise Refused(f"{at[index]} and {target} both have the node index {index}. Give each its own.")
    pairs = {node: at.pop(index) for node, index in saved.items() if index is not None and index in at}
    free = set(targets) - set(pairs.values())
    pairs |= {node: node for node in saved if node not in pairs and node in free}
    rest = zip(sorted(set(saved) - set(pairs)), sorted(free - set(pairs.values())), strict=True)
    return pairs | dict(rest)


def move_addresses(old: Host, new: Host) -> dict[str, str]:
    """Pairs each of the old host's addresses with one of the new host's.

    An address that both have stays. Others go by interface name and family, which keeps a fabric's
    connections on that fabric, and otherwise to the address at which the new host is reached.
    """
    here = {address.ip for address in new.addresses}
    moves = {}
    for address in old.addresses:
        version = ip_address(address.ip).version
        alike = [a.ip for a in new.addresses if a.interface == address.interface]
        candidates = [new.address, *alike] if address.ip == old.address else [*alike, new.address]
        match = next((ip for ip in candidates if ip_address(ip).version == version), None)
        if match and address.ip not in here:
            moves[address.ip] = match
    return moves


def cut_short(footprint: Footprint, closing: Collection[TcpSocket]) -> list[TcpSocket]:
    """The node's connections whose sender had closed, with data that had not yet arrived and is not saved."""
    senders = {(s.peer, s.local) for s in closing}
    return [s for s in footprint.sockets if (s.local, s.peer) in senders and not s.peer_closed]


def outside_connections(footprints: Sequence[Footprint]) -> list[tuple[TcpSocket, ...]]:
    """For each node, the connections whose other end was not saved, which a restore must close."""
    everywhere = {(s.local, s.peer) for footprint in footprints for s in footprint.sockets}
    listeners = {
        (ip, s.local.port)
        for footprint in footprints
        for s in footprint.sockets
        if s.peer is None
        for ip in (s.local.ip, *(address.ip for address in footprint.host.addresses))
    }

    def outside(footprint: Footprint) -> tuple[TcpSocket, ...]:
        own = {(s.local, s.peer) for s in footprint.sockets}
        ports = {s.local.port for s in footprint.sockets if s.peer is None}
        found = []
        for s in footprint.sockets:
            if s.peer is None:
                continue
            loopback = ip_address(s.peer.ip).is_loopback
            if s.connecting:
                inside = s.peer.port in ports if loopback else (s.peer.ip, s.peer.port) in listeners
            else:
                inside = (s.peer, s.local) in (own if loopback else everywhere)
            if not inside and not s.peer_closed:
                found.append(s)
        return tuple(found)

    return [outside(footprint) for footprint in footprints]
