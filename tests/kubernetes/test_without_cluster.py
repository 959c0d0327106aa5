"""What the webhook and the controller decide. The other files show that Kubernetes accepts it."""

import base64
import json
import re
from datetime import UTC, datetime
from pathlib import Path, PurePosixPath

import httpx
import pytest

from ranksnap.kubernetes import status
from ranksnap.kubernetes.pods import NodeFolders
from ranksnap.kubernetes.resources import Resource
from ranksnap.kubernetes.webhook import MAX_REVIEW_BYTES, create_app
from ranksnap.model.operation import Operation
from ranksnap.node.linux import wire
from tests.cluster import Cluster
from tests.kubernetes.control_plane import INFRA
from tests.kubernetes.pods import REFUSED, RUN, pod


@pytest.fixture
async def webhook():
    app = create_app(NodeFolders(PurePosixPath("/client"), PurePosixPath("/socket")))
    async with httpx.AsyncClient(transport=httpx.ASGITransport(app), base_url="http://webhook") as http:
        yield http


async def review(webhook, pod):
    request = {"uid": "1", "namespace": "team", "object": pod}
    return (await webhook.post("/mutate", json={"request": request})).json()["response"]


async def test_a_labelled_pod_is_wrapped_once_and_its_variables_are_only_added_to(webhook):
    wrapped = [*RUN, "--job=team.train", "--nodes=4", "--include=/$$(HOME)", "--", "python"]
    for command in (["python"], wrapped):
        container = {"command": command, "env": [{"name": "UCX_TLS", "value": "rc"}]}
        answer = await review(webhook, pod({"nodes": "4", "include": "/$(HOME)"}, container))
        patch = {change["path"]: change["value"] for change in json.loads(base64.b64decode(answer["patch"]))}
        assert patch["/spec/containers/0/command"] == wrapped
        assert patch["/spec/containers/0/env/-"] == {"name": "RANKSNAP_NODE_DIR", "value": "/run/ranksnap"}
        assert [volume["hostPath"]["path"] for volume in patch["/spec/volumes"]] == ["/client", "/socket"]


async def test_a_pod_that_could_not_be_checkpointed_is_refused_and_so_is_what_is_no_review(webhook):
    for refused, remedy in REFUSED:
        answer = await review(webhook, refused)
        assert not answer["allowed"] and remedy in answer["status"]["message"]
    for body, code in ((b"[]", 400), (b"[" * 100_000, 400), (b" " * (MAX_REVIEW_BYTES + 1), 413)):
        assert (await webhook.post("/mutate", content=body)).status_code == code


@pytest.mark.parametrize(
    ("state", "phase", "true"),
    [
        ("running", "Running", {"Accepted"}),
        ("succeeded", "Succeeded", {"Accepted", "Complete"}),
        ("rolled_back", "RolledBack", {"Accepted", "Failed"}),
    ],
)
def test_a_status_says_how_its_operation_stands(state, phase, true):
    metadata = {"namespace": "team", "name": "a", "uid": "1", "resourceVersion": "1"}
    resource = Resource.model_validate({"kind": "Checkpoint", "metadata": metadata, "spec": {"job": "train"}})
    facts = {"id": "op-1", "kind": "checkpoint", "job": "team.train", "actor": "controller"}
    told = status.of_operation(resource, Operation(**facts, state=state, requested=datetime.now(UTC)))
    assert (told.phase, {c.type for c in told.conditions if c.status == "True"}) == (phase, true)
    events = {news.reason: news.warning for news in status.news(resource.status, told)}
    assert events == {"Started": False} | ({} if state == "running" else {phase: "Failed" in true})
    assert list(status.news(told, told)) == []


def test_the_manual_begins_with_the_warm_start_in_ten_lines_and_shows_only_what_the_tests_apply():
    shown = re.findall(
        r"^```yaml\n(.*?)^```", (INFRA.parents[1] / "docs/kubernetes.md").read_text(), re.M | re.S
    )
    examples = {file.name: file.read_text() for file in INFRA.glob("examples/*")}
    assert shown[0] == examples["warm-start.yaml"] and shown[0].count("\n") <= 10
    assert all(any(block in text for text in examples.values()) for block in shown)
    tests = "".join(file.read_text() for file in Path(__file__).parent.glob("*.py") if file != Path(__file__))
    assert [name for name in examples if f'"{name}"' not in tests] == []


def test_a_pod_asks_the_next_agent_if_its_own_goes_away_before_the_job_has_started(tmp_path):
    pod = Cluster(tmp_path, node_dir=tmp_path)
    with wire.listen(tmp_path / "agent.sock", 0o600) as listener:
        listener.settimeout(60)
        with pod.spawn("run", "--job=team.train", "true", env={"KUBERNETES_SERVICE_HOST": "set"}) as run:
            for answer in (None, wire.Failed(kind="error", error="the next agent has heard it")):
                with listener.accept()[0] as connection:
                    assert b"team.train" in wire.receive(connection).data
                    if answer:
                        wire.send_json(connection, answer)
            assert "the next agent has heard it" in run.communicate()[1]
