"""Records workflow histories for `test_replay.py`: `python -m tests.workflows.record_histories PREFIX`.

Run it as root after a change to a workflow, with a new prefix. Histories that exist are never replaced:
they stand for the workflows that are running when a user upgrades.
"""

import asyncio
import gzip
import json
import shutil
import sys
from pathlib import Path

from temporalio.client import Client

from ranksnap import paths
from tests.exchange import LabJob
from tests.workflows.rig import Rig

HISTORIES = Path(__file__).with_name("histories")
HOME = Path("/var/tmp/ranksnap-histories")


def operate(rig):
    """Returns a name for each operation's id."""
    rig.jobs.append(job := LabJob(rig.cluster))
    rig.cluster.start(job.name, {node: ["sleep", "600"] for node in ("n1", "n2")}, cwd="/")
    done = {"checkpoint": job.do("checkpoint"), "dry-run": job.do("checkpoint", dry_run=True)}
    done["refused"] = job.attempt("restore")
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


def anonymous(history):
    """Without the tracebacks and process names of the machine that recorded it."""

    def drop(fields):
        return {name: value for name, value in fields.items() if name not in ("stackTrace", "identity")}

    return json.dumps(json.loads(history, object_hook=drop))


async def save(address, names, prefix):
    client = await Client.connect(address)
    async for workflow in client.list_workflows():
        file = HISTORIES / f"{prefix}-{names.get(workflow.id, workflow.workflow_type)}.json.gz"
        if not file.exists():
            history = await client.get_workflow_handle(workflow.id, run_id=workflow.run_id).fetch_history()
            file.write_bytes(gzip.compress(anonymous(history.to_json()).encode()))


if __name__ == "__main__":
    HISTORIES.mkdir(exist_ok=True)
    rig = Rig(HOME, paths.tools())
    try:
        rig.cluster.up("--nodes", 2)
        asyncio.run(save(rig.cluster.services.endpoints.temporal, operate(rig), sys.argv[1]))
    finally:
        rig.cluster.down()
        shutil.rmtree(HOME)
