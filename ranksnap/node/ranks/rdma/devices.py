"""This node's RDMA devices, as sysfs shows them."""

import ipaddress
import os
import re
import socket
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import ExitStack
from pathlib import Path

import psutil
from pydantic import Field

from ranksnap.model.rdma import RdmaDevice, RdmaNeed
from ranksnap.model.record import Record
from ranksnap.node.linux import network_namespace

_SYSFS = Path("/sys/class/infiniband")
_GAP = 16
"""GID tables have hundreds of slots and fill from the front, so this many empty ones end a scan."""
FULL_MEMBER = 0x8000
"""The bit of a partition key that is not part of the partition's name."""

Granted = Callable[[Mapping[str, int]], Collection[str]]
"""Which of these paths a job can open, and lead to the devices of these numbers."""


class Gid(Record):
    index: int = Field(ge=0, lt=256)
    value: str = Field(pattern=r"^[0-9a-f]{32}$")
    type: str
    netdev: str | None = None

    @property
    def kind(self) -> tuple[str, bool, bool]:
        """A GID can stand in for another of the same kind."""
        address = ipaddress.IPv6Address(int(self.value, 16))
        return self.type, address.ipv4_mapped is not None, self.value.startswith("fe80")

    def need(self, port: int) -> RdmaNeed:
        _, ipv4, link_local = self.kind
        family = "IPv4" if ipv4 else "link-local IPv6" if link_local else "IPv6"
        return RdmaNeed(kind="gid", port=port, value=f"{self.type} over {family}")


class Port(Record):
    number: int = Field(ge=0, lt=256)
    active: bool
    link_layer: str
    lid: int = Field(ge=0, lt=1 << 16)
    gids: tuple[Gid, ...]
    ips: tuple[Gid, ...] = ()
    """Its addresses for IP over InfiniBand, written as GIDs. Their type is their partition."""
    partitions: dict[int, int] = Field(default_factory=dict)
    """Keys, by index."""


class Device(Record):
    name: str = Field(pattern=r"^[!-~]{1,63}$")
    guid: int = Field(ge=0, lt=1 << 64)
    ports: tuple[Port, ...]
    slot: str = ""
    """Its PCI address."""


def _text(path: Path) -> str:
    try:
        return path.read_text().strip()
    except OSError:
        return ""


def _gids(port: Path) -> tuple[Gid, ...]:
    found: list[Gid] = []
    for index in range(256):
        value = _text(port / f"gids/{index}").replace(":", "")
        if value[16:].strip("0"):
            kind, netdev = (_text(port / f"gid_attrs/{name}/{index}") for name in ("types", "ndevs"))
            found.append(Gid(index=index, value=value, type=kind, netdev=netdev or None))
        elif index - (found[-1].index if found else 0) > _GAP:
            break
    return tuple(found)


def _ips(gid: Gid, links: Path) -> Iterator[Gid]:
    """An IPoIB interface's hardware address ends with its port's GUID."""
    for name, addresses in sorted(psutil.net_if_addrs().items()):
        netdev = links / name.partition(":")[0]
        if _text(netdev / "address").replace(":", "")[24:] != gid.value[16:]:
            continue
        for address in addresses:
            if address.family in (socket.AF_INET, socket.AF_INET6) and "%" not in address.address:
                ip = ipaddress.IPv6Address("::ffff:" * (address.family == socket.AF_INET) + address.address)
                yield Gid(index=0, value=ip.packed.hex(), type=_text(netdev / "pkey"), netdev=name)


def _partitions(port: Path) -> dict[int, int]:
    keys = {int(file.name): int(_text(file) or "0", 16) for file in port.glob("pkeys/*")}
    return {index: key for index, key in sorted(keys.items()) if key & ~FULL_MEMBER}


def _port(path: Path, partitions: bool) -> Port:
    link_layer, gids = _text(path / "link_layer"), _gids(path)
    return Port(
        number=int(path.name),
        active=_text(path / "state").endswith(" ACTIVE"),
        link_layer=link_layer,
        lid=int(_text(path / "lid") or "0", 16),
        gids=gids,
        ips=tuple(_ips(gids[0], path.parents[3] / "net")) if gids and link_layer == "InfiniBand" else (),
        partitions=_partitions(path) if partitions else {},
    )


def _slot(device: Path) -> str:
    name = link.readlink().name if (link := device / "device").is_symlink() else ""
    return name if re.fullmatch(r"[0-9a-f]+:[0-9a-f]{2}:[0-9a-f]{2}\.\d", name) else ""


def _withheld(granted: Granted) -> set[str]:
    """sysfs shows a container the devices that it has not been granted too."""
    names, numbers = {}, {}
    for verbs in _SYSFS.parent.glob("infiniband_verbs/uverbs*"):
        if number := re.fullmatch(r"(\d+):(\d+)", _text(verbs / "dev")):
            path = f"/dev/infiniband/{verbs.name}"
            names[path], numbers[path] = _text(verbs / "ibdev"), os.makedev(*map(int, number.groups()))
    return {names[path] for path in names.keys() - set(granted(numbers))} if names else set()


def scan(*, partitions: bool = False, granted: Granted = list) -> tuple[Device, ...]:
    """Each of a port's partition keys, of which there are over a hundred, is a question to the card."""
    withheld = _withheld(granted)
    with ExitStack() as stack:
        folder = _SYSFS
        if not network_namespace.is_nodes():
            folder = stack.enter_context(network_namespace.sysfs()) / "class/infiniband"
        return tuple(
            Device(
                name=path.name,
                guid=int(_text(path / "node_guid").replace(":", "") or "0", 16),
                ports=tuple(_port(port, partitions) for port in sorted(path.glob("ports/*"))),
                slot=_slot(path),
            )
            for path in sorted(folder.glob("*"))
            if path.name not in withheld
        )


def describe(device: Device, port: Port, gid_index: int | None = None) -> RdmaDevice:
    """With no index, picks the GID most likely to be routed: RoCE v2 over IPv4."""
    gid = max(
        port.gids,
        key=lambda g: (g.index == gid_index, g.type == "RoCE v2", g.kind[1], not g.kind[2]),
        default=None,
    )
    if gid is None:
        return RdmaDevice(name=device.name, port=port.number)
    return RdmaDevice(name=device.name, port=port.number, gid_index=gid.index, netdev=gid.netdev)


def local_devices(granted: Granted = list) -> tuple[RdmaDevice, ...]:
    """The ports that are up."""
    return tuple(
        describe(device, port) for device in scan(granted=granted) for port in device.ports if port.active
    )
