"""Callers who are limited to some jobs. The first test walks the route table, so no route can be left out."""

import asyncio
import itertools
import re
import secrets
from datetime import UTC, datetime, timedelta
from types import SimpleNamespace
from unittest.mock import MagicMock

import pytest
from fastapi.routing import iter_route_contexts
from temporalio import workflow
from temporalio.client import Client as Temporal
from temporalio.contrib.pydantic import pydantic_data_converter
from temporalio.worker import Worker

from ranksnap.api.app import create_app
from ranksnap.api.client import Client
from ranksnap.api.schemas import NewCheckpoint, NewRestore, NewVerification
from ranksnap.model import events as ev
from ranksnap.model.access import TICKET_SECONDS, Scope, Ticket, Visitor, secret_digest, ticket_id
from ranksnap.model.audit import EventFilter
from ranksnap.model.errors import BadUsage, NotFound, Refused
from ranksnap.model.retention import NewPolicy, Policy
from ranksnap.temporal.uplink import TemporalUplink
from tests.cluster import wait_until
from tests.ledger import facts as f

LISTINGS = {
    *("GET /v1/jobs", "GET /v1/operations", "GET /v1/checkpoints", "GET /v1/retention/policies"),
    *("GET /v1/audit/events", "GET /v1/audit/gpu-locks", "GET /v1/usage"),
}
"""They tell of the caller's jobs, and of no other."""
OF_NO_JOB = {
    *("GET /v1/health", "GET /v1/caller", "GET /v1/nodes", "GET /v1/retention/default"),
    *("GET /v1/tokens", "POST /v1/tokens", "DELETE /v1/tokens/{name}"),
}
"""Any other route either names its subject in its path, or is closed to a limited caller."""
SUBJECTS = {"/v1/jobs/{job}": "job", "/v1/operations/{id}": "operation", "/v1/checkpoints/{id}": "checkpoint"}
NAMING_FIELDS = {"job": "job", "operation": "operation", "checkpoint": "checkpoint"}
"""The fields of bodies and queries that name something, which is then tried with another's."""
OTHER_FIELDS = {
    *(
        "stop",
        "dry_run",
        "files_only",
        "max_pause_seconds",
        "includes",
        "warm",
        "node_map",
        "gpu_map",
        "force",
    ),
    *("keep_last", "keep_seconds", "label", "at", "cursor", "limit", "state", "held", "live"),
    *("node", "gpu", "actor", "type", "outcome", "since", "until", "after", "ports", "shared"),
    *("name", "role", "owner", "namespace", "prefix", "expires"),
}
REQUIRED = {"node_map": {"n1": "n2"}, "name": "team.new", "role": "reader"}
NUMBERS = itertools.count(1)


def history(service, job, user, live=True):
    """A job with something in every table. Its node never answers."""
    number, keeper, by = next(NUMBERS), secrets.token_hex(8), {"job": job, "actor": user}
    service.record(
        f.joined("n1", 1, keeper, user, **by),
        f.requested(number, **by),
        f.step(number, "quiesce", "n1", gpus=("GPU-1",), **by),
        f.committed(number, **by),
        f.finished(number, **by),
        f.event(ev.RetentionSet(policy=Policy(keep_last=9)), **by),
        *([] if live else [f.left("n1", keeper=keeper, **by), f.removed(number, **by)]),
    )
    return SimpleNamespace(job=job, operation=f.op(number), checkpoint=f.op(number), keeper=keeper)


def ticket_of(service, user):
    async def vouch():
        temporal = await Temporal.connect(service.endpoints.temporal, data_converter=pydantic_data_converter)
        visitor = Visitor(user=user, node="n1", groups=(7,))
        await TemporalUplink(temporal, None).vouch(visitor, secret_digest(secret))

    secret = f"rst_{secrets.token_hex(8)}"
    asyncio.run(vouch())
    return secret


def token_for(service, role="admin", **limits):
    with service.client() as api:
        return api.create_token(f"t-{secrets.token_hex(4)}", role, Scope(**limits)).secret


@pytest.fixture(scope="module")
def routes():
    """Each with the names of the fields in its query and in its body."""
    app = create_app(MagicMock())
    document = app.openapi()

    def body_fields(spec):
        names = re.findall(r"#/components/schemas/(\w+)", str(spec.get("requestBody", "")))
        return {field for name in names for field in document["components"]["schemas"][name]["properties"]}

    found = {
        f"{verb.upper()} {path}": (
            {given["name"] for given in spec.get("parameters", ()) if given["in"] == "query"},
            body_fields(spec),
        )
        for path, verbs in document["paths"].items()
        for verb, spec in verbs.items()
    }
    served = {f"{verb} {r.path}" for r in iter_route_contexts(app.routes) for verb in r.methods}
    assert served - set(found) == {"GET /openapi.json", "HEAD /openapi.json"}
    return found


@pytest.fixture(scope="module")
def world(service):
    history(service, "team.job", "earlier", live=False)
    own = history(service, "team.job@pod:team", "pod:team")
    quiet = history(service, "team.quiet@pod:team", "pod:team", live=False)
    made = f.committed(number := next(NUMBERS), quiet.job)
    service.record(made)
    quiet.checkpoint = f.op(number)
    nothing = SimpleNamespace(job="missing", operation=f.op(0), checkpoint=f.op(0))
    return SimpleNamespace(
        own=own, quiet=quiet, foreign=history(service, "foreign", "stranger"), nothing=nothing
    )


@pytest.mark.parametrize("caller", ["ticket", "owner", "namespace", "prefix"])
def test_on_every_route_anothers_job_looks_like_one_that_does_not_exist(service, routes, world, caller):
    limits = {"owner": "pod:team", "namespace": "team", "prefix": "team."}
    secret = (
        ticket_of(service, "pod:team")
        if caller == "ticket"
        else token_for(service, **{caller: limits[caller]})
    )
    own, foreign, nothing = world.own, world.foreign, world.nothing
    with service.client() as admin, service.http(secret) as http:
        before = list(admin.events(EventFilter(job=foreign.job)))

        def ask(route, subject=own, **fields):
            (verb, path), (in_query, in_body) = route.split(), routes[route]
            kind = next((kind for start, kind in SUBJECTS.items() if path.startswith(start)), "job")
            path = re.sub(r"{\w+}", getattr(subject, kind), path)
            body = {name: value for name, value in (REQUIRED | fields).items() if name in in_body}
            query = {name: value for name, value in fields.items() if name in in_query}
            return http.request(verb, path, params=query, json=body if in_body else None)

        def as_if_missing(answer, kind):
            text = answer.text.replace(getattr(foreign, kind), getattr(nothing, kind))
            return answer.status_code, text

        for route, (in_query, in_body) in routes.items():
            kind = next((k for start, k in SUBJECTS.items() if route.split()[1].startswith(start)), None)
            if kind:
                refusal = ask(route, foreign)
                assert refusal.status_code == 404, route
                assert as_if_missing(refusal, kind) == as_if_missing(ask(route, nothing), kind), route
            elif route in LISTINGS:
                listed = ask(route, limit=1000).text
                assert own.job in listed and "foreign" not in listed and "stranger" not in listed, route
            elif route in OF_NO_JOB:
                assert not re.search("foreign|stranger", ask(route).text), route
            else:
                assert ask(route).status_code == 403, f"{route} is open to limited callers: list it above"
                continue
            assert in_query | in_body <= {*NAMING_FIELDS, *OTHER_FIELDS}, f"{route} has a new field"
            for field in (in_query | in_body) & set(NAMING_FIELDS):
                kind = NAMING_FIELDS[field]
                answers = (ask(route, **{field: getattr(whose, kind)}) for whose in (foreign, nothing))
                assert len({as_if_missing(answer, kind) for answer in answers}) == 1, (route, field)
        assert list(admin.events(EventFilter(job=foreign.job))) == before


def test_every_route_that_names_a_subject_serves_its_owner(service, routes, world):
    subject = SimpleNamespace(**vars(world.quiet) | {"job": "team.quiet"})
    with service.http(token_for(service, owner="pod:team")) as http:
        for route in sorted(routes, key=lambda route: route == "DELETE /v1/checkpoints/{id}"):
            verb, path = route.split()
            kind = next((kind for start, kind in SUBJECTS.items() if path.startswith(start)), None)
            if kind and not (kind == "job" and "/logs" in path):  # which wait for the node
                body = {name: value for name, value in REQUIRED.items() if name in routes[route][1]}
                answer = http.request(verb, re.sub(r"{\w+}", getattr(subject, kind), path), json=body)
                assert answer.status_code in (200, 202, 409), (route, answer.text)


def test_a_shared_name_means_the_callers_own_job_or_the_only_one_in_use(service):
    alices, bobs = history(service, "train", "alice"), history(service, "train@bob", "bob")
    with service.client(ticket_of(service, "bob")) as bob, service.client() as admin:
        assert (bob.job("train").name, [c.id for c in bob.checkpoints("train")]) == (
            bobs.job,
            [bobs.checkpoint],
        )
        with pytest.raises(NotFound, match="no job named train@alice"):
            bob.job("train@alice")
        with pytest.raises(Refused, match="Say which you mean: train@alice, train@bob"):
            admin.kill("train")
        assert (admin.job("train@alice").name, admin.job("train@alice").owner) == ("train", "alice")
        tried = admin.verify_checkpoint("train", NewVerification(checkpoint=alices.checkpoint))
        assert tried.job == "train"
        service.record(f.left("n1", keeper=alices.keeper), f.removed(int(alices.checkpoint[3:], 16)))
        assert admin.checkpoint("train", NewCheckpoint(dry_run=True)).job == "train@bob"
        (asked,) = wait_until(
            lambda: list(admin.events(EventFilter(job="train", type="operation_requested", actor="admin")))
        )
        assert asked.body.request.visitor_groups is None
        started = bob.verify_checkpoint("train")
        (asked,) = wait_until(
            lambda: list(admin.events(EventFilter(operation=started.id, type="operation_requested")))
        )
        assert (asked.actor, asked.body.request.visitor_groups) == ("bob", (7,))


def test_a_name_that_changed_hands_shows_nothing_of_its_earlier_owner(service):
    """As the first release allowed. The earlier owner's last checkpoint is committed after the change."""
    first, late, by = history(service, "passed", "carol", live=False), next(NUMBERS), {"job": "passed"}
    service.record(f.requested(late, **by, actor="carol"))
    then = datetime.now(UTC)
    service.record(f.joined("n2", 1, "k-dave", "dave", **by), f.committed(late, **by, actor="carol"))
    service.record(f.finished(late, **by, actor="carol"))
    with (
        service.client(ticket_of(service, "dave")) as dave,
        service.client(ticket_of(service, "carol")) as carol,
    ):
        assert [event.type for event in dave.events()] == ["node_joined"]
        assert [link.kind for link in dave.lineage("passed")] == ["start"]
        assert [
            *dave.checkpoints(),
            *dave.operations(),
            *dave.gpu_locks(),
            *carol.jobs(),
            *carol.events(),
        ] == []
        assert dave.job("passed").checkpoint is None
        for call in (
            lambda: dave.operation(first.operation),
            lambda: dave.stored_checkpoint(f.op(late)),
            lambda: dave.restore("passed", NewRestore(checkpoint=f.op(late))),
            lambda: dave.restore("passed"),
            lambda: dave.job("passed", then),
        ):
            with pytest.raises(NotFound):
                call()
        with pytest.raises(Refused, match="from before it was yours"):
            dave.set_policy("passed", NewPolicy(keep_last=1))


def test_a_namespaces_token_reaches_no_job_that_only_has_its_name(service):
    owners = {
        "ns.pod": "pod:ns",
        "ns.old": "container:7",
        "ns.forged": "eve",
        "ns2.pod": "pod:ns2",
        "n_.x": "pod:n",
    }
    for job, owner in owners.items():
        history(service, job, owner)
    for limits, expected in (({"namespace": "ns"}, ["ns.old", "ns.pod"]), ({"prefix": "n_"}, ["n_.x"])):
        with service.client(token_for(service, **limits)) as api:
            assert [job.name for job in api.jobs()] == expected
        assert sorted(job for job in owners if Scope(**limits).covers(job, owners[job])) == expected


def test_a_limited_token_makes_sees_and_revokes_none_that_is_wider(service):
    day = datetime.now(UTC) + timedelta(days=1)
    own = Scope(owner="erin", namespace="ns", prefix="ns.a", expires=day)
    wider = [{"owner": None}, {"owner": "frank"}, {"namespace": None}, {"prefix": "ns."}, {"prefix": None}]
    with service.client() as admin, service.client(admin.create_token("lead", "admin", own).secret) as lead:
        admin.create_token("unlimited", "reader")
        for change in [*wider, {"expires": None}, {"expires": day + timedelta(seconds=1)}]:
            with pytest.raises(Refused, match="cannot make a wider one"):
                lead.create_token("wider", "reader", own.replace(**change))
        lead.create_token("narrower", "operator", own.replace(prefix="ns.ab"))
        assert [token.name for token in lead.tokens()] == ["lead", "narrower"]
        with pytest.raises(NotFound):
            lead.revoke_token("unlimited")
        lead.revoke_token("narrower")
        admin.rebuild()
        assert lead.caller().scope() == own.scope()
    with service.client(ticket_of(service, "erin")) as user, pytest.raises(Refused, match="role admin"):
        user.create_token("mine", "reader", Scope(owner="erin"))


def test_a_token_expires(service):
    now = datetime.now(UTC)
    with pytest.raises(BadUsage, match="expired already"):
        token_for(service, expires=now)
    body = ev.TokenCreated(name="old", role="admin", digest=secret_digest("rs_old"), expires=now)
    service.record(f.event(body, job=ev.ACCESS_STREAM))
    with service.client("rs_old") as api, pytest.raises(Refused, match="the token old expired at"):
        api.caller()


def test_a_ticket_is_known_only_by_its_secret_and_is_renewed_when_refused(service):
    secret = ticket_of(service, "gina")
    with Client(service.endpoints.api, "rst_stale", renew={"rst_stale": secret}.get) as api:
        ticket = api.caller()
    assert (ticket.name, ticket.owner, ticket.expires - ticket.created) == (
        "gina",
        "gina",
        timedelta(seconds=TICKET_SECONDS),
    )
    with service.client(f"rst_{secret_digest(secret)}") as api, pytest.raises(Refused, match="is unknown"):
        api.caller()


@workflow.defn(sandboxed=False)
class OldTicket:
    """As the real workflow ended, ten minutes ago."""

    @workflow.run
    async def run(self) -> Ticket:
        now, visitor = workflow.now(), Visitor(user="hal", node="n1", groups=())
        return Ticket(name="hal", role="operator", owner="hal", created=now, expires=now, visitor=visitor)


async def test_a_ticket_expires(service):
    temporal = await Temporal.connect(service.endpoints.temporal, data_converter=pydantic_data_converter)
    async with Worker(temporal, task_queue="old", workflows=[OldTicket]):
        await temporal.execute_workflow(
            OldTicket.run, id=ticket_id(secret_digest("rst_old")), task_queue="old"
        )
    with service.client("rst_old") as api, pytest.raises(Refused, match="has expired"):
        api.caller()
