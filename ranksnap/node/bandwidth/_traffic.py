"""The job's own traffic. Only what is sent is counted, so that a sum over nodes has each byte once."""

import asyncio
import time
from collections.abc import Callable, Sequence

import psutil

from ranksnap.model.bandwidth import Samples, Transport
from ranksnap.model.process import Process
from ranksnap.model.rdma import RdmaDevice
from ranksnap.node.bandwidth._counters import DeviceCounter, SocketCounter

_INTERVALS = 16
_INTERVAL_SECONDS = 0.0375


async def sample_traffic(processes: Sequence[Process], devices: Sequence[RdmaDevice]) -> Samples:
    """From the counters of the job's RDMA devices, or of its TCP sockets if it has none."""
    return await asyncio.to_thread(_sample, processes, devices)


def _sample(processes: Sequence[Process], devices: Sequence[RdmaDevice]) -> Samples:
    transport: Transport = "rdma" if devices else "tcp"
    ports = {(device.name, device.port): device for device in devices}
    try:
        if devices:
            rates = _rates([DeviceCounter(device).advance for device in ports.values()])
        else:
            rates = _rates([SocketCounter([process.pid for process in processes]).advance])
    except (OSError, ValueError) as error:
        return Samples(transport=transport, note=f"its counters cannot be read: {error}")
    if not any(_alive(process.pid) for process in processes):
        return Samples(transport=transport, note="the job has ended")
    return Samples(rates=rates if any(rates) else (), transport=transport, idle=not any(rates))


def _rates(counters: Sequence[Callable[[], int]]) -> tuple[float, ...]:
    rates = []
    start = time.perf_counter()
    for advance in counters:
        advance()
    for _ in range(_INTERVALS):
        time.sleep(_INTERVAL_SECONDS)
        end = time.perf_counter()
        sent = sum(advance() for advance in counters)
        # Both readings lie inside the time that is counted, so a stall here cannot inflate a rate.
        rates.append(round(sent / (time.perf_counter() - start)))
        start = end
    return tuple(rates)


def _alive(pid: int) -> bool:
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
