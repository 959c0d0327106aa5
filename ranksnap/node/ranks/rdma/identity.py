"""The devices that a job believes this node has, and the real ones that stand in for them.

Identity belongs to the node and not to a process: a rank that first opens a device after a move must
see the same GIDs as its neighbours, or it could take those of another of the job's nodes.
"""

import hashlib
import threading
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from pydantic import Field, ValidationError

from ranksnap.model.errors import StepError
from ranksnap.model.rdma import RdmaNeed
from ranksnap.model.record import Record
from ranksnap.node.ranks.control import Channel
from ranksnap.node.ranks.rdma.devices import FULL_MEMBER, Device, Gid, Granted, Port, scan
from ranksnap.node.ranks.rdma.pairing import pair


class _Saved(Record):
    devices: tuple[Device, ...] = ()
    fixed: bool = False
    """Set once peers have been told of these devices."""
    stand_ins: dict[str, Device] | None = None
    """By the job's names. They are chosen at each restore, and before the first each device is its own."""
    needs: dict[str, tuple[RdmaNeed, ...]] = Field(default_factory=dict)
    lids_in_use: dict[str, tuple[int, ...]] = Field(default_factory=dict)
    """Both as of the last survey."""


@dataclass(frozen=True)
class Binding:
    virtual: Device
    real: Device
    lids_in_use: tuple[int, ...] = ()

    @property
    def adapter(self) -> int:
        digest = hashlib.sha256(self.virtual.model_dump_json(include={"name", "guid"}).encode())
        digest.update(" ".join(virtual_addresses(self.virtual)).encode())
        return int.from_bytes(digest.digest()[:6])

    def ports(self) -> Iterator[tuple[Port, Port]]:
        real = {port.number: port for port in self.real.ports}
        return ((port, real[port.number]) for port in self.virtual.ports if port.number in real)

    def addresses(self) -> Iterator[tuple[str, str]]:
        for virtual, real in self.ports():
            if virtual.lid and real.lid:
                yield str(virtual.lid), str(real.lid)
            pairs = (*_pair_gids(virtual.gids, real.gids), *_pair_gids(virtual.ips, real.ips))
            yield from dict.fromkeys((old.value, new.value) for old, new in pairs)

    def lines(self) -> Iterator[str]:
        """As the library reads them."""
        names = f"{self.virtual.name} {self.real.name}"
        yield f"device {self.adapter} {names} {self.virtual.guid} {self.real.guid}\n"
        for virtual, real in self.ports():
            yield f"port {virtual.number} {virtual.lid}\n"
            paired = {old.index: new.index for old, new in _pair_gids(virtual.gids, real.gids)}
            for gid in virtual.gids:
                yield f"index {virtual.number} {gid.index} {gid.value} {paired.get(gid.index, 'none')}\n"
            places = {key: index for index, key in reversed(real.partitions.items())}
            for index, key in virtual.partitions.items():
                place = places.get(key, places.get(key | FULL_MEMBER, "none"))
                yield f"pkey {virtual.number} {index} {key} {place}\n"


def virtual_addresses(device: Device) -> list[str]:
    lids = [str(port.lid) for port in device.ports if port.lid]
    return lids + [gid.value for port in device.ports for gid in port.gids]


def _pair_gids(virtual: Sequence[Gid], real: Sequence[Gid]) -> Iterator[tuple[Gid, Gid]]:
    """The nth GID of a kind stands in for the nth, unless the old GID itself is still there."""
    kept = {(gid.value, gid.type): gid for gid in real}
    wanted = {(gid.value, gid.type) for gid in virtual}
    free = [gid for gid in real if (gid.value, gid.type) not in wanted]
    for old in virtual:
        new = kept.get((old.value, old.type)) or next((gid for gid in free if gid.kind == old.kind), None)
        if new:
            free = [gid for gid in free if gid is not new]
            yield old, new


class Identity:
    """Kept in the control folder, so that it travels with a checkpoint."""

    def __init__(self, channel: Channel, granted: Granted = list) -> None:
        self._granted = granted
        self._channel = channel
        self._changing = threading.Lock()
        """A survey may come beside any step."""

    def _load(self) -> _Saved:
        data = self._channel.read("identity")
        try:
            return _Saved.model_validate_json(data) if data else _Saved()
        except ValidationError:
            raise StepError("the job has damaged verbs.identity in its control folder") from None

    def _change(self, saved: _Saved, **fields: object) -> None:
        if (changed := saved.replace(**fields)).devices and changed != saved:
            self._channel.write("identity", changed.model_dump_json().encode())

    def record(self) -> None:
        """Until the job has moved, it sees the node's devices as they are."""
        here = {device.name: device for device in scan(partitions=True, granted=self._granted)}
        with self._changing:
            if (saved := self._load()).fixed:
                fresh = {b.virtual.name: here.get(b.real.name, b.real) for b in _bindings(saved)}
                self._change(saved, stand_ins=fresh)
            else:
                self._change(saved, devices=tuple(here.values()))

    def note_use(
        self, needs: Mapping[str, tuple[RdmaNeed, ...]], lids: Mapping[str, tuple[int, ...]]
    ) -> None:
        with self._changing:
            self._change(self._load(), needs=dict(needs), lids_in_use=dict(lids))

    def settle(self) -> None:
        """For a job that has just been restored here."""
        here = scan(partitions=True, granted=self._granted)
        with self._changing:
            saved = self._load()
            self._change(saved, fixed=True, stand_ins=pair(saved.devices, here, saved.needs))

    def publish(self) -> None:
        """Fixes the identity, and tells the libraries which real devices stand in for it here."""
        with self._changing:
            self._change(saved := self._load(), fixed=True)
        if devices := saved.devices:
            bindings = self.bindings()
            lines = [line for binding in bindings for line in binding.lines()]
            bound = {binding.virtual.name for binding in bindings}
            # No real device is called "/".
            lines += [f"device 0 {old.name} / {old.guid} 0\n" for old in devices if old.name not in bound]
            self._channel.write("devices", "".join(lines).encode())

    def devices(self) -> tuple[Device, ...]:
        return self._load().devices

    def bindings(self) -> list[Binding]:
        saved = self._load()
        return _bindings(saved if saved.devices else _Saved(devices=scan(granted=self._granted)))


def _bindings(saved: _Saved) -> list[Binding]:
    real = {old.name: old for old in saved.devices} if saved.stand_ins is None else saved.stand_ins
    return [
        Binding(old, real[old.name], saved.lids_in_use.get(old.name, ()))
        for old in saved.devices
        if old.name in real
    ]
