"""The keeper's hold on its job's addresses and ports."""

import os
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from ipaddress import ip_address
from pathlib import Path
from typing import NamedTuple

from ranksnap.model.errors import StepError
from ranksnap.model.relocation import View
from ranksnap.model.whereabouts import Binding, NetworkUse, Port, Whereabouts, both_ways
from ranksnap.node.linux import processes, tcp
from ranksnap.node.linux.caller import Caller
from ranksnap.node.network import bpf, listeners, perch, ports, replica_ports, translation
from ranksnap.node.ranks.control import Channel


class AddressesMemo(NamedTuple):
    whereabouts: Whereabouts = Whereabouts()
    held: tuple[int, ...] = ()
    """The descriptors of the programs' links, and of the ports that are kept from the job."""
    seat: perch.Perch | None = None

    @property
    def descriptors(self) -> set[int]:
        return {*self.held, *([self.seat.fd] if self.seat else ())}


class Addresses:
    def __init__(self, tools: Path, init: int, control: Path, memo: AddressesMemo | None) -> None:
        self._tools = tools
        self._init = init
        self._channel = Channel(control, "addresses")
        self._for_criu: int | None = None
        self.memo = memo or AddressesMemo()

    @property
    def _namespace(self) -> int:
        return os.stat(f"/proc/{self._init}/ns/pid").st_ino

    def survey(
        self, pids: Sequence[int], kin: Sequence[int] = (), *, own_network: bool = False
    ) -> NetworkUse:
        """What else listens in a pod does not stay at its address: the next pod has its own.

        `kin` are the processes of the job's original and replicas, which must never pass for services.
        """
        others = [] if own_network else listeners.of_others([*pids, *kin])
        services = {(other.protocol, other.port) for other in others if not ip_address(other.ip).is_loopback}
        numbered = None
        with suppress(StepError):  # a target is then asked for every port that the job listens on
            numbered = self._numbered() if any(map(processes.socket_inodes, pids)) else ()
        return NetworkUse(
            whereabouts=self.memo.whereabouts, numbered=numbered, services=tuple(sorted(services))
        )

    def _numbered(self) -> tuple[Binding, ...]:
        with bpf.loaded(self._tools, "numbered", self._namespace, {}) as programs:
            listing = sorted(set(bpf.ENDPOINT.iter_unpack(programs.iterate())))
        own, protocols = self.memo.whereabouts, {number: name for name, number in bpf.PROTOCOLS.items()}
        swaps, drawn = both_ways(own.swaps), set(own.drawn)
        found = (
            Binding(protocol=protocols[n], ip=bpf.unpacked(ip), port=swaps.get((protocols[n], port), port))
            for ip, n, port in listing
        )
        return tuple(binding for binding in found if (binding.protocol, binding.port) not in drawn)

    def settle(
        self,
        own: Whereabouts,
        saved: NetworkUse,
        bound: Collection[Port],
        asked: Mapping[int, int] | None = None,
        connected: Collection[int] = (),
    ) -> Whereabouts:
        """Gives each port that the job had `bound` its place on this node, and keeps it free for CRIU.

        A replica comes with the ports that were `asked` for it, and with those of its TCP connections.
        """
        last = both_ways(saved.whereabouts.swaps)
        known = {(protocol, last.get((protocol, port), port)) for protocol, port in bound}
        numbered = known if saved.numbered is None else {(b.protocol, b.port) for b in saved.numbered}
        # Where a service has one of the job's ports, the job's own claim to the address is the older one.
        addresses = (
            a.replace(services=tuple(p for p in a.services if p not in known)) for a in own.addresses
        )
        own = own.replace(addresses=tuple(addresses), drawn=tuple(sorted(known - numbered)))
        for_life, for_criu, taken = ports.Reservations(), ports.Reservations(), translation.taken(own)
        for port in ports.drawable(taken):
            for_life.withhold(*port, own.shown())
        if asked is None:
            busy = [port for port in own.drawn if not for_criu.reserve(*port)]
            if busy and not own.is_translated:
                busy = _not_just_lingering(busy)
            own = own.replace(swaps=ports.swap_out(for_criu, busy, known | taken))
        else:
            ends: set[Port] = {("tcp", last.get(("tcp", port), port)) for port in connected}
            own = own.replace(swaps=replica_ports.choose(for_criu, known, ends, asked, taken))
        self._for_criu = for_criu.seal()
        self.memo = AddressesMemo(own, (for_life.seal(),))
        return own

    def listed(self, saved: NetworkUse | None, bound: Collection[Port]) -> dict[str, int]:
        """For `Member.ports`, once the job has settled."""
        last = both_ways(saved.whereabouts.swaps if saved else ())
        known = {(protocol, last.get((protocol, port), port)) for protocol, port in bound}
        return replica_ports.listed(self.memo.whereabouts, known)

    @contextmanager
    def restoring(self, view: View | None, caller: Caller) -> Iterator[Caller]:
        """CRIU runs meanwhile, with real addresses, in the cgroups of the caller that this gives."""
        if view and view.is_translated:
            self.memo = self.memo._replace(seat=(seat := perch.find(caller.cgroups)))
            with translation.programs(self._tools, self._namespace, view) as programs:
                yield caller.replace(cgroups=tuple(dict.fromkeys((*caller.cgroups, str(seat.folder)))))
                self.memo = self.memo._replace(held=(*self.memo.held, *programs.attach(seat.fd)))
            self._channel.write("table", "".join(translation.lines(view)).encode())
        else:
            yield caller
            if self._channel.read("table"):
                self._channel.write("table", b"")
        if self._for_criu is not None:
            os.close(self._for_criu)
            self._for_criu = None

    def close(self) -> None:
        """Once the job's processes are gone. A keeper lingers, and its ports may be wanted at once."""
        for fd in (*self.memo.held, *([] if self._for_criu is None else [self._for_criu])):
            os.close(fd)
        if self.memo.seat:
            self.memo.seat.leave()
        self.memo, self._for_criu = AddressesMemo(), None


def _not_just_lingering(busy: Sequence[Port]) -> list[Port]:
    """On its own node, a job waits for the ended connections of its last copy, and keeps their port."""
    entries = list(tcp.table())
    lingering = {e.port for e in entries if not e.inode} - {e.port for e in entries if e.inode}
    return [(protocol, port) for protocol, port in busy if protocol != "tcp" or port not in lingering]
