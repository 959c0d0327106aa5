import asyncio
import json
import re
import subprocess
from concurrent.futures import ThreadPoolExecutor

import asyncpg
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from ranksnap.api.client import Client
from ranksnap.api.schemas import MAX_BODY_BYTES, MAX_PAGE, NewCheckpoint
from ranksnap.lab.endpoints import Endpoints, port_of
from ranksnap.model.audit import EventFilter
from ranksnap.model.errors import BadUsage, NotFound, Refused, Unavailable
from ranksnap.model.events import OperationFinished
from tests.cluster import wait_until
from tests.ledger import facts as f

ROLES = ("reader", "operator", "admin")
PROMISED = {
    "reader": [
        "GET /v1/jobs",
        "GET /v1/jobs/{job}",
        "GET /v1/jobs/{job}/lineage",
        "GET /v1/operations",
        "GET /v1/operations/{id}",
        "GET /v1/operations/{id}/progress",
        "GET /v1/checkpoints",
        "GET /v1/checkpoints/{id}",
        "GET /v1/audit/events",
        "GET /v1/audit/gpu-locks",
        "GET /v1/audit/verification",
        "GET /v1/retention/policies",
        "GET /v1/retention/default",
        "GET /v1/jobs/{job}/retention",
        "GET /v1/nodes",
        "GET /v1/caller",
        "GET /v1/usage",
        "GET /metrics",
    ],
    "operator": [
        "GET /v1/jobs/{job}/logs",
        "POST /v1/jobs/{job}/logs/reads",
        "POST /v1/jobs/{job}/checkpoints",
        "POST /v1/jobs/{job}/restores",
        "POST /v1/jobs/{job}/replicas",
        "POST /v1/jobs/{job}/verifications",
        "POST /v1/jobs/{job}/migrations",
        "POST /v1/jobs/{job}/kills",
        "POST /v1/operations/{id}/cancellation",
        "DELETE /v1/checkpoints/{id}",
        "GET /v1/operations/{id}/logs",
        "PUT /v1/jobs/{job}/retention",
        "DELETE /v1/jobs/{job}/retention",
        "POST /v1/jobs/{job}/retention/runs",
        "PUT /v1/checkpoints/{id}/pin",
        "DELETE /v1/checkpoints/{id}/pin",
    ],
    "admin": [
        "POST /v1/recovery/previews",
        "POST /v1/recovery/runs",
        "POST /v1/audit/rebuilds",
        "GET /v1/tokens",
        "POST /v1/tokens",
        "DELETE /v1/tokens/{name}",
        "PUT /v1/retention/default",
        "DELETE /v1/nodes/{node}",
        "POST /v1/trials",
        "GET /v1/trials/{name}",
        "POST /v1/trials/{name}/cancellation",
        "POST /v1/imports",
        "POST /v1/imports/{id}/commit",
    ],
}


@pytest.fixture(scope="module")
def http(service):
    with service.http(service.endpoints.token) as http:
        yield http


@pytest.fixture(scope="module")
def api(service):
    with service.client() as api:
        yield api


@pytest.fixture(scope="module")
def routes(http):
    paths = http.get("/openapi.json").json()["paths"]
    return {f"{verb.upper()} {path}": spec for path, verbs in paths.items() for verb, spec in verbs.items()}


def problem(response, status):
    assert response.status_code == status, response.text
    assert response.headers["content-type"] == "application/problem+json"
    assert response.json()["status"] == status
    return response.json()["detail"]


def test_every_route_but_health_needs_a_token_with_its_role(service, api, routes):
    assert set(routes) == {"GET /v1/health", *(route for listed in PROMISED.values() for route in listed)}
    secrets = [api.create_token(f"matrix-{role}", role).secret for role in ROLES]
    with service.http() as stranger:
        assert stranger.get("/v1/health").status_code == 200
        problem(stranger.get("/openapi.json"), 401)
        for needed, role in enumerate(ROLES):
            for route in PROMISED[role]:
                verb, path = route.format(job="none", id=f.op(0), name="none", node="none").split()
                for headers in (
                    {},
                    {"Authorization": "Bearer wrong"},
                    {"Authorization": f"Basic {secrets[2]}"},
                ):
                    response = stranger.request(verb, path, headers=headers, content="{")
                    problem(response, 401)
                    assert response.headers["www-authenticate"] == "Bearer"
                for held, secret in enumerate(secrets):
                    response = stranger.request(verb, path, headers={"Authorization": f"Bearer {secret}"})
                    assert response.status_code in ((403,) if held < needed else (200, 404, 422)), (
                        route,
                        held,
                    )
    forbidden = [
        e.body.path for e in api.events(EventFilter(actor="matrix-operator")) if e.body.status == 403
    ]
    assert forbidden == [
        "/v1/recovery/previews",
        "/v1/recovery/runs",
        "/v1/audit/rebuilds",
        "/v1/tokens",
        "/v1/tokens",
        "/v1/tokens/none",
        "/v1/retention/default",
        "/v1/nodes/none",
        "/v1/trials",
        "/v1/trials/none",
        "/v1/trials/none/cancellation",
        "/v1/imports",
        f"/v1/imports/{f.op(0)}/commit",
    ]
    assert {event.body.status for event in api.events(EventFilter(actor="(anonymous)"))} == {401}


async def test_a_token_names_the_actor_until_it_is_revoked_and_is_never_stored(service, api):
    secret = api.create_token("slurm", "operator").secret
    with pytest.raises(Refused, match="already a token"):
        api.create_token("slurm", "admin")
    with service.client(secret) as slurm:
        assert slurm.wait(slurm.checkpoint(service.job()).id).actor == "slurm"
        api.revoke_token("slurm")
        with pytest.raises(Refused, match="unknown or revoked"):
            list(slurm.jobs())
    assert {event.body.digest for event in api.events(EventFilter(type="token_created"))} == {""}
    database = await asyncpg.connect(service.endpoints.database)
    everything = await database.fetchval("SELECT schema_to_xml('public', true, false, '')::text")
    await database.close()
    assert "slurm" in everything
    assert secret not in everything
    assert service.endpoints.token not in everything


def test_twenty_triggers_with_one_key_make_one_operation(service, http, api):
    job = service.job()

    def trigger(body, key="preempt-1"):
        return http.post(f"/v1/jobs/{job}/checkpoints", json=body, headers={"Idempotency-Key": key})

    with ThreadPoolExecutor(20) as pool:
        answers = list(pool.map(trigger, [{}] * 20))
    assert {answer.status_code for answer in answers} == {202}
    (id,) = {answer.json()["id"] for answer in answers}
    assert http.get(answers[0].headers["location"]).json()["id"] == id
    api.wait(id)
    assert trigger({"stop": False}).json()["id"] == id
    assert "another request" in problem(trigger({"stop": True}), 422)
    assert [operation.id for operation in api.operations(job)] == [id]
    assert trigger({}, key="preempt-2").json()["id"] != id


def test_progress_is_streamed_until_the_operation_ends(service, api):
    job = service.job(size=1)
    started = api.checkpoint(job)
    stream = api.progress(started.id)
    assert next(stream).state == "running"
    service.record(f.event(OperationFinished(outcome="failed"), started.id, job))
    assert [*stream][-1].state != "running"
    with pytest.raises(Refused, match="has ended"):
        api.cancel(started.id)


@pytest.mark.full
async def test_a_wait_outlasts_an_admission_that_is_slower_than_the_answer(service, api):
    job = service.job()
    database = await asyncpg.connect(service.endpoints.database)
    await database.execute("BEGIN; LOCK events IN EXCLUSIVE MODE")
    id = api.checkpoint(job).id
    with pytest.raises(NotFound):
        api.operation(id)
    waiting = asyncio.create_task(asyncio.to_thread(api.wait, id))
    await asyncio.wait([waiting], timeout=1)
    await database.close()
    assert (await waiting).state == "refused"
    with pytest.raises(NotFound):
        api.wait(f.op(0))


async def test_an_operation_whose_last_event_postgresql_refuses_still_frees_its_job(service, api):
    job = service.job()
    database = await asyncpg.connect(service.endpoints.database)
    await database.execute(
        f"ALTER TABLE events ADD CHECK (stream <> '{job}' OR body NOT LIKE '%\"warnings\":[]%')"
    )
    await database.close()
    assert "operation_finished is missing" in api.wait(api.checkpoint(job).id).error
    assert api.job(job).operation is None


def test_text_with_line_separators_crosses_the_stream_whole(service, api):
    job, text = service.job(), "a\u2028b\x85c\r\n\ndata: d"
    service.record(f.requested(7, job=job), f.finished(7, "failed", text, job=job))
    assert api.wait(f.op(7)).error == text


def test_what_does_not_exist_is_named_and_the_refusal_is_recorded(service, api):
    with pytest.raises(NotFound, match="no job named ghost"):
        api.checkpoint("ghost")
    with pytest.raises(NotFound, match="has no checkpoint"):
        api.restore(service.job())
    with pytest.raises(NotFound, match="has no checkpoint to verify"):
        api.verify_checkpoint(service.job())
    with pytest.raises(BadUsage, match="not a valid job name"):
        api.checkpoint("../tokens", NewCheckpoint())
    (denied,) = api.events(EventFilter(job="ghost"))
    assert (denied.actor, denied.type, denied.body.status) == ("admin", "request_denied", 404)


def test_input_past_a_limit_or_of_the_wrong_shape_is_refused(service, http, api):
    job = service.job()
    path = f"/v1/jobs/{job}/checkpoints"
    for name in ("a; rm -rf", "x" * 10_000, "%00", f.op(1)):
        assert "not a valid" in problem(http.post(f"/v1/jobs/{name}/checkpoints", json={}), 422)
    problem(http.post("/v1/jobs/..%2Fx/checkpoints", json={}), 404)
    assert "stopp" in problem(http.post(path, json={"stopp": True}), 422)
    problem(http.post(path, content=b" " * (MAX_BODY_BYTES + 1)), 413)
    problem(http.post(path, content=iter([b" " * MAX_BODY_BYTES, b"{}"])), 413)
    problem(http.post(path, json={}, headers={"Idempotency-Key": "k" * 256}), 422)
    problem(http.get("/v1/jobs", params={"limit": MAX_PAGE + 1}), 422)
    problem(http.get("/v1/audit/events", params={"since": "2026-03-01T12:00"}), 422)
    problem(http.put(path), 405)
    assert list(api.operations(job)) == []


def test_cursors_walk_a_listing(service, http):
    made = {service.job() for _ in range(5)}
    pages = [http.get("/v1/jobs?limit=2").json()]
    while cursor := pages[-1]["next"]:
        pages.append(http.get("/v1/jobs", params={"limit": 2, "cursor": cursor}).json())
    names = [job["name"] for page in pages for job in page["items"]]
    assert len(pages) >= 3
    assert made <= set(names)
    assert names == sorted(set(names))


def test_no_request_makes_the_server_fail(service, http, routes):
    job = service.job()
    edges = ["0001-01-01T00:00+23:00", "9999-12-31T23:59-23:00", "0001-01-01T00:00Z", "9" * 30, "\0", job]
    words = st.sampled_from(edges) | st.text(max_size=8)
    fields = st.sampled_from(
        ["max_pause_seconds", "checkpoint", "node_map", "gpu_map", "name", "role", "\udc80"]
    )
    values = st.recursive(
        st.floats() | st.integers() | words | st.just("\udc80"),
        lambda inner: st.dictionaries(words, inner),
        max_leaves=3,
    )

    @settings(
        max_examples=150,
        deadline=None,
        database=None,
        derandomize=True,
        suppress_health_check=list(HealthCheck),
    )
    @given(st.sampled_from(sorted(routes)), st.data())
    def ask(route, data):
        verb, path = route.split()
        names = [p["name"] for p in routes[route].get("parameters", ()) if p["in"] == "query"]
        query = data.draw(st.dictionaries(st.sampled_from(names or ["unknown"]), words, max_size=2))
        body = data.draw(st.binary(max_size=8) | st.dictionaries(fields, values, max_size=2).map(json.dumps))
        path = re.sub("{id}", f.op(0), re.sub("{job}|{name}|{node}", job, path)).partition("/logs")[0]
        path = path.replace(job, "none") if verb == "POST" else path
        response = http.request(
            verb, path, params=query, content=body, headers={"Content-Type": "application/json"}
        )
        assert response.status_code < 500, response.text

    ask()
    for edge in edges:
        for path in ("/v1/audit/events?since=", "/v1/audit/events?until=", f"/v1/jobs/{job}?at="):
            route, name = path.rstrip("=").split("?")
            assert http.get(route, params={name: edge}).status_code < 500, (path, edge)


def test_a_second_server_serves_tls_that_the_client_checks(service, tmp_path, monkeypatch):
    certificate, key = tmp_path / "certificate.pem", tmp_path / "key.pem"
    make = "openssl req -x509 -newkey ed25519 -nodes -subj /CN=test -addext subjectAltName=IP:127.0.0.1"
    subprocess.run([*make.split(), "-keyout", key, "-out", certificate], check=True, capture_output=True)
    url = f"https://127.0.0.1:{port_of(Endpoints.choose().api)}"
    options = ("--tls-certificate", certificate, "--tls-key", key)

    def answer():
        try:
            with Client(url, service.endpoints.token) as api:
                return str(api.verify())
        except Unavailable as error:
            return "" if re.search("refused|timed out", str(error)) else str(error)

    with service.spawn("server", *options, env={"RANKSNAP_API": url}) as server:
        try:
            assert "certificate verify failed" in wait_until(answer)
            monkeypatch.setenv("SSL_CERT_FILE", str(certificate))
            assert "intact=True" in answer()
        finally:
            server.terminate()
        assert "Traceback" not in server.communicate(timeout=30)[1]
    assert server.returncode == 0
