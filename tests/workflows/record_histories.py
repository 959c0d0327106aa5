"""Records workflow histories for `test_replay.py`: `python -m tests.workflows.record_histories PREFIX`.

Run it as root after a change to a workflow, with a new prefix. Histories that exist are never replaced:
they stand for the workflows that are running when a user upgrades.
"""

import asyncio
import gzip
import json
import shutil
import socket
import sys
from pathlib import Path

from temporalio.client import Client

from ranksnap import paths
from ranksnap.model.retention import NewPolicy
from ranksnap.workflows.fan_out import BATCH
from ranksnap.workflows.late_exchange import exchange_id
from tests.bench.scale import checkpoint, history_lengths
from tests.cluster import wait_until
from tests.exchange import LabJob
from tests.fakes.gpudirect import gpudirect_job
from tests.fakes.nodes import simulated_job
from tests.native.verbs_rig import build_memory_rank
from tests.workflows.rig import Rig

HISTORIES = Path(__file__).with_name("histories")
HOME = Path("/var/tmp/ranksnap-histories")
_NAMED = ("checkpoint", "restore", "migrate", "kill", "fan-out")
"""Of any other kind of workflow, the newest is kept."""


def operate(rig):
    """Returns a name for each operation's id."""
    rig.jobs.append(job := LabJob(rig.cluster))
    rig.cluster.start(job.name, {node: ["sleep", "600"] for node in ("n1", "n2")}, cwd="/")
    done = {"checkpoint": job.do("checkpoint"), "dry-run": job.do("checkpoint", dry_run=True)}
    done["refused"] = job.attempt("restore")
    done["verify"] = job.outcome(job.api.verify_checkpoint(job.name).id)
    rig.trap("upload", "fail")
    done["rolled-back"] = job.attempt("checkpoint", stop=True)
    job.api.cancel(cancelled := rig.hold(job, "dump"))
    rig.release()
    done["cancelled"] = job.outcome(cancelled)
    done["stop"] = job.do("checkpoint", stop=True)
    done["restore"] = job.do("restore")
    rig.trap("connect", "fail")
    done["migrate-back"] = job.attempt("migrate", node_map={"n1": "n2", "n2": "n1"})
    job.api.remove_checkpoint(done["checkpoint"].id)
    job.output()
    done["kill"] = job.do("kill")
    return {f"{job.name}/{operation.id}": name for name, operation in done.items()}


def trigger(rig):
    """The workflows that no operator starts."""
    rig.jobs.append(job := LabJob(cluster := rig.cluster))
    run = f"lab exec n1 -- ranksnap run --job {job.name} --restore --checkpoint-on TERM".split()
    with cluster.spawn(*run, "--every", "2s", "--keep", 1, "--", "sleep", "600", cwd="/") as first:
        wait_until(lambda: len(list(job.api.operations(job.name, "succeeded"))) >= 2, "two turns")
        first.terminate()
    with cluster.spawn(*run, "--", "sleep", "600", cwd="/"):
        wait_until(lambda: job.api.job(job.name).live and not job.api.job(job.name).operation, "the restore")
        job.do("kill")
    job.api.set_policy(job.name, NewPolicy(keep_last=1))
    job.api.run_retention(job.name)
    job.api.nodes()
    job.api.preview_recovery()
    cluster.exec("n1", "env", "-u", "RANKSNAP_TOKEN", "RANKSNAP_HOME=/nonexistent", "ranksnap", "ls")
    cluster.ranksnap("doctor", "--trial", "n1,n2", cwd=cluster.home)
    remote = ("python3", "-m", "ranksnap.cli.mpirun", "n2", "true")
    spreading = ("env", "RANKSNAP_MPIRUN=launched\n2", *remote)
    cluster.exec("n1", "ranksnap", "run", "--job", "launched", "--nodes", 2, "--", *spreading, cwd="/")


async def fan_out(cluster):
    async with simulated_job(cluster, "wide", BATCH + 1) as keepers:
        keepers[0].fails = "dump"
        failed = await asyncio.to_thread(checkpoint, cluster, "wide")
    first = min(child for child in await history_lengths(cluster, failed) if "/dump-" in child)
    return {first: "fan-out"}


async def key_exchange(cluster):
    (folder := cluster.home / "rank").mkdir()
    async with gpudirect_job(cluster, "direct", 2, build_memory_rank(folder, paths.tools())) as keepers:
        saved = await asyncio.to_thread(checkpoint, cluster, "direct")
        keepers[1].away_from = "dump"
        failed = await asyncio.to_thread(checkpoint, cluster, "direct")
        await asyncio.to_thread(wait_until, lambda: keepers[1].asked["exchange_keys"], "a first try")
        keepers[1].away = False
        client = await Client.connect(cluster.services.endpoints.temporal)
        await client.get_workflow_handle(exchange_id("direct", failed.id)).result()
    return {f"direct/{saved.id}": "gpudirect", f"direct/{failed.id}": "keys-handed-over"}


def anonymous(history):
    """Without the tracebacks and process names of the machine that recorded it."""

    def drop(fields):
        return {name: value for name, value in fields.items() if name not in ("stackTrace", "identity")}

    return json.dumps(json.loads(history, object_hook=drop)).replace(f"@{socket.gethostname()}-", "@host-")


async def save(address, names, prefix):
    client = await Client.connect(address)
    kinds = {path.name.partition("-")[2] for path in HISTORIES.glob(f"{prefix}-*")}
    async for workflow in client.list_workflows():
        name = f"{names.get(workflow.id, workflow.workflow_type)}.json.gz"
        wanted = workflow.id in names or workflow.workflow_type not in _NAMED
        if wanted and name not in kinds:
            kinds.add(name)
            history = await client.get_workflow_handle(workflow.id, run_id=workflow.run_id).fetch_history()
            (HISTORIES / f"{prefix}-{name}").write_bytes(gzip.compress(anonymous(history.to_json()).encode()))


if __name__ == "__main__":
    HISTORIES.mkdir(exist_ok=True)
    rig = Rig(HOME, paths.tools())
    try:
        rig.cluster.up("--nodes", 2)
        names = operate(rig) | asyncio.run(fan_out(rig.cluster)) | asyncio.run(key_exchange(rig.cluster))
        trigger(rig)
        asyncio.run(save(rig.cluster.services.endpoints.temporal, names, sys.argv[1]))
    finally:
        rig.cluster.down()
        shutil.rmtree(HOME)
