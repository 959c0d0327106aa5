"""The ports of a replica, whose original and other replicas may have the same ones on this node."""

import socket
from collections.abc import Collection, Mapping

from ranksnap.model.errors import Refused
from ranksnap.model.whereabouts import Port, Swap, Whereabouts, both_ways
from ranksnap.node.linux import tcp
from ranksnap.node.network import bpf, ports
from ranksnap.node.network.ports import Reservations

_MOST_LISTED = 16


def choose(
    held: Reservations, bound: set[Port], connected: set[Port], asked: Mapping[int, int], taken: set[Port]
) -> tuple[Swap, ...]:
    """All are known ports. One that is `bound` stays if it is free.

    A connection is restored beside whatever else has its port. Its original may have the very same two
    ends, and would be silenced by the replica's lock. So one that no listener covers always gets a new port.
    """
    in_use = {("tcp", entry.port) for entry in tcp.table() if entry.inode}

    def secure(port: Port) -> bool:
        return port not in in_use and _claim(held, port) and bool(held.reserve(*port))

    chosen = {(protocol, old): new for old, new in asked.items() for protocol in bpf.PROTOCOLS}
    for (protocol, old), new in chosen.items():
        if new != old and (protocol, new) in bound:
            raise Refused(f"--port {old}={new} names a port that the job has too. Choose another than {new}.")
        if (protocol, old) in bound | connected and not secure((protocol, new)):
            raise Refused(f"{protocol.upper()} port {new} is in use. Choose another for --port {old}.")
    swaps = [Swap(protocol=kind, ports=(old, new)) for (kind, old), new in chosen.items() if old != new]
    named = {(protocol, port) for (protocol, old), new in chosen.items() for port in (old, new)}
    busy = [port for port in sorted(bound - named) if not secure(port)]
    drawn = ports.swap_out(held, busy + sorted(connected - bound - named), bound | connected | taken | named)
    for swap in drawn:
        _claim(held, (swap.protocol, swap.ports[1]))
    return (*swaps, *drawn)


def _claim(held: Reservations, port: Port) -> bool:
    """Two reservations of a TCP port do not exclude each other, and replicas are often started together."""
    claim = socket.socket(socket.AF_UNIX)
    try:
        claim.bind(f"\0ranksnap/port/{port[0]}/{port[1]}")
    except OSError:
        claim.close()
        return False
    held.keep(claim)
    return True


def listed(own: Whereabouts, bound: Collection[Port]) -> dict[str, int]:
    """The real port for each known one. Those that the job asked for by number come first."""
    real, drawn = both_ways(own.swaps), set(own.drawn)
    first = sorted(bound, key=lambda port: (port in drawn, port))[:_MOST_LISTED]
    return {f"{n}" if kind == "tcp" else f"{n}/{kind}": real.get((kind, n), n) for kind, n in first}
