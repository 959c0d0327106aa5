"""The Deployment of `examples/warm-start.yaml`, with `jobs/slow_server.py` as its image's entrypoint."""

import hashlib
import secrets

from tests.cluster import wait_until
from tests.exchange import JOBS
from tests.kubernetes.control_plane import example
from tests.kubernetes.kubelets import PATIENCE

PORT = 8000
WARM_UP_SECONDS = 30


def build(kubelets, seconds=WARM_UP_SECONDS):
    """An image of its own each time, under the example's name."""
    (deployment,) = example("warm-start.yaml")
    name = deployment["spec"]["template"]["spec"]["containers"][0]["image"]
    files = {"server.py": (JOBS / "slow_server.py").read_text(), "version": secrets.token_hex(4)}
    kubelets.build(name, "python", files, Entrypoint=["python3", "/server.py"], Cmd=[str(seconds)])


def is_right(answer, start, *asked):
    """It is what the server that drew `start` says, once it has been asked for just those numbers."""
    hashes = {str(n): hashlib.sha256(f"{start} {n}".encode()).hexdigest() for n in asked}
    return answer == {"start": start, "on_disk": start, "hashes": hashes}


class Model:
    def __init__(self, kubelets, namespace):
        self._kubelets, self._namespace = kubelets, namespace
        kubelets.apply(namespace, "warm-start.yaml")

    def pods(self):
        return self._kubelets.pods(self._namespace, "app=model")

    def ready(self, count, other_than=()):
        return self._kubelets.ready(self._namespace, "app=model", count, other_than)

    def saved(self, pod):
        wait_until(lambda: "WarmCheckpoint" in self._kubelets.reasons(pod), "the warm checkpoint", PATIENCE)

    def scale(self, replicas):
        path = f"/apis/apps/v1/namespaces/{self._namespace}/deployments/model/scale"
        self._kubelets.patch(path, {"spec": {"replicas": replicas}}).raise_for_status()
