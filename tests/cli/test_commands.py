"""The commands on a real job, and the one trace that an operation leaves."""

import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from tests.cluster import wait_until

CALLER_TRACE, CALLER_SPAN = "4bf92f3577b34da6a3ce929d0e0e4736", "00f067aa0ba902b7"
JOB = ["sh", "-c", "printf 'ready \\033[1m\\n'; exec sleep 1000"]


@pytest.fixture
def collector():
    """An OTLP receiver. Its `spans` are pairs of a resource's attributes and a span."""

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            request = ExportTraceServiceRequest.FromString(
                self.rfile.read(int(self.headers["Content-Length"]))
            )
            for batch in request.resource_spans:
                resource = {pair.key: pair.value.string_value for pair in batch.resource.attributes}
                server.spans += [(resource, span) for scope in batch.scope_spans for span in scope.spans]
            self.send_response(200)
            self.send_header("Content-Length", "0")
            self.end_headers()

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.spans = []
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


def test_each_command_reports_what_it_did(lab):
    lab.start("shown", dict.fromkeys(["n1", "n2"], JOB))
    lab.wait_for_log("shown", "ready", count=2)
    logs = lab.ranksnap("logs", "shown")
    assert logs.stdout == "ready \x1b[1m\n" * 2
    assert sorted(logs.stderr.splitlines()) == ["==> n1 <==", "==> n2 <=="]

    assert lab.ranksnap("checkpoint", "shown", "--dry-run", "--json").json["checkpoint"] is None
    report = lab.ranksnap("checkpoint", "shown", "--stop", "--max-pause", "5m").stdout
    for words in (
        "succeeded in",
        "dump",
        "n1, n2",
        "pause:",
        "new in the store",
        "bandwidth:",
        "/workflows/",
    ):
        assert words in report
    listing = lab.ranksnap("ls", "shown", "--json").json
    (saved,) = (checkpoint["id"] for checkpoint in listing["checkpoints"])
    assert listing["jobs"][0]["state"] == "stopped"
    assert lab.ranksnap("show", saved).stdout.startswith(report.partition("Temporal UI")[0])

    restored = lab.ranksnap("restore", saved, "--map", "n1=n3", "--json").json
    assert (restored["state"], restored["checkpoint"]) == ("succeeded", saved)
    assert "running, 2 of 2 nodes live" in lab.ranksnap("show", "shown").stdout
    lineage = lab.ranksnap("audit", "lineage", "shown", "--json").json
    assert [(link["kind"], link["parent"], sorted(link["nodes"])) for link in lineage] == [
        ("start", None, ["n1", "n2"]),
        ("checkpoint", None, ["n1", "n2"]),
        ("restore", saved, ["n2", "n3"]),
    ]

    lab.ranksnap("kill", "shown")
    lab.ranksnap("rm", saved)
    (row,) = lab.ranksnap("ls", "shown").stdout.splitlines()[1:]
    assert row.split()[:2] == ["shown", "killed"]
    assert f"{saved} has been removed" in lab.ranksnap("show", saved).stdout


def test_one_trace_leads_from_the_caller_to_the_steps_on_each_node(collector, new_cluster):
    cluster = new_cluster()
    cluster.env["OTEL_EXPORTER_OTLP_ENDPOINT"] = f"http://127.0.0.1:{collector.server_port}"
    cluster.env["OTEL_BSP_SCHEDULE_DELAY"] = "200"
    cluster.up("--nodes", 2).start("traced", dict.fromkeys(["n1", "n2"], JOB))
    caller = {"TRACEPARENT": f"00-{CALLER_TRACE}-{CALLER_SPAN}-01"}
    assert cluster.ranksnap("checkpoint", "traced", "--json", env=caller).json["trace_id"] == CALLER_TRACE

    def paths_of_dumps():
        spans = {s.span_id: (r, s) for r, s in collector.spans if s.trace_id.hex() == CALLER_TRACE}
        paths = []
        for resource, span in spans.values():
            if resource["service.name"] == "ranksnap-agent" and span.name.endswith("dump"):
                services = [resource["service.name"]]
                while span.parent_span_id in spans:
                    resource, span = spans[span.parent_span_id]
                    services.append(resource["service.name"])
                if span.parent_span_id.hex() == CALLER_SPAN:
                    paths.append(list(dict.fromkeys(services)))
        return len(paths) == 2 and paths

    assert wait_until(paths_of_dumps) == [["ranksnap-agent", "ranksnap-server", "ranksnap-cli"]] * 2
    events = cluster.ranksnap("audit", "--job", "traced", "--json").json
    assert {event["trace_id"] for event in events if event["operation"]} == {CALLER_TRACE}
