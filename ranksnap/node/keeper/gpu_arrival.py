"""Has a restored job find its GPUs on this node: its ranks, and whatever uses CUDA later."""

from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor

from ranksnap.model.errors import Refused, StepError
from ranksnap.model.gpu import GpuUse, Grant, plan_unused, visible
from ranksnap.node.gpu import moves, survey
from ranksnap.node.gpu.access import ORDER, VISIBLE, device_file, numbered
from ranksnap.node.gpu.driver import Driver
from ranksnap.node.keeper.workload import Workload
from ranksnap.node.sandbox import shm
from ranksnap.node.state.image import SavedJob


class GpuArrival:
    def __init__(self, job: Workload, saved: SavedJob, device_map: Mapping[str, str]) -> None:
        """Begins to look at the node's GPUs, so that the restore need not wait for that."""
        self._job, self._device_map = job, device_map
        self._saved, self._old_env = saved.footprint.gpu, saved.launch.env
        self._control = shm.seen_from(job.namespaces.root, shm.CONTROL)
        self._driver = Driver(job.tools, survey.INVENTORY_SECONDS)
        access = job.gpu_access()
        if not job.caller.pid:  # no caller waits, so these are the old one's variables
            access = access._replace(env={name: value for name, value in access.env.items() if name == ORDER})
        self._looking = None
        if self._saved.ranks or self._saved.grant or VISIBLE in access.env:
            pool = ThreadPoolExecutor(1)
            self._looking = pool.submit(survey.inspect, self._driver, access)
            pool.shutdown(wait=False)

    def settle(self) -> None:
        """After CRIU, and before any of the job's processes goes on."""
        if not self._looking:
            return
        (here, found), saved = self._looking.result(), self._saved
        if not (new := here.grant):
            if saved.ranks:
                raise StepError("; ".join(here.problems) or f"the GPUs of {self._job.node} have gone")
            return
        if self._device_map:
            moves.record(self._control, saved, here, self._device_map)
        if saved.ranks and not saved.grant:
            self._check_earlier_release(here, new)
            return
        old = saved.grant or new.replace(granted=new.reachable, used=())
        if saved.ranks:
            pairs = {uuid: self._device_map.get(uuid, uuid) for uuid in old.reachable}
            self._demand_granted([pairs[uuid] for uuid in old.used], new)
            # The ranks' driver knows only these, so the next checkpoint's device map can name no others.
            spare = [gpu for gpu in found.gpus if gpu.uuid in {*new.reachable} - {*pairs.values()}]
            hidden = {gpu.uuid: device_file(gpu.minor) for gpu in spare if gpu.minor is not None}
            self._job.namespaces.hide_devices(hidden.values())
        else:
            pairs, hidden = plan_unused(old, new), {}
        left = [gpu for gpu in found.gpus if gpu.uuid in new.reachable and gpu.uuid not in hidden]
        reachable = numbered(self._driver, left, self._old_env)
        moves.renumber(self._control, old.reachable, reachable, pairs, new.granted)
        self._remember([pairs[uuid] for uuid in old.granted if pairs.get(uuid) in new.granted], reachable)

    def _remember(self, granted: list[str], reachable: tuple[str, ...]) -> None:
        """The next checkpoint reads the job's grant from its variables."""
        env = {name: value for name, value in self._job.launch.env.items() if name not in (VISIBLE, ORDER)}
        env |= {name: value for name, value in self._old_env.items() if name == ORDER}
        if VISIBLE in self._old_env or tuple(granted) != reachable:
            env[VISIBLE] = ",".join(str(reachable.index(uuid)) for uuid in granted) or "-1"
        self._job.launch = self._job.launch.replace(env=env)

    def _check_earlier_release(self, here: GpuUse, new: Grant) -> None:
        """Its checkpoint has only the variable. Where devices are kept apart, the kernel does the check."""
        if VISIBLE in self._old_env and len(new.reachable) == len(here.gpus):
            old = visible(self._old_env[VISIBLE], [gpu.uuid for gpu in self._saved.gpus])
            self._demand_granted([self._device_map.get(uuid, uuid) for uuid in old], new)

    def _demand_granted(self, gpus: list[str], new: Grant) -> None:
        if foreign := [uuid for uuid in gpus if uuid not in new.granted]:
            raise Refused(
                f"the job would come back on {', '.join(foreign)}, which it is not granted on "
                f"{self._job.node}. Have it granted, or choose GPUs with `ranksnap restore --gpu-map`."
            )
