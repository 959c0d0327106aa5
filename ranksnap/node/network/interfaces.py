"""The addresses of this thread's network namespace."""

import socket
from collections.abc import Iterator
from ipaddress import ip_address
from pathlib import Path

import psutil

from ranksnap.model.host import Address, Host
from ranksnap.node.job_files.root import JobRoot
from ranksnap.node.network import names


def addresses() -> Iterator[Address]:
    for interface, found in psutil.net_if_addrs().items():
        for address in (a for a in found if a.family in (socket.AF_INET, socket.AF_INET6)):
            ip = ip_address(address.address.partition("%")[0])
            if not ip.is_loopback and not (ip.version == 6 and ip.is_link_local):
                yield Address(interface=interface, ip=str(ip))


def main_address() -> str:
    """At which a pod is reached: the first on the link of its default route."""
    routes = (line.split() for line in Path("/proc/thread-self/net/route").read_text().splitlines()[1:])
    outward = {row[0] for row in routes if not int(row[7], 16)}
    ranked = sorted(addresses(), key=lambda address: (address.interface not in outward, ":" in address.ip))
    return ranked[0].ip if ranked else "127.0.0.1"


def from_inside(node: Host, place: str, root: JobRoot) -> Host:
    """The node, as a job with a network of its own knows it. Called in that network."""
    own = tuple(addresses())
    named = names.of_pod(root, {address.ip for address in own})
    return node.replace(node=place, address=main_address(), addresses=own, names=named)
