"""A job's part on this node: its processes, and everything that the steps hold them with."""

import signal
import threading
from collections.abc import Callable, Collection, Mapping
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path
from typing import NamedTuple

from ranksnap.model.errors import StepError
from ranksnap.model.host import Host
from ranksnap.model.job import Departure
from ranksnap.model.process import Process
from ranksnap.model.replica import Apart
from ranksnap.node.criu.criu import Criu
from ranksnap.node.gpu import Gate, Gpus, Staging
from ranksnap.node.gpu.access import Access
from ranksnap.node.gpu.states import GpusMemo
from ranksnap.node.job_files import devices
from ranksnap.node.job_files.root import JobRoot, owner_of
from ranksnap.node.linux import processes, tcp
from ranksnap.node.linux.caller import Caller
from ranksnap.node.linux.network_lock import NetworkLock
from ranksnap.node.network import interfaces
from ranksnap.node.network.addresses import Addresses, AddressesMemo
from ranksnap.node.pods.own_files import OwnFiles, left_out_by
from ranksnap.node.ranks.collectives import Cut
from ranksnap.node.ranks.hooks import Hooks
from ranksnap.node.ranks.rdma import Verbs
from ranksnap.node.sandbox import shm
from ranksnap.node.sandbox.namespaces import Namespaces, NamespacesMemo
from ranksnap.node.sandbox.streams import Streams, StreamsMemo
from ranksnap.node.state.image import Image
from ranksnap.node.state.job_folder import JobFolder
from ranksnap.node.state.keeper_protocol import Launch

_SECRETS = ("RANKSNAP_TOKEN", "RANKSNAP_TEMPORAL_API_KEY", "RANKSNAP_DATABASE", "RANKSNAP_RECOVERY_KEY")
"""The job does not get these, or they would be in every checkpoint."""


class WorkloadMemo(NamedTuple):
    launch: Launch
    caller: Caller
    namespaces: NamespacesMemo
    streams: StreamsMemo
    gpus: GpusMemo
    addresses: AddressesMemo
    stopped: list[int]
    awaiting_keys: bool
    departure: tuple[Departure, int | None] | None
    apart: Apart | None

    @property
    def descriptors(self) -> set[int]:
        """Those that a successor must not close."""
        blocks = self.gpus.memory.descriptors.values() if self.gpus.memory else ()
        own = {self.namespaces.pidfd, self.namespaces.lifeline, *self.streams.outputs.values(), *blocks}
        return own | self.addresses.descriptors


class Workload:
    launch: Launch
    caller: Caller
    streams: Streams

    def __init__(
        self,
        node: str,
        folder: JobFolder,
        tools: Path,
        caller: Caller | None,
        gpu_call_seconds: float,
        changed: Callable[[], None],
        memo: WorkloadMemo | None,
    ) -> None:
        """`changed` has a new memo written. With a `memo`, the job is one whose keeper has died."""
        self.changed = changed
        self.node = node
        self.tools = tools
        self.ended = threading.Event()
        self.departure: tuple[Departure, int | None] = ("lost", None)
        self._folder = folder
        self._ending = threading.RLock()  # a signal's handler takes it too
        self._is_ending = False
        if memo and memo.departure:
            self.end(*memo.departure)
        self.namespaces = Namespaces(
            caller,
            lambda code: self.end("lost" if code is None else "exited", code),
            memo=memo.namespaces if memo else None,
        )
        self._control = control = shm.seen_from(self.namespaces.root, shm.CONTROL)
        folder.write_init(self.namespaces.init)
        self.gate = Gate(control)
        self.gpus = Gpus(tools, gpu_call_seconds, self.gate, changed)
        self.verbs = Verbs(control, changed, self.gpus.wake, self._granted)
        self.cut = Cut(control)
        self.hooks = Hooks(control)
        self.network = NetworkLock()
        self.addresses = Addresses(tools, self.namespaces.init, control, memo.addresses if memo else None)
        self.stopped: list[int] = []
        """The processes that ranksnap has stopped, and must continue."""
        self.apart = memo.apart if memo else None
        """Set for a replica."""
        self.afterwards = ExitStack()
        """For when the job's processes are gone."""
        if memo:
            self.launch, self.caller, self.stopped = memo.launch, memo.caller, memo.stopped
            self.streams = Streams(folder.log, memo.caller.uid, memo.caller.gid, memo.streams)
            self.gpus.take_over(memo.gpus)
            self.verbs.awaiting_keys = memo.awaiting_keys

    def memo(self) -> WorkloadMemo:
        return WorkloadMemo(
            self.launch,
            self.caller,
            self.namespaces.memo(),
            self.streams.memo(),
            self.gpus.memo(),
            self.addresses.memo,
            self.stopped,
            self.verbs.awaiting_keys,
            self.departure if self._is_ending else None,
            self.apart,
        )

    def belong_to(self, launch: Launch, caller: Caller) -> None:
        env = {name: value for name, value in launch.env.items() if name not in _SECRETS}
        self.launch, self.caller = launch.replace(env=env), caller
        self.streams = Streams(self._folder.log, caller.uid, caller.gid)

    def files(self) -> JobRoot:
        return JobRoot(self.namespaces.root, owner_of(self.caller))

    def own_files(self) -> OwnFiles | None:
        if not self.caller.pod:
            return None
        return OwnFiles(self.caller.pod, self.namespaces.init, left_out_by(self.launch.env))

    def seen_from_inside(self, host: Host) -> Host:
        return interfaces.from_inside(host, self.node, self.files()) if self.caller.network else host

    def _granted(self, wanted: Mapping[str, int]) -> Collection[str]:
        """Of the RDMA devices. A device plugin grants some of the node's to a container."""
        return (
            devices.openable(self.files(), self.caller.cgroups, wanted)
            if self.namespaces.container
            else wanted
        )

    def gpu_access(self) -> Access:
        return Access(partial(devices.openable, self.files(), self.caller.cgroups), self.launch.env)

    def criu(self) -> Criu:
        return Criu(self.tools, self.namespaces, self._folder.criu_log)

    def staging(self, image: Image) -> Staging:
        return Staging(self._control, image.gpu)

    def pids(self) -> list[int]:
        return processes.descendants(self.namespaces.init)

    def pids_of_kin(self) -> list[int]:
        """Of this node's other jobs that descend from the same one: its original, and their replicas."""
        return [pid for init in self._folder.inits_of_kin() for pid in processes.descendants(init)]

    def processes(self) -> list[Process]:
        return list(filter(None, (processes.describe(pid, self.node) for pid in self.pids())))

    def freeze(self, timeout: float) -> None:
        def note(pids: list[int]) -> None:
            self.stopped = [*self.stopped, *pids]
            self.changed()

        processes.stop_descendants(self.namespaces.init, self.node, timeout, note)

    def proceed(self) -> None:
        """Children first, so that no parent finds one stopped."""
        processes.send_signal(reversed(self.stopped), signal.SIGCONT)
        self.stopped = []

    def unlock(self, hook_seconds: float) -> None:
        """Lets go of the GPUs and the cut. One rank's trouble does not keep the others held."""
        ranks = self.processes()
        with ExitStack() as afterwards:
            afterwards.callback(self.cut.release, ranks)
            afterwards.callback(self.hooks.on_restore, ranks, hook_seconds)
            self.gpus.unlock(ranks)

    def end(self, reason: Departure, exit_code: int | None = None) -> None:
        """Asks the keeper to wind up. Only the first reason counts."""
        with self._ending:
            if not self._is_ending:
                self.departure, self._is_ending = (reason, exit_code), True
                self.changed()
                self.ended.set()

    def demand_running(self) -> None:
        """A keeper lingers after its job, and must not pass for it."""
        if self.ended.is_set():
            raise StepError("the job has ended")

    def flush(self, timeout: float | None) -> None:
        if hasattr(self, "streams"):
            self.streams.wait(timeout)

    def remove(self) -> None:
        if self.departure[0] != "exited":
            tcp.abort_on_close(self.pids())
        # First, so that peers outside the job get the resets. By now no other node's image can learn of them.
        with suppress(StepError):  # the lock goes with the keeper in any case
            self.network.release()
        self.namespaces.close()
        self.addresses.close()
        self.afterwards.close()
