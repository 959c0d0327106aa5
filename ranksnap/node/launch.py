"""Starts a job's command, with ranksnap's libraries preloaded."""

from ranksnap.node import gpu, rdma, shm
from ranksnap.node.caller import Caller
from ranksnap.node.image import Owner
from ranksnap.node.keeper_protocol import Launch
from ranksnap.node.workload import Workload

_SECRETS = ("RANKSNAP_TOKEN", "RANKSNAP_TEMPORAL_API_KEY", "RANKSNAP_DATABASE")


def start_command(job: Workload, launch: Launch, caller: Caller) -> None:
    job.belong_to(Owner(uid=caller.uid, gid=caller.gid, groups=caller.groups), launch.includes)
    libraries = shm.furnish(job.namespaces.root, job.tools)
    env = {**gpu.job_environment(), **rdma.job_environment(), **launch.env}
    for secret in _SECRETS:  # or they would be in every checkpoint
        env.pop(secret, None)
    env["RANKSNAP_CONTROL"] = str(shm.CONTROL)
    preloaded = [*env.get("LD_PRELOAD", "").split(":"), *map(str, libraries)]
    env["LD_PRELOAD"] = ":".join(dict.fromkeys(filter(None, preloaded)))
    # As a subreaper, tini keeps orphaned processes in the tree that CRIU dumps.
    argv = [str(shm.LEADER), "-s", "--", *launch.argv]
    job.namespaces.start(argv, env, launch.cwd, job.streams.job_ends)
