"""Works out which of a node's GPUs a job, or a caller that waits for one, has been granted.

Schedulers grant in two ways. A device cgroup or a container's /dev keeps a process from opening the other
GPUs, and the driver then numbers those that are left from 0. CUDA_VISIBLE_DEVICES chooses among those.
"""

import os
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import NamedTuple

from ranksnap.model.gpu import Grant, visible
from ranksnap.model.process import Process
from ranksnap.node.gpu.driver import BusyGpu, Driver, Inventory

VISIBLE, ORDER = "CUDA_VISIBLE_DEVICES", "CUDA_DEVICE_ORDER"
_MAJOR = 195


def device_file(minor: int) -> str:
    return f"/dev/nvidia{minor}"


class Access(NamedTuple):
    may_open: Callable[[Mapping[str, int]], Collection[str]]
    """Which of these paths it can open, and lead to the devices of these numbers."""
    env: Mapping[str, str]

    def grant(self, driver: Driver, found: Inventory, users: Sequence[Process] | None) -> Grant:
        """A GPU counts as used if one of `users` has a context on it. Without them, if anyone has."""
        pids = {user.pid for user in users or ()}
        used = [gpu.uuid for gpu in found.gpus if (gpu.users if users is None else pids & gpu.users.keys())]
        openable = {*self._openable(found.gpus), *(() if users is None else used)}
        reachable = numbered(driver, [gpu for gpu in found.gpus if gpu.uuid in openable], self.env)
        return Grant(reachable=reachable, granted=visible(self.env.get(VISIBLE), reachable), used=tuple(used))

    def _openable(self, gpus: Sequence[BusyGpu]) -> list[str]:
        minors = [gpu.minor for gpu in gpus if gpu.minor is not None]
        files = self.may_open({device_file(minor): os.makedev(_MAJOR, minor) for minor in minors})
        return [gpu.uuid for gpu in gpus if gpu.minor is None or device_file(gpu.minor) in files]


def numbered(driver: Driver, gpus: Sequence[BusyGpu], env: Mapping[str, str]) -> tuple[str, ...]:
    """NVML lists GPUs by their buses, and so does CUDA unless one is faster. Asking it can take seconds."""
    uuids = [gpu.uuid for gpu in gpus]
    if env.get(ORDER) == "PCI_BUS_ID" or len({gpu.name for gpu in gpus}) < 2:
        return tuple(uuids)
    return tuple(dict.fromkeys([*(uuid for uuid in driver.fastest_first() if uuid in uuids), *uuids]))
