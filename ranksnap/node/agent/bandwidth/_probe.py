"""Starts the two ends of the link probe.

Each is a process of its own: it calls a driver, which may crash, or hang with Python's lock held.
"""

import asyncio
import json
import os
import secrets
import socket
import subprocess
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from subprocess import PIPE
from typing import TypeVar

from ranksnap.model.bandwidth import ProbeAddress, Samples, Transport
from ranksnap.model.rdma import RdmaDevice
from ranksnap.node.agent.bandwidth._counters import link_counter
from ranksnap.node.linux import network_namespace

T = TypeVar("T")

_FIRST_IN_LINE = -20
_places_in_front = threading.Semaphore(2)
"""A node has both ends of one job's probes. The ends of many jobs would starve the agent, and its leases."""
_DEADLINE_SECONDS = 45.0
"""Less than the step's, so that the job's other figures are still reported."""


async def open_probe(address: str, devices: Sequence[RdmaDevice], network: int | None = None) -> ProbeAddress:
    """Start a server that goes away after one probe, or after half a minute without one.

    `network` is a process in the job's network namespace, unless that is the node's.
    """
    transport: Transport = "rdma" if devices else "tcp"
    probe = ProbeAddress(
        host=address, port=0, token=secrets.token_hex(16), transport=transport, both_ways=True
    )
    family = socket.AF_INET6 if ":" in address else socket.AF_INET
    try:
        listener = await asyncio.to_thread(
            _within, network, lambda: socket.create_server((address, 0), family=family)
        )
    except OSError as error:
        return probe.replace(error=f"cannot listen: {error}")
    probe = probe.replace(port=listener.getsockname()[1])
    threading.Thread(target=_serve, args=(probe, devices, listener, network), daemon=True).start()
    return probe


async def run_probe(
    peer: ProbeAddress, devices: Sequence[RdmaDevice], seconds: float, network: int | None = None
) -> Samples:
    """In one direction. A probe that fails gives a note and no samples."""
    try:
        rates = json.loads(
            await asyncio.to_thread(_within, network, lambda: _run_end(peer, devices, seconds))
        )
    except OSError as error:
        return _failed(peer, error)
    return Samples(rates=rates, transport=peer.transport)


async def run_both_ways(
    peer: ProbeAddress,
    address: str,
    devices: Sequence[RdmaDevice],
    seconds: float,
    network: int | None = None,
) -> tuple[Samples, Samples]:
    """As `run_probe` and in the other direction, with what else the link carried. `address` is ours."""
    if not peer.both_ways:
        return await run_probe(peer, devices, seconds, network), Samples()

    def run() -> str:
        counter = _counter_options(address, devices if peer.transport == "rdma" else ())
        return _run_end(peer, devices, seconds, options=["--both-ways", *counter])

    try:
        ways = json.loads(await asyncio.to_thread(_within, network, run))
    except OSError as error:
        return _failed(peer, error), _failed(peer, error)
    there, back = (Samples(rates=rates, others=others, transport=peer.transport) for rates, others in ways)
    return there, back


def _within(network: int | None, work: Callable[[], T]) -> T:
    with network_namespace.beside(network):
        return work()


def _failed(peer: ProbeAddress, error: OSError) -> Samples:
    return Samples(transport=peer.transport, note=f"to {peer.host}: {error}")


def _counter_options(address: str, devices: Sequence[RdmaDevice]) -> list[str]:
    counter = link_counter(address, devices)
    return ["--counter", *map(str, counter)] if counter else []


def _serve(
    probe: ProbeAddress, devices: Sequence[RdmaDevice], listener: socket.socket, network: int | None
) -> None:
    # The client reports what goes wrong, since it sees the connection end.
    with listener, suppress(OSError), network_namespace.beside(network):
        _run_end(probe, devices, 0, listener.fileno(), options=_counter_options(probe.host, devices))


def _run_end(
    server: ProbeAddress,
    devices: Sequence[RdmaDevice],
    seconds: float,
    *listener: int,
    options: Sequence[str] = (),
) -> str:
    if server.error:
        raise OSError(server.error)
    device = (devices[0].name, devices[0].port, devices[0].gid_index) if devices else None
    order = json.dumps([server.host, server.port, server.token, server.transport, device, seconds, *listener])
    command = [sys.executable, "-Pm", "ranksnap.node.probe", *options]
    # Where the kernel schedules each session as one, this keeps it from taking the agent's share.
    end = subprocess.Popen(
        command,
        stdin=PIPE,
        stdout=PIPE,
        stderr=PIPE,
        pass_fds=listener,
        errors="replace",
        start_new_session=True,
    )
    try:
        with _ahead_of_ranks(end.pid, server.transport):
            output, errors = end.communicate(order, _DEADLINE_SECONDS)
    except subprocess.TimeoutExpired:
        end.kill()  # and not waited for, since a driver can hold it for good
        raise TimeoutError("timed out") from None
    if end.returncode:
        raise OSError(errors.strip().rpartition("\n")[2] or f"the probe ended with status {end.returncode}")
    return output


@contextmanager
def _ahead_of_ranks(pid: int, transport: Transport) -> Iterator[None]:
    """Ranks that spin on every core would otherwise make it time the scheduler, and not the link.

    Not for RDMA: it would hold up Soft-RoCE's kernel threads, on which the job's connections depend.
    """
    with ExitStack() as stack:
        if transport == "tcp" and _places_in_front.acquire(blocking=False):
            stack.callback(_places_in_front.release)
            with suppress(OSError):
                os.setpriority(os.PRIO_PROCESS, pid, _FIRST_IN_LINE)
        yield
