import ssl
from importlib.metadata import version

import asyncpg
import httpx
import pytest
import yaml

from ranksnap.api.client import Client
from ranksnap.kubernetes.resources import Spec, Status
from ranksnap.settings import KEYS
from tests.cluster import wait_until
from tests.kubernetes.conftest import VALUES
from tests.kubernetes.containers import running
from tests.kubernetes.control_plane import CHART, NAMESPACE, collection, example, path_of

pytestmark = pytest.mark.full

CONTROLLER = f"system:serviceaccount:{NAMESPACE}:ranksnap-controller"
TLS = ("--set=server.tlsSecret=api-tls", "--set=temporal.tlsSecret=temporal-tls")


def rendered(kubernetes, *options):
    text = kubernetes.helm("template", "other", CHART, VALUES, *options).stdout
    return {(d["kind"], d["metadata"]["name"].split("other")[-1]): d for d in yaml.safe_load_all(text) if d}


def test_with_every_option_on_each_object_is_accepted_and_only_the_agent_is_privileged(kubernetes):
    strict = kubernetes.namespace()
    labels = {"pod-security.kubernetes.io/enforce": "restricted"}
    kubernetes.patch(f"/api/v1/namespaces/{strict}", {"metadata": {"labels": labels}}).raise_for_status()
    admitted = {}
    for (kind, name), document in rendered(
        kubernetes, *TLS, "--set=image.pullSecrets={key},encryptionSecret=keys"
    ).items():
        folder = path_of(document).rpartition("/")[0]
        answer = kubernetes.http.post(folder, json=document, params="dryRun=All&fieldValidation=Strict")
        assert answer.is_success, answer.text
        if template := document.get("spec", {}).get("template"):
            spec = template["spec"] | {"serviceAccountName": "default"}
            pod = {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": f"pod{name}"}, "spec": spec}
            admitted[kind, name] = "violates PodSecurity" not in kubernetes.post(pod, strict).text
            variables = {variable["name"] for variable in spec["containers"][0].get("env", ())}
            ours = {name.removeprefix("RANKSNAP_").lower() for name in variables if "RANKSNAP_" in name}
            assert ours <= set(KEYS)
    assert len(admitted) == 5
    assert [name for name, fits in admitted.items() if not fits] == [("DaemonSet", "-agent")]
    assert yaml.safe_load((CHART / "Chart.yaml").read_text())["appVersion"] == version("ranksnap")


def test_the_servers_and_the_agents_are_told_where_their_copies_of_the_keys_are(kubernetes):
    documents = rendered(kubernetes, "--set=encryptionSecret=keys")
    server, agent = (
        documents[name]["spec"]["template"]["spec"]
        for name in [("Deployment", "-server"), ("DaemonSet", "-agent")]
    )
    for spec, folder in ((server, "/etc/ranksnap"), (agent, "/var/lib/ranksnap")):
        assert {"name": "RANKSNAP_ENCRYPTION_KEYS", "value": f"{folder}/encryption/keys"} in spec[
            "containers"
        ][0]["env"]
        assert {"name": "encryption", "secret": {"secretName": "keys"}} in spec["volumes"]
    assert "/etc/ranksnap/encryption" in [m["mountPath"] for m in server["containers"][0]["volumeMounts"]]
    assert agent["initContainers"][-1]["command"][-1] == "/host/encryption/keys"


def test_a_tag_of_digits_needs_no_quotes(kubernetes, tmp_path):
    (values := tmp_path / "values.yaml").write_text("image: {tag: 20260101}\n")
    agent = rendered(kubernetes, f"--values={values}")["DaemonSet", "-agent"]
    assert agent["spec"]["template"]["spec"]["containers"][0]["image"].endswith(":20260101")


def test_a_node_gets_an_agent_that_holds_no_credentials_but_the_shared_ones(kubernetes):
    kubernetes.create({"apiVersion": "v1", "kind": "Node", "metadata": {"name": "n1"}})
    kubernetes.patch("/api/v1/nodes/n1", {"spec": {"taints": None}}).raise_for_status()
    spec = kubernetes.pod_of("agent")["spec"]
    assert [source["secretRef"]["name"] for source in spec["containers"][0]["envFrom"]] == ["ranksnap-shared"]
    assert [volume["name"] for volume in spec["volumes"]] == ["host"]


def test_rights_are_the_least_that_each_needs(kubernetes):
    verbs = ("get", "list", "watch", "create", "update", "patch", "delete")

    def rights(user, resource, **where):
        return {verb for verb in verbs if kubernetes.allows(user, verb, resource, **where)}

    assert rights(CONTROLLER, "checkpoints") == rights(CONTROLLER, "restores") == {"get", "watch"}
    assert rights(CONTROLLER, "checkpoints/status") == {"patch"}
    assert rights(CONTROLLER, "secrets", group="") == set()
    assert rights(CONTROLLER, "pods", group="") == {"list", "watch"}
    assert rights(CONTROLLER, "deployments", group="apps") == {"get"}

    team = kubernetes.namespace()
    group = {"apiGroup": "rbac.authorization.k8s.io"}
    binding = {
        "apiVersion": "rbac.authorization.k8s.io/v1",
        "kind": "RoleBinding",
        "metadata": {"name": "ada"},
    }
    binding["roleRef"] = group | {"kind": "ClusterRole", "name": "edit"}
    kubernetes.create(binding | {"subjects": [group | {"kind": "User", "name": "ada"}]}, team)
    wait_until(lambda: rights("ada", "checkpoints", namespace=team) == set(verbs), "an editor's rights")
    assert rights("ada", "checkpoints/status", namespace=team) == rights("ada", "checkpoints") == set()


@pytest.mark.parametrize(
    ("option", "cause"),
    [("store=", "set store"), ("store=data", "store"), ("webhok.enabled=true", "webhok")],
)
def test_bad_values_are_named(kubernetes, option, cause):
    done = kubernetes.helm("template", CHART, VALUES, f"--set={option}", check=False)
    assert done.returncode and cause in done.stderr


def test_an_upgrade_keeps_the_webhooks_certificate(kubernetes):
    secret = f"{collection('v1', 'Secret', NAMESPACE)}/ranksnap-webhook"
    before = kubernetes.get(secret)["data"]
    kubernetes.helm("upgrade", "ranksnap", CHART, "--no-hooks", VALUES)
    assert kubernetes.get(secret)["data"] == before


def test_the_definitions_have_the_controllers_fields_and_refuse_what_it_could_not_do(kubernetes):
    texts = [file.read_text() for file in CHART.glob("crds/*")]
    schemas = [
        yaml.safe_load(t)["spec"]["versions"][0]["schema"]["openAPIV3Schema"]["properties"] for t in texts
    ]
    assert {name for s in schemas for name in s["spec"]["properties"]} == set(
        Spec(job="").model_dump(by_alias=True)
    )
    for schema in schemas:
        assert set(schema["status"]["properties"]) == set(Status().model_dump(by_alias=True))

    team, (checkpoint,) = kubernetes.namespace(), example("checkpoint.yaml")
    for job in ("../x", "a; rm -rf", "x" * 10_000, ""):
        assert "spec.job" in kubernetes.post(checkpoint | {"spec": {"job": job}}, team).json()["message"]
    made = kubernetes.create(checkpoint, team)
    assert "cannot change" in kubernetes.patch(path_of(made), {"spec": {"stop": False}}).text
    kubernetes.http.delete(path_of(made)).raise_for_status()


async def test_the_migration_and_then_a_server_run_as_their_pods_say(
    kubernetes, database_url, temporal_address, tmp_path, monkeypatch
):
    address = kubernetes.address_of("server")
    own = kubernetes.authority.issue_cert(address)
    pem = {"tls.crt": own.cert_chain_pems[0], "tls.key": own.private_key_pem}
    kubernetes.secret("api-tls", {name: blob.bytes().decode() for name, blob in pem.items()})
    kubernetes.secret("ranksnap-server", {"RANKSNAP_DATABASE": database_url, "RANKSNAP_TOKEN": "first"})
    documents = rendered(kubernetes, TLS[0], f"--set=temporal.address={temporal_address}")

    with running(kubernetes, documents["Job", "-migration"]["spec"]["template"]["spec"]) as migration:
        wait_until(lambda: not migration.process, "the migration's end", 120)
    database = await asyncpg.connect(database_url)
    assert await database.fetchval("SELECT count(*) FROM alembic_version") == 1
    await database.close()

    spec = documents["Deployment", "-server"]["spec"]["template"]["spec"]
    probe, url = spec["containers"][0]["readinessProbe"]["httpGet"], f"https://{address}:7480"
    monkeypatch.setenv("SSL_CERT_FILE", str(kubernetes.home / "ca.crt"))

    def ready():
        try:
            answer = httpx.get(url + probe["path"], verify=ssl.create_default_context(), trust_env=False)
        except httpx.TransportError:
            return False
        return answer.is_success

    with running(kubernetes, spec, {"0.0.0.0": address, "s3://bucket": str(tmp_path)}) as server:
        server.wait_until(ready)
        assert probe["scheme"] == "HTTPS"
        with Client(url, "first") as api:
            assert api.create_token("kubernetes", "operator").role == "operator"
