"""What a workflow carries for Temporal's UI, and starting one as a scheduler would."""

import json
import secrets

import pytest
from temporalio.api.sdk.v1 import WorkflowMetadata
from temporalio.client import Client

pytestmark = pytest.mark.root


async def test_activities_have_summaries_payloads_are_json_with_no_secret_and_details_name_each_node(seen):
    client = await Client.connect(seen.lab.state["temporal"])
    handle = client.get_workflow_handle(f"train/{seen.saved['id']}")
    summaries, inputs = set(), []
    async for event in handle.fetch_history_events():
        if event.HasField("activity_task_scheduled_event_attributes"):
            summaries.add(json.loads(event.user_metadata.summary.data or "null"))
            inputs += [
                json.loads(p.data) for p in event.activity_task_scheduled_event_attributes.input.payloads
            ]
    assert {"dump on n1", "upload on n2"} <= summaries
    assert not any(
        secret in json.dumps(inputs) for secret in (seen.lab.state["token"], "OTEL_", "sleep 1000", "argv")
    )
    found = (await handle.describe()).search_attributes
    assert (found["RanksnapCheckpoint"], sorted(found["RanksnapNode"])) == ([seen.saved["id"]], ["n1", "n2"])
    details = await handle.query("__temporal_workflow_metadata", result_type=WorkflowMetadata)
    assert all(words in details.current_details for words in ("`n1`", "`n2`", ": done"))


async def test_a_scheduler_can_start_a_checkpoint_with_only_a_temporal_client(seen):
    client, id = await Client.connect(seen.lab.state["temporal"]), f"op-{secrets.token_hex(8)}"
    request = {"id": id, "kind": "checkpoint", "job": "train", "actor": "scheduler", "dry_run": True}
    finished = await client.execute_workflow("checkpoint", request, id=f"train/{id}", task_queue="ranksnap")
    assert finished["outcome"] == "succeeded"
    assert seen.lab.ranksnap("show", id, "--json").json["actor"] == "scheduler"
