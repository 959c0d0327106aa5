"""Starts a job's command, with ranksnap's libraries preloaded."""

from ranksnap.node import gpu
from ranksnap.node.keeper.workload import Workload
from ranksnap.node.ranks import nccl_timers
from ranksnap.node.sandbox import shm

JOB_DEFAULTS = {
    # torch.distributed's libuv store opens an io_uring, which CRIU cannot dump, in a job that is allowed one.
    "USE_LIBUV": "0",
    # UCX times its UD peers by a clock that no time namespace covers, and gives up on them after 30 s.
    "UCX_UD_VERBS_TIMEOUT": "1000000s",
    **nccl_timers.DEFAULTS,
}
"""A user's own value wins."""


def start_command(job: Workload) -> None:
    libraries = shm.furnish(job.namespaces.root, job.tools)
    if any(library.name == gpu.GATE_LIBRARY for library in libraries):
        job.gate.expect()
        if job.launch.own_gpu_memory:
            job.gate.own_memory()
    env = JOB_DEFAULTS | job.launch.env
    # Go listens with Multipath TCP, which CRIU cannot save. A later entry wins, so the user's own do.
    env["GODEBUG"] = ",".join(filter(None, ["multipathtcp=0", env.get("GODEBUG")]))
    env["RANKSNAP_CONTROL"] = str(shm.CONTROL)
    preloaded = [*env.get("LD_PRELOAD", "").split(":"), *map(str, libraries)]
    env["LD_PRELOAD"] = ":".join(dict.fromkeys(filter(None, preloaded)))
    # As a subreaper, tini keeps orphaned processes in the tree that CRIU dumps.
    argv = [str(shm.LEADER), "-s", "--", *job.launch.argv]
    job.namespaces.start(job.caller, argv, env, job.launch.cwd, job.streams.job_ends)
