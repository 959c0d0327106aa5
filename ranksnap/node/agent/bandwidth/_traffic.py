"""The job's own traffic. Only what is sent is counted, so that a sum over nodes has each byte once."""

import asyncio
import os
import time
from collections.abc import Callable, Sequence
from pathlib import Path

from ranksnap.model.bandwidth import LOOK, Samples, Transport
from ranksnap.model.process import Process
from ranksnap.model.rdma import RdmaDevice
from ranksnap.node.agent.bandwidth._counters import DeviceCounter, SocketCounter
from ranksnap.node.linux import network_namespace
from ranksnap.node.linux.processes import dead

_MIN_INTERVALS = 8


async def sample_traffic(
    processes: Sequence[Process], devices: Sequence[RdmaDevice], seconds: float, network: int | None = None
) -> Samples:
    """From the counters of the job's RDMA devices, or of its TCP sockets if it has none.

    `network` is a process in the job's network namespace, unless that is the node's.
    """
    return await asyncio.to_thread(_sample, processes, devices, seconds, network)


def _sample(
    processes: Sequence[Process], devices: Sequence[RdmaDevice], seconds: float, network: int | None
) -> Samples:
    transport: Transport = "rdma" if devices else "tcp"
    ports = {(device.name, device.port): device for device in devices}
    try:
        counters = [DeviceCounter(device).advance for device in ports.values()]
        counters = counters or [SocketCounter([process.pid for process in processes]).advance]
        with network_namespace.beside(network):
            rates, cpu_share = _watch(counters, seconds)
    except (OSError, ValueError) as error:
        return Samples(transport=transport, note=f"its counters cannot be read: {error}")
    result = Samples(transport=transport, cpu_share=cpu_share)
    if len(dead(processes)) == len(processes):
        return result.replace(note="the job has ended")
    return result.replace(rates=rates) if any(rates) else result.replace(idle=True)


def _watch(counters: Sequence[Callable[[], int]], seconds: float) -> tuple[tuple[float, ...], float]:
    """The rates, and the share of a core that was to be had meanwhile."""
    for advance in counters:
        advance()
    rates: list[float] = []
    runnable, interval = 0, seconds / LOOK
    begun = last = time.perf_counter()
    while len(rates) < _MIN_INTERVALS or last - begun < seconds:
        time.sleep(interval)
        sent, now = sum(advance() for advance in counters), time.perf_counter()
        rates.append(float(round(sent / (now - last))))
        runnable += _other_runnable_tasks()
        last = now
    # A virtual machine cannot see its host's load, but wakes late because of it.
    punctuality = len(rates) * interval / (last - begun)
    crowding = runnable / len(rates) / (os.cpu_count() or 1)
    return tuple(rates), punctuality / max(crowding, 1.0)


def _other_runnable_tasks() -> int:
    return int(Path("/proc/loadavg").read_text().split()[3].partition("/")[0]) - 1
