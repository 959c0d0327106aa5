"""The tables by which the kernel, and the libraries inside the job, translate its addresses."""

import os
import struct
from collections.abc import Iterator
from contextlib import AbstractContextManager
from functools import cache
from pathlib import Path

from ranksnap.model.errors import StepError
from ranksnap.model.relocation import View
from ranksnap.model.whereabouts import Port, Whereabouts, both_ways
from ranksnap.node.network import bpf, perch

_LEAD, _PORT_OF_MEMBER, _PORT = struct.Struct("=16sI"), struct.Struct("=IHH"), struct.Struct("=H")
_YES = b"\1"


def programs(tools: Path, namespace: int, view: View) -> AbstractContextManager[bpf.Programs]:
    known = list(view.known())
    tables = {
        "real_of": {bpf.packed(a.ip): _LEAD.pack(bpf.packed(a.real), number) for number, a in known},
        "shown_for": {bpf.packed(a.real): _LEAD.pack(bpf.packed(a.ip), number) for number, a in known[::-1]},
        "swaps": {
            _port_of(number, port): _PORT.pack(other)
            for number, member in enumerate(view.members)
            for port, other in both_ways(member.swaps).items()
        },
        "services": {
            bpf.ENDPOINT.pack(bpf.packed(address.ip), bpf.PROTOCOLS[protocol], port): _YES
            for _, address in known
            for protocol, port in address.services
        },
        "taken": {_port_of(0, port): _YES for port in taken(view.members[0])},
    }
    return bpf.loaded(tools, "translate", namespace, tables)


def _port_of(member: int, port: Port) -> bytes:
    return _PORT_OF_MEMBER.pack(member, bpf.PROTOCOLS[port[0]], port[1])


def taken(own: Whereabouts) -> set[Port]:
    """At the addresses that the job is shown, these lead to services, and so cannot lead to the job."""
    return {port for address in own.shown().values() for port in address.services}


def lines(view: View) -> Iterator[str]:
    """`native/interfaces` reads them, and so does the verbs library."""
    return (f"{'peer' if number else 'own'} {a.ip} {a.real}\n" for number, a in view.known())


def obstacle(tools: Path) -> str:
    """Why this node cannot translate, if it cannot."""
    try:
        _try_out(tools)
    except StepError as error:
        return str(error)
    return ""


@cache
def _try_out(tools: Path) -> None:
    """No task is in a namespace with the inode 0."""
    with bpf.loaded(tools, "translate", 0, {}) as loaded:
        seat = perch.find(())
        try:
            for link in loaded.attach(seat.fd):
                os.close(link)
        finally:
            seat.leave()
