"""What only checks says so, and what would be obeyed in part is refused."""

import re
import secrets
from typing import get_args

import pytest
from temporalio.api.sdk.v1 import WorkflowMetadata
from temporalio.client import Client, WorkflowFailureError

from ranksnap.kubernetes import status
from ranksnap.kubernetes.resources import Resource
from ranksnap.model import request_reading
from ranksnap.model.operation import Kind, OperationRequest
from tests.ledger import facts as f


def request_for(job, kind="checkpoint", **fields):
    return {"id": f"op-{secrets.token_hex(8)}", "kind": kind, "job": job} | fields


async def refusal(temporal, workflow, *sent):
    id = f"{sent[0]['job']}/{sent[0]['id']}" if sent and "id" in sent[0] else secrets.token_hex(8)
    with pytest.raises(WorkflowFailureError) as raised:
        await temporal.execute_workflow(workflow, args=sent, id=id, task_queue="ranksnap")
    assert raised.value.cause.type == "refused"
    return raised.value.cause.message


@pytest.mark.timeout(120)
async def test_a_temporal_client_that_misspells_a_field_is_refused_at_once(service):
    temporal, job = await Client.connect(service.endpoints.temporal), service.job(size=1)
    for kind in get_args(Kind):
        said = await refusal(temporal, kind, request := request_for(job, kind, Stop=True))
        assert "no field 'Stop' (did you mean 'stop'?)" in said
        with service.client() as api:
            recorded = api.operation(request["id"])
        assert (recorded.state, recorded.error, recorded.steps) == ("refused", said, ())
    assert "'dry_run' is only for" in await refusal(temporal, "kill", request_for(job, "kill", dry_run=True))
    assert "another workflow" in await refusal(temporal, "kill", request_for(job))
    assert "stop: Input should be" in await refusal(temporal, "checkpoint", request_for(job, stop="soon"))
    assert "'ID' (did you mean 'id'?)" in await refusal(temporal, "checkpoint", {"ID": f.op(1), "job": job})
    for sent in ([], [job]):
        assert "must be an object" in await refusal(temporal, "checkpoint", *sent)


def test_a_later_releases_request_is_refused_only_if_it_asks_for_something_new():
    whole = OperationRequest(**request_for("train")).model_dump(mode="json")
    assert request_reading.read(whole | {"new": None, "newer": []}, "checkpoint")[1] is None
    assert "no field 'new'" in request_reading.read(whole | {"new": True}, "checkpoint")[1]
    assert "no field 'Stop'" in request_reading.read(request_for("train", Stop=False), "checkpoint")[1]


async def test_a_dry_run_is_labelled_wherever_it_appears(service):
    job = service.job()
    ended = service.ranksnap("checkpoint", job, "--dry-run", "--json", check=False)
    id = ended.json["id"]
    assert ended.json["dry_run"] is True and "checkpoint (dry run) refused" in ended.stderr
    assert service.ranksnap("checkpoint", "ghost", "--dry-run", "--json", check=False).json["dry_run"] is True
    service.record(f.event(f.step(0, "preflight", "n1").body, id, job))
    shown = service.ranksnap("show", id).stdout
    assert all(words in shown for words in ("checkpoint (dry run)", "Nothing was saved", "\n(dry run)  "))
    assert "<title>checkpoint (dry run)" in service.ranksnap("show", id, "--html", "-").stdout
    assert "checkpoint (dry run)" in service.ranksnap("ls", job, "--operations").stdout
    assert service.ranksnap("audit", "--operation", id).stdout.count("(dry run)") == 2
    assert f"checkpoint (dry run) {id}" in (service.home / "logs/server.log").read_text()
    with service.http(service.endpoints.token) as http, service.client() as api:
        assert re.search(
            r'operations_total{kind="dry_run",outcome="refused"} [1-9]', http.get("/metrics").text
        )
        operation = api.operation(id).replace(state="succeeded", error=None)

    handle = (await Client.connect(service.endpoints.temporal)).get_workflow_handle(f"{job}/{id}")
    assert await (await handle.describe()).static_summary() == f"checkpoint (dry run) of {job}"
    details = await handle.query("__temporal_workflow_metadata", result_type=WorkflowMetadata)
    assert "This is a dry run" in details.current_details

    metadata = {"namespace": "team", "name": "try", "uid": "1", "resourceVersion": "1"}
    said = status.of_operation(Resource(kind="Checkpoint", metadata=metadata, spec={"job": job}), operation)
    assert (said.dry_run, said.conditions[1].reason) == (True, "DryRunSucceeded")
