"""What a job uses of a node's devices, from its libraries' answers to a survey."""

from collections import defaultdict
from collections.abc import Sequence

from ranksnap.model.rdma import RdmaDevice, RdmaNeed
from ranksnap.node.ranks.control import Answer
from ranksnap.node.ranks.rdma.answers import rows
from ranksnap.node.ranks.rdma.devices import describe
from ranksnap.node.ranks.rdma.identity import Binding
from ranksnap.node.ranks.rdma.pairing import ports_of


class Use:
    def __init__(self, answers: Sequence[Answer], bindings: Sequence[Binding]) -> None:
        self.devices: list[RdmaDevice] = []
        """The real ports that have connections."""
        self.needs: dict[str, tuple[RdmaNeed, ...]] = {}
        self.lids: dict[str, int] = {}
        """By port, under its real name."""
        self.lids_by_device: dict[str, tuple[int, ...]] = {}
        self._gids, self._partitions = _indexes(answers, "uses"), _indexes(answers, "partition")
        # The library of an earlier release names only those with connections.
        opened = {name for _, name, _ in rows(answers, "opened")} | {name for name, _ in self._gids}
        for binding in bindings:
            if binding.virtual.name in opened:
                self._add(binding)

    def _add(self, binding: Binding) -> None:
        name, needs = binding.virtual.name, ports_of(binding.virtual)
        for virtual, real in binding.ports():
            keys = (virtual.partitions.get(index) for index in self._partitions.get((name, real.number), ()))
            needs |= {RdmaNeed.partition(real.number, key) for key in keys if key}
            if not (indexes := self._gids.get((name, real.number))):
                continue
            self.devices.append(describe(binding.real, real, min(indexes)))
            if real.link_layer == "Ethernet":
                needs |= {gid.need(real.number) for gid in real.gids if gid.index in indexes}
            elif virtual.lid:
                self.lids[f"{binding.real.name} port {real.number}"] = virtual.lid
                self.lids_by_device[name] = (*self.lids_by_device.get(name, ()), virtual.lid)
        self.needs[name] = tuple(sorted(needs, key=str))


def _indexes(answers: Sequence[Answer], kind: str) -> dict[tuple[str, int], set[int]]:
    found = defaultdict(set)
    for _, name, (port, index) in rows(answers, kind):
        found[name, port].add(index)
    return dict(found)
