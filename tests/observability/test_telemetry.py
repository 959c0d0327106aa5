import asyncio
import json
import re
import subprocess
from pathlib import Path

import httpx
import pytest
import yaml

from ranksnap.ledger import Ledger
from ranksnap.model.bandwidth import Bandwidth
from ranksnap.model.events import BandwidthMeasured, NewEvent
from tests.cluster import wait_until
from tests.debian import unpacked
from tests.observability.conftest import CALLER_SPAN, CALLER_TRACE
from tests.observability.jaeger import jaeger

pytestmark = pytest.mark.root

ROOT = Path(__file__).parents[2]
ALERTS, DASHBOARD = ROOT / "infra/monitoring/alerts.yaml", ROOT / "infra/monitoring/dashboard.json"


def promtool(*arguments, stdin=None):
    program = unpacked("prometheus", "promtool") / "usr/bin/promtool"
    done = subprocess.run([program, *arguments], input=stdin, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


def paths_to_dumps(seen):
    """For each node, the spans from its dump up to the caller's."""

    def found():
        spans, paths = {s["id"]: s for s in seen.receiver.spans[:] if s["traceId"] == CALLER_TRACE}, {}
        for span in spans.values():
            if (node := span["tags"].get("ranksnap.node")) and span["name"].endswith("dump"):
                path = [span]
                while (parent := path[-1]["parentId"]) in spans:
                    path.append(spans[parent])
                if parent == CALLER_SPAN:
                    paths[node] = path
        return len(paths) == 2 and list(paths.values())

    return wait_until(found, "the whole trace")


def test_one_trace_leads_from_the_caller_to_the_steps_on_both_nodes(seen):
    for path in paths_to_dumps(seen):
        services = dict.fromkeys(span["tags"]["service.name"] for span in path)
        assert list(services) == ["ranksnap-agent", "ranksnap-server", "ranksnap-cli"]
        names = " ".join(span["name"] for span in path)
        assert "Workflow:checkpoint" in names and "/v1/jobs/{job}/checkpoints" in names
    events = seen.lab.ranksnap("audit", "--operation", seen.saved["id"], "--json").json
    assert {event["trace_id"] for event in events} == {CALLER_TRACE}


@pytest.mark.full
def test_jaeger_shows_that_trace(seen, tmp_path):
    wanted = {(span["id"], span["parentId"]) for path in paths_to_dumps(seen) for span in path}

    def shown():
        traces = httpx.get(f"{url}/api/traces/{CALLER_TRACE}", trust_env=False).json()["data"] or []
        return {(s["spanID"], to["spanID"]) for t in traces for s in t["spans"] for to in s["references"]}

    with jaeger(tmp_path, seen.receiver.spans[:]) as url:
        wait_until(lambda: wanted <= shown(), "the whole trace")


def test_logs_are_json_with_trace_ids(seen):
    for name in ("server", "n2-agent"):
        lines = map(json.loads, (seen.lab.home / f"logs/{name}.log").read_text().splitlines())
        assert any(x.get("trace_id") == seen.failed["trace_id"] and "criu" in x["message"] for x in lines)


async def record_a_verdict(database):
    """The lab's own readings are too brief to be sure of one, and a job without one has no ratio."""
    ledger = Ledger(database)
    measured = BandwidthMeasured(bandwidth=Bandwidth(ratio=1, verdict="comparable"))
    await ledger.append([NewEvent.now("train", measured, "admin")])
    await ledger.close()


def test_every_metric_that_the_alerts_the_dashboard_and_the_manual_name_exists(seen):
    asyncio.run(record_a_verdict(seen.lab.services.start("postgres").database))
    headers = {"Authorization": f"Bearer {seen.lab.state['token']}"}
    text = httpx.get(f"{seen.lab.state['api']}/metrics", headers=headers, trust_env=False).text
    promtool("check", "metrics", stdin=text)
    assert 'ranksnap_operations_total{kind="checkpoint",outcome="rolled_back"} 1.0' in text
    served = set(re.findall(r"^(?:# TYPE )?(ranksnap_\w+)", text, re.MULTILINE))
    for file in (ALERTS, DASHBOARD, ROOT / "docs/monitoring.md"):
        named = set(re.findall(r"\branksnap_\w+", file.read_text())) - {"ranksnap_job"}
        assert named and named <= served, file
    wait_until(lambda: {"ranksnap.pause", "ranksnap.job.unsaved"} <= seen.receiver.metrics, "metrics by OTLP")


def test_promtool_accepts_the_rules_and_the_dashboards_queries_and_the_alerts_fire(tmp_path):
    queries = [t["expr"] for panel in json.loads(DASHBOARD.read_text())["panels"] for t in panel["targets"]]
    rules = [{"record": f"panel{number}", "expr": query} for number, query in enumerate(queries)]
    (panels := tmp_path / "panels.yaml").write_text(yaml.dump({"groups": [{"name": "a", "rules": rules}]}))
    promtool("check", "rules", ALERTS, panels)
    promtool("test", "rules", Path(__file__).with_name("alerts_test.yaml"))


def test_the_server_applies_a_retention_policy_by_itself(seen):
    seen.lab.start("pruned", {"n1": ["sleep", "1000"]})
    seen.lab.ranksnap("retention", "set", "pruned", "--keep-last", 1)
    _, newest = (seen.lab.ranksnap("checkpoint", "pruned", "--json").json["id"] for _ in range(2))

    def kept():
        return [saved["id"] for saved in seen.lab.ranksnap("ls", "pruned", "--json").json["checkpoints"]]

    wait_until(lambda: kept() == [newest], "the older checkpoint to go")
