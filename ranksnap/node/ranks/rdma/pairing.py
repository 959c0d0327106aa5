"""Chooses which of a node's devices stands in for each of those that a job knows."""

import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from operator import attrgetter

from ranksnap.model.rdma import RdmaNeed
from ranksnap.node.ranks.rdma.devices import FULL_MEMBER, Device, Granted, scan

Needs = Mapping[str, Collection[RdmaNeed]]
"""For each device that the job has open, by the job's name for it."""


def ports_of(device: Device) -> set[RdmaNeed]:
    return {
        RdmaNeed(kind="port", port=port.number, value=port.link_layer) for port in device.ports if port.active
    }


def _offers(device: Device) -> set[RdmaNeed]:
    found = ports_of(device)
    for port in device.ports:
        found |= {gid.need(port.number) for gid in port.gids}
        # A full member of a partition can do all that a limited one can.
        keys = {key for own in port.partitions.values() for key in (own, own & ~FULL_MEMBER)}
        found |= {RdmaNeed.partition(port.number, key) for key in keys}
    return found


def _place(device: Device) -> tuple[str, str]:
    return device.slot, re.sub(r"\d+", lambda number: number[0].zfill(8), device.name)


def pair(virtual: Sequence[Device], real: Sequence[Device], needs: Needs) -> dict[str, Device]:
    """The same card, then the same PCI slot, which keeps it near its GPU, then the same name, then in order.

    A device with no counterpart is left out, and that is one which the job has open only if it must be.
    """
    offers = {new.name: _offers(new) for new in sorted(real, key=_place)}
    fitting = {
        old.name: [name for name in offers if {*ports_of(old), *needs.get(old.name, ())} <= offers[name]]
        for old in virtual
    }
    owners: dict[str, str] = {}

    def take(old: Device, names: Sequence[str]) -> None:
        free = [name for name in fitting[old.name] if name in names and name not in owners]
        if free and old.name not in owners.values():
            owners[free[0]] = old.name

    for key in map(attrgetter, ("guid", "slot", "name")):
        for old in (old for old in virtual if key(old) and [*map(key, virtual)].count(key(old)) == 1):
            take(old, [new.name for new in real if key(new) == key(old)])
    # Devices that were up choose first: one that was down fits anything.
    for old in sorted(virtual, key=lambda device: (not ports_of(device), _place(device))):
        take(old, list(offers))
    _serve({name: fitting[name] for name in needs if name in fitting}, owners)
    return {owners[new.name]: new for new in real if new.name in owners}


def _serve(fitting: Mapping[str, Sequence[str]], owners: dict[str, str]) -> list[str]:
    """Finds a device for each of these, if need be by moving others. Returns those that get none."""

    def find(name: str, tried: set[str]) -> bool:
        for new in sorted(fitting[name], key=lambda new: (owners.get(new) in fitting, new in owners)):
            if new not in tried:
                tried.add(new)
                if owners.get(new) not in fitting or find(owners[new], tried):
                    owners[new] = name
                    return True
        return False

    return [name for name in fitting if name not in owners.values() and not find(name, set())]


def shortfalls(needs: Needs, node: str, granted: Granted = list) -> Iterator[str]:
    """Why this node's devices cannot stand in for those of a saved job."""
    offers = {new.name: _offers(new) for new in scan(partitions=True, granted=granted)} if needs else {}
    fitting = {name: [new for new in offers if {*needs[name]} <= offers[new]] for name in needs}
    for name in _serve(fitting, {}):
        wanted = ", ".join(map(str, needs[name]))
        yield (
            f"{node} has no RDMA device left to stand in for {name}, which the job has open"
            f"{wanted and f' and which needs {wanted}'}. Set one up like that, or choose another node."
        )
