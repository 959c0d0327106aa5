import asyncio
import re

import pytest
from temporalio.api.sdk.v1 import WorkflowMetadata
from temporalio.client import Client

from tests.cluster import wait_until

pytestmark = pytest.mark.root


def test_the_current_details_show_each_nodes_state_and_its_uploads_progress(rig):
    job = rig.start()
    rehearsing, id = rig.trap("rehearse", "hold"), rig.hold(job, "upload")
    wait_until(rehearsing.exists, "the rehearsal, which runs beside the upload")

    async def details():
        handle = (await Client.connect(rig.cluster.state["temporal"])).get_workflow_handle(f"{job.name}/{id}")
        return (
            await handle.query("__temporal_workflow_metadata", result_type=WorkflowMetadata)
        ).current_details

    shown = wait_until(lambda: "MiB so far" in (text := asyncio.run(details())) and text, "the progress")
    # Nodes in the same state share a row.
    assert "`n2` | upload: " in shown and re.search(r"\| `n1`(, `n2`)? \| (upload|rehearse): ", shown)
    rig.release()
    assert job.outcome(id).state == "succeeded"
