"""The lab with real kubelets, as a user of Kubernetes sees it."""

import json
import secrets
import ssl
from contextlib import contextmanager
from pathlib import Path

import httpx

from ranksnap.lab.kubernetes import debian, images
from ranksnap.lab.kubernetes.control_plane import folder_of, programs
from ranksnap.lab.kubernetes.node import KubernetesNode
from ranksnap.lab.network import Hub
from ranksnap.toolchain.cache import scratch
from ranksnap.toolchain.commands import run
from tests.cluster import BRIEF_READINGS, wait_until
from tests.exchange import api
from tests.kubernetes.control_plane import INFRA, NAMESPACE, Api, collection, path_of

SETTINGS = {**BRIEF_READINGS, "gpu_lock_seconds": 300, "lease_seconds": 30}
ENDED = ("Succeeded", "Refused", "RolledBack", "Failed")
PATIENCE = 300
"""For whatever waits on a kubelet, which is slow to try again."""


class Kubelets(Api):
    def __init__(self, lab):
        self.lab = lab
        self._kubeconfig = Path(lab.state["kubeconfig"])
        keys = self._kubeconfig.with_name("keys")
        trusted = ssl.create_default_context(cafile=keys / "tls.crt")
        trusted.load_cert_chain(keys / "tls.crt", keys / "tls.key")
        url = json.loads(self._kubeconfig.read_text())["clusters"][0]["cluster"]["server"]
        self.http = httpx.Client(base_url=url, verify=trusted, trust_env=False, timeout=60)
        self.ranksnap = api(lab)

    def close(self):
        self.http.close()
        self.ranksnap.close()

    def kubectl(self, namespace, *arguments, program="kubectl"):
        options = (f"--kubeconfig={self._kubeconfig}", f"--namespace={namespace}")
        home = {"HOME": str(self._kubeconfig.parent), "NO_PROXY": "127.0.0.1"}
        return run(programs(print) / "bin" / program, *options, *arguments, env=home)

    def helm(self, *arguments):
        return self.kubectl(NAMESPACE, *arguments, program="helm")

    def apply(self, namespace, example):
        self.kubectl(namespace, "apply", f"--filename={INFRA / 'examples' / example}")

    def build(self, name, base, files, **settings):
        """Gives every node an image: `base`, which is `python` or `ranksnap`, with these files on top."""
        home, (sandbox, below) = self.lab.home, images.of_debian(debian.unpacked(print))
        if base == "ranksnap":
            below = images.of_ranksnap(*sandbox.layers, images.dependencies(print), folder_of(home) / "image")
        with scratch() as work:
            for path, text in files.items():
                (work / "root" / path).parent.mkdir(parents=True, exist_ok=True)
                (work / "root" / path).write_text(text)
            layers = [*below.layers, images.pack(work / "root", work)]
            for number in range(1, len(self.lab.nodes) + 1):
                image = images.Image(name, layers, below.settings | settings)
                KubernetesNode(home, Hub(home), number).load([image])

    @contextmanager
    def team(self, quiet=False):
        """A new namespace. What its pods said is printed at the end, for a test that fails."""
        name = self.namespace()
        try:
            yield name
        finally:
            for event in () if quiet else self.events(name):
                print(event["involvedObject"]["name"], event["reason"], event["message"])
            for pod in () if quiet else self.pods(name, ""):
                print(f"--- {pod['metadata']['name']}\n{self.log(pod)[-2000:]}")
            for kind in ("Deployment", "StatefulSet"):
                self.http.delete(collection("apps/v1", kind, name))
            self.http.delete(collection("batch/v1", "Job", name))
            self.http.delete(collection("v1", "Pod", name), params={"gracePeriodSeconds": 0})

    def events(self, namespace, about=None):
        chosen = {"fieldSelector": f"involvedObject.name={about['metadata']['name']}"} if about else {}
        return self.get(collection("v1", "Event", namespace), **chosen)["items"]

    def log(self, pod):
        answer = self.http.get(f"{_path(pod)}/log")
        return answer.text if answer.is_success else ""

    def wait_for_log(self, pod, text):
        return wait_until(lambda: text in (log := self.log(pod)) and log, f"{text!r} in a log", PATIENCE)

    def reasons(self, about):
        """Of the events of an object."""
        return {event["reason"] for event in self.events(about["metadata"]["namespace"], about)}

    def ask(self, pod, port, path, check=True):
        """What the pod's HTTP server answers at the pod's own address."""
        answer = self.http.get(f"{_path(pod)}:{port}/proxy{path}")
        assert answer.is_success or not check, answer.text
        return answer.is_success and answer.json()

    def ready(self, namespace, selector, count, other_than=()):
        """Waits until that many pods are ready, and not about to end. They come in order of name."""
        old = {pod["metadata"]["uid"] for pod in other_than}

        def found():
            pods = [
                p for p in self.pods(namespace, selector) if is_ready(p) and p["metadata"]["uid"] not in old
            ]
            return len(pods) == count and pods

        return wait_until(found, f"{count} ready pods with {selector}", PATIENCE)

    def ended(self, pod):
        """Waits for its container's end, and returns the exit code and the log."""

        def state():
            containers = self.get(_path(pod))["status"].get("containerStatuses", ())
            return containers and containers[0]["state"].get("terminated")

        return wait_until(state, "the pod's end", PATIENCE)["exitCode"], self.log(pod)

    def agent(self, node):
        pods = self.ready(NAMESPACE, "app.kubernetes.io/component=agent", len(self.lab.nodes))
        return next(pod for pod in pods if pod["spec"]["nodeName"] == node)

    def delete(self, pod, wait=True):
        """Returns when the kubelet has done with it."""
        assert self.http.delete(_path(pod)).status_code in (200, 404)
        if wait:
            wait_until(lambda: self.http.get(_path(pod)).status_code == 404, "the pod's removal", PATIENCE)

    def begin(self, namespace, kind, **spec):
        metadata = {"generateName": "test-"}
        document = {"apiVersion": "ranksnap.io/v1alpha1", "kind": kind, "metadata": metadata, "spec": spec}
        return self.create(document, namespace)

    def outcome(self, resource):
        def ended():
            status = self.get(path_of(resource)).get("status", {})
            return status.get("phase") in ENDED and status

        status = wait_until(ended, f"the end of {path_of(resource)}", PATIENCE)
        return status | {"message": status["conditions"][-1]["message"]}

    def do(self, namespace, kind, **spec):
        status = self.outcome(self.begin(namespace, kind, **spec))
        assert status["phase"] == "Succeeded", status["message"]
        return status


def is_ready(pod):
    conditions = {condition["type"]: condition["status"] for condition in pod["status"].get("conditions", ())}
    return conditions.get("Ready") == "True" and "deletionTimestamp" not in pod["metadata"]


def _path(pod):
    return path_of(pod | {"apiVersion": "v1", "kind": "Pod"})


class Counter:
    """A pod of `jobs/counter_in_pod.py`. It is steered, and watched, through a folder of the lab's share."""

    _PROGRAM = Path(__file__).parents[1] / "jobs/counter_in_pod.py"

    def __init__(self, kubelets, namespace, node, job="counter", annotations=(), **spec):
        self._kubelets = kubelets
        self.folder = kubelets.lab.share / f"{namespace}-{job}"
        self.folder.mkdir(exist_ok=True)
        container = {
            "name": "counter",
            "image": "python:3",
            "command": ["python3", "-uc", self._PROGRAM.read_text()],
            "volumeMounts": [{"name": "shared", "mountPath": "/shared"}],
        }
        metadata = {
            "name": f"{job}-{secrets.token_hex(3)}",
            "labels": {"ranksnap.io/job": job},
            "annotations": {f"ranksnap.io/{name}": value for name, value in dict(annotations).items()},
        }
        spec |= {"nodeName": node, "restartPolicy": "Never", "containers": [container]}
        spec["volumes"] = [{"name": "shared", "hostPath": {"path": str(self.folder)}}]
        document = {"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": spec}
        self.pod = kubelets.create(document, namespace)

    def advance(self):
        """Waits until it counts on. Returns the number that it drew at its start."""
        file = self.folder / "count"

        def read():
            return file.read_text() if file.exists() else ""

        before = read()
        return wait_until(lambda: (now := read()) != before and now, "a count", PATIENCE).split()[0]

    @contextmanager
    def held(self):
        """Meanwhile, a checkpoint stays in the job's hook. Yields a function that waits until one does."""
        (self.folder / "hold").touch()
        try:
            yield lambda: wait_until((self.folder / "held").exists, "the hook", PATIENCE)
        finally:
            (self.folder / "hold").unlink()


def outlives_the_agents_pod(kubelets, team, node):
    job = Counter(kubelets, team, node)
    start = job.advance()
    assert kubelets.ranksnap.job(f"{team}.counter").members[0].user == f"pod:{team}"
    with job.held() as wait_for_the_hook:
        checkpoint = kubelets.begin(team, "Checkpoint", job="counter")
        wait_for_the_hook()
        kubelets.delete(kubelets.agent(node))
    assert kubelets.outcome(checkpoint)["phase"] in ("RolledBack", "Succeeded")
    assert job.advance() == start
    kubelets.agent(node)
    kubelets.do(team, "Checkpoint", job="counter")
    assert job.advance() == start
