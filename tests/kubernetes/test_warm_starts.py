"""Warm starts, with a real API server and real containers. The test does the kubelet's part between them."""

import json
import secrets
from contextlib import ExitStack

import pytest

from tests.cluster import wait_until
from tests.exchange import api
from tests.kubernetes.containers import running
from tests.kubernetes.control_plane import NAMESPACE, collection, path_of
from tests.pods.conftest import _nodes, cluster, fake, nodes
from tests.pods.runtime import Pod

__all__ = ["_nodes", "cluster", "fake", "nodes"]
pytestmark = [pytest.mark.root, pytest.mark.full]

WARM_UP = """
import os, secrets
from ranksnap import hooks
result = model = secrets.token_hex()

@hooks.on_replica
def check():
    assert not os.path.exists("/share/spoil"), "spoilt on purpose"
"""


def workload(kind, **spec):
    container = {
        "name": "main",
        "image": "server:1",
        "env": [{"name": "POD_NAME", "valueFrom": {"fieldRef": {"fieldPath": "metadata.name"}}}],
        "volumeMounts": [{"name": "keys", "mountPath": "/keys"}],
    }
    pod = {"containers": [container], "volumes": [{"name": "keys", "secret": {"secretName": "keys"}}]}
    template = {"metadata": {"labels": {"app": kind.lower()}}, "spec": pod}
    if kind == "Job":
        pod["restartPolicy"] = "Never"
    else:
        spec["selector"] = {"matchLabels": template["metadata"]["labels"]}
    return {
        "apiVersion": "batch/v1" if kind == "Job" else "apps/v1",
        "kind": kind,
        "metadata": {"name": "model", "annotations": {"ranksnap.io/warm-start": "true"}},
        "spec": spec | {"template": template},
    }


class Kubelet:
    def __init__(self, kubernetes, namespace):
        self._kubernetes, self._namespace = kubernetes, namespace
        self.pods = {}
        self.key = "the first"

    def start_next(self, node):
        def waiting():
            found = self._kubernetes.pods(self._namespace, "app=deployment")
            return next((pod for pod in found if pod["metadata"]["name"] not in self.pods), None)

        document = wait_until(waiting, "a new pod")
        name, (container,) = document["metadata"]["name"], document["spec"]["containers"]
        env = {"HOSTNAME": name} | {each["name"]: each.get("value", name) for each in container["env"]}
        self.pods[name] = pod = Pod(node, self._namespace, name)
        (keys := pod.folder / "keys").mkdir()
        (keys / "key").write_text(self.key)
        command = [word.replace("$(RANKSNAP_POD)", env["RANKSNAP_POD"]) for word in container["command"]]
        pod.start(command, env=env, mounts={"/keys": keys})
        self.report(pod, ready=False)
        return pod

    def report(self, pod, *, ready):
        container = {"name": "main", "containerID": f"containerd://{pod.container}", "ready": ready}
        container |= {"image": "server:1", "imageID": "", "restartCount": 0}
        status = {"conditions": [{"type": "Ready", "status": str(ready)}], "containerStatuses": [container]}
        path = f"{collection('v1', 'Pod', self._namespace)}/{pod.name}/status"
        self._kubernetes.patch(path, {"status": status}).raise_for_status()

    def events(self, reason):
        found = self._kubernetes.get(collection("v1", "Event", self._namespace))["items"]
        return {event["involvedObject"]["name"]: event for event in found if event["reason"] == reason}

    def event(self, pod, reason):
        return wait_until(lambda: self.events(reason).get(pod.name), f"{reason} for {pod.name}", 120)


@pytest.fixture
def team(kubernetes):
    return kubernetes.namespace()


@pytest.fixture
def webhook(kubernetes, team):
    places = {"0.0.0.0": kubernetes.address_of("webhook")}
    with running(kubernetes, kubernetes.pod_of("webhook")["spec"], places) as webhook:
        path = collection("batch/v1", "Job", team)
        webhook.wait_until(
            lambda: kubernetes.http.post(path, json=workload("Job"), params="dryRun=All").is_success
        )
        yield webhook


@pytest.fixture
def ranksnap(kubernetes, cluster):
    """With two controllers, as while the chart is upgraded."""
    with api(cluster) as admin, ExitStack() as stack:
        token = admin.create_token(f"kubernetes-{secrets.token_hex(3)}", "operator")
        kubernetes.secret("ranksnap-controller", {"RANKSNAP_TOKEN": token.secret})
        places = {f"http://ranksnap-server.{NAMESPACE}.svc:7480": cluster.state["api"], "=10m": "=2s"}
        for _ in range(2):
            stack.enter_context(running(kubernetes, kubernetes.pod_of("controller")["spec"], places))
        yield admin


def test_the_annotation_wraps_the_pods_of_each_kind_of_workload(kubernetes, team, webhook):
    for kind in ("Deployment", "StatefulSet", "Job"):
        kubernetes.create(workload(kind), team)
        (pod,) = wait_until(
            lambda kind=kind: kubernetes.pods(team, f"app={kind.lower()},ranksnap.io/warm-start")
        )
        job, warm = pod["spec"]["containers"][0]["command"][2:4]
        assert job == f"--job={team}.$(RANKSNAP_POD)"
        assert json.loads(warm.removeprefix("--warm="))["workload"] == f"{kind}/model"
    deployment = f"{collection('apps/v1', 'Deployment', team)}/model"
    misspelt = kubernetes.patch(deployment, {"metadata": {"annotations": {"ranksnap.io/warm-start": "yes"}}})
    assert "must be true or false" in misspelt.text
    plain = kubernetes.patch(deployment, {"metadata": {"annotations": {"ranksnap.io/warm-start": None}}})
    assert "ranksnap" not in json.dumps(plain.json()["spec"])


def test_one_pod_of_each_key_is_saved_once_ready_and_later_ones_start_from_it(
    kubernetes, team, webhook, nodes, cluster, ranksnap
):
    def scale(replicas):
        kubernetes.patch(path_of(deployment), {"spec": {"replicas": replicas}}).raise_for_status()

    def saved():
        return [each.id for each in ranksnap.checkpoints() if each.job.startswith(f"{team}.")]

    deployment, kubelet = (
        kubernetes.create(workload("Deployment", replicas=2), team),
        Kubelet(kubernetes, team),
    )
    cold = [kubelet.start_next(node) for node in nodes]
    assert [kubelet.event(pod, "ColdStart")["type"] for pod in cold] == ["Normal"] * 2
    models = {pod.name: pod.do(WARM_UP) for pod in cold}
    assert not [each for each in ranksnap.operations() if each.job.startswith(f"{team}.")], "none is Ready"
    for pod in cold:
        kubelet.report(pod, ready=True)
    (first,) = wait_until(lambda: kubelet.events("WarmCheckpoint"), "a checkpoint", 120)

    scale(4)
    warm = kubelet.start_next(nodes[1])
    assert warm.do("result = model, hooks.replica().variables['POD_NAME']") == [models[first], warm.name]
    (old,) = saved()
    assert old in kubelet.event(warm, "WarmStart")["message"]

    # It fails at the last moment, when the restored processes are there and the ledger knows of them.
    (cluster.share / "spoil").touch()
    failed = kubelet.start_next(nodes[0])
    event = kubelet.event(failed, "ColdStart")
    assert event["type"] == "Warning" and "spoilt on purpose" in event["message"], event
    assert failed.do("result = 'model' in globals()") is False
    assert failed.name not in kubelet.events("WarmStart") and saved() == [old]

    scale(0)
    wait_until(lambda: not kubernetes.pods(team, "app=deployment"), "the pods to go")
    for pod in kubelet.pods.values():
        pod.delete()
    kubelet.key = "another"
    scale(1)
    after = kubelet.start_next(nodes[0])
    assert kubelet.event(after, "ColdStart")["type"] == "Normal"
    after.do(WARM_UP)
    kubelet.report(after, ready=True)
    message = kubelet.event(after, "WarmCheckpoint")["message"]
    wait_until(lambda: old not in saved(), "the old key's checkpoint to go")
    assert [id in message for id in saved()] == [True]

    kubernetes.http.delete(path_of(deployment)).raise_for_status()
    for kind in (("apps/v1", "ReplicaSet"), ("v1", "Pod")):  # there is no garbage collector
        kubernetes.http.delete(collection(*kind, team)).raise_for_status()
    wait_until(lambda: not saved(), "the last checkpoint to go with its workload")
