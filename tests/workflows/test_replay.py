"""Workflows that were started by an earlier release still run. `record_histories.py` adds to them."""

import base64
import gzip
import json
import secrets

import pytest
from temporalio import workflow
from temporalio.client import Client, WorkflowFailureError, WorkflowHistory
from temporalio.contrib.pydantic import pydantic_data_converter
from temporalio.worker import Replayer, UnsandboxedWorkflowRunner, Worker

from ranksnap.model.errors import RanksnapError
from ranksnap.settings import Settings
from ranksnap.temporal.server import WORKFLOWS, sandbox, server_worker
from ranksnap.workflows import checkpoint
from tests.workflows.impure import Impure
from tests.workflows.record_histories import HISTORIES


async def failures(files, runner=None):
    """One replayer for all, since making one takes longer than a replay."""

    async def histories():
        for file in files:
            yield WorkflowHistory.from_json(file.name, gzip.decompress(file.read_bytes()).decode())

    replayer = Replayer(
        workflows=WORKFLOWS,
        data_converter=pydantic_data_converter,
        workflow_runner=runner or sandbox(),
        workflow_failure_exception_types=[RanksnapError],
    )
    async with replayer.workflow_replay_iterator(histories()) as results:
        return {result.history.workflow_id: result.replay_failure async for result in results}


async def test_every_recorded_history_replays():
    files = sorted(HISTORIES.iterdir())
    assert await failures(files) == dict.fromkeys(file.name for file in files)


async def test_a_workflow_that_began_with_a_misspelt_field_before_those_were_refused_goes_on(tmp_path):
    history = json.loads(gzip.decompress((HISTORIES / "1-checkpoint.json.gz").read_bytes()))
    (payload,) = history["events"][0]["workflowExecutionStartedEventAttributes"]["input"]["payloads"]
    request = json.loads(base64.b64decode(payload["data"])) | {"Stop": True}
    payload["data"] = base64.b64encode(json.dumps(request).encode()).decode()
    (file := tmp_path / "misspelt").write_bytes(gzip.compress(json.dumps(history).encode()))
    assert await failures([file]) == {"misspelt": None}


def test_every_kind_of_workflow_has_a_history():
    firsts = (json.loads(gzip.decompress(file.read_bytes()))["events"][0] for file in HISTORIES.iterdir())
    recorded = {first["workflowExecutionStartedEventAttributes"]["workflowType"]["name"] for first in firsts}
    assert recorded == {workflow._Definition.must_from_class(kind).name for kind in WORKFLOWS}


async def test_a_change_to_the_order_of_steps_is_caught(monkeypatch):
    async def skip(saga):
        pass

    monkeypatch.setattr(checkpoint, "_quiesce", skip)
    (failure,) = (await failures([HISTORIES / "1-checkpoint.json.gz"], UnsandboxedWorkflowRunner())).values()
    assert isinstance(failure, workflow.NondeterminismError)


async def test_the_servers_sandbox_stops_a_workflow_that_reads_the_clock(temporal_address):
    client, queue = await Client.connect(temporal_address), secrets.token_hex(4)
    runner = server_worker(client, None, None, Settings()).config()["workflow_runner"]
    options = {"workflow_runner": runner, "workflow_failure_exception_types": [Exception]}
    async with Worker(client, task_queue=queue, workflows=[Impure], **options):
        with pytest.raises(WorkflowFailureError) as raised:
            await client.execute_workflow(Impure.run, id=queue, task_queue=queue)
    assert "time.time" in str(raised.value.cause)
