"""Works out a pod's key. The node does so itself, since only it knows the image and the hardware."""

from functools import partial
from pathlib import Path

from ranksnap import paths
from ranksnap.model import warm
from ranksnap.model.errors import Refused
from ranksnap.model.warm import Warm, WarmAsk
from ranksnap.node.agent import host
from ranksnap.node.gpu import local_gpus
from ranksnap.node.gpu.access import Access
from ranksnap.node.job_files import devices
from ranksnap.node.job_files.root import JobRoot, owner_of
from ranksnap.node.linux.caller import Caller
from ranksnap.node.state.keeper_protocol import Launch


def key_of(ask: WarmAsk, launch: Launch, caller: Caller) -> Warm:
    if not caller.pod or launch.size != 1:
        raise Refused("a warm start is for a job of one pod, which the node has verified.")
    revision = warm.revision(ask, caller.user, caller.pod.image, launch.argv, launch.cwd, launch.env)
    key = warm.digest(revision, host.processor(), _gpus(launch, caller))
    return Warm(workload=ask.workload, revision=revision, key=key, container=caller.pod.container_id)


def _gpus(launch: Launch, caller: Caller) -> object:
    root = JobRoot(Path(f"/proc/{caller.pid}/root"), owner_of(caller))
    here = local_gpus(paths.tools(), Access(partial(devices.openable, root, caller.cgroups), launch.env))
    if not (here.grant and here.grant.granted):
        return None
    models = {gpu.uuid: gpu.name for gpu in here.gpus}
    return here.driver, [
        sorted(map(models.__getitem__, own)) for own in (here.grant.granted, here.grant.reachable)
    ]
