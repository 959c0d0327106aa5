import json
import re
import subprocess
from pathlib import Path

import httpx
import pytest
import yaml

from tests.cluster import wait_until
from tests.debian import unpacked
from tests.observability.conftest import CALLER_SPAN, CALLER_TRACE

pytestmark = pytest.mark.root

ROOT = Path(__file__).parents[2]
ALERTS, DASHBOARD = ROOT / "infra/monitoring/alerts.yaml", ROOT / "infra/monitoring/dashboard.json"


def promtool(*arguments, stdin=None):
    program = unpacked("prometheus", "promtool") / "usr/bin/promtool"
    done = subprocess.run([program, *arguments], input=stdin, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


def test_one_trace_in_jaeger_leads_from_the_caller_to_the_steps_on_both_nodes(seen):
    def paths_to_dumps():
        answer = httpx.get(f"{seen.receiver.query}/api/traces/{CALLER_TRACE}", trust_env=False)
        (trace,) = answer.json()["data"] or [{"spans": []}]
        spans, paths = {span["spanID"]: span for span in trace["spans"]}, {}
        for span in spans.values():
            node = {tag["key"]: tag["value"] for tag in span["tags"]}.get("ranksnap.node")
            if node and span["operationName"].endswith("dump"):
                path = [span]
                while (parent := path[-1]["references"][0]["spanID"]) in spans:
                    path.append(spans[parent])
                services = [trace["processes"][step["processID"]]["serviceName"] for step in path]
                if parent == CALLER_SPAN:
                    paths[node] = list(dict.fromkeys(services)), " ".join(s["operationName"] for s in path)
        return len(paths) == 2 and paths

    for services, names in wait_until(paths_to_dumps, "the whole trace").values():
        assert services == ["ranksnap-agent", "ranksnap-server", "ranksnap-cli"]
        assert "Workflow:checkpoint" in names and "/v1/jobs/{job}/checkpoints" in names
    events = seen.lab.ranksnap("audit", "--operation", seen.saved["id"], "--json").json
    assert {event["trace_id"] for event in events} == {CALLER_TRACE}


def test_logs_are_json_with_trace_ids(seen):
    for name in ("server", "n2-agent"):
        lines = map(json.loads, (seen.lab.home / f"logs/{name}.log").read_text().splitlines())
        assert any(x.get("trace_id") == seen.failed["trace_id"] and "criu" in x["message"] for x in lines)


def test_every_metric_that_the_alerts_the_dashboard_and_the_manual_name_exists(seen):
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
