"""Brings the cluster up, and installs ranksnap's chart in it as `docs/kubernetes.md` says."""

import json
import os
import secrets
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from multiprocessing.pool import ThreadPool
from pathlib import Path

from ranksnap.api.client import Client
from ranksnap.lab.daemon import Daemon
from ranksnap.lab.endpoints import port_of
from ranksnap.lab.kubernetes import control_plane, debian, images
from ranksnap.lab.kubernetes.control_plane import ControlPlane, folder_of
from ranksnap.lab.kubernetes.node import KubernetesNode
from ranksnap.lab.network import Hub, seen_from_nodes
from ranksnap.lab.services import Services
from ranksnap.model.errors import RanksnapError, Unavailable
from ranksnap.settings import Settings
from ranksnap.toolchain import apt
from ranksnap.toolchain.cache import digest, files_under
from ranksnap.toolchain.commands import Say

NAMESPACE = "ranksnap"
_WAIT_SECONDS = 480
_OF_THE_CHART = (
    *("api", "token", "store", "listen", "node", "node_address"),
    *("temporal", "temporal_namespace", "encryption_keys"),
)


class Kubernetes:
    def __init__(self, services: Services, hub: Hub, say: Say) -> None:
        self._services, self._hub, self._say = services, hub, say
        self._folder = folder_of(services.home)
        self._plane = ControlPlane(services.home, hub, say)
        self._doorway = Daemon(services.home, "doorway")

    def up(self, nodes: Sequence[KubernetesNode], store: str, settings: Mapping[str, str]) -> None:
        """Starts whatever is not running, and upgrades the chart if it, the code or a setting has changed."""
        chart = images.infra() / "kubernetes/chart"
        apt.install(control_plane.HOST_PACKAGES + debian.HOST_PACKAGES, self._say)
        if "://" not in store:
            Path(store).mkdir(mode=0o700, parents=True, exist_ok=True)
        # Unlike an executor, this pool does not make Ctrl-C wait.
        with ThreadPool(max(3, len(nodes))) as pool:
            roots = pool.apply_async(debian.unpacked, [self._say])
            dependencies = pool.apply_async(images.dependencies, [self._say])
            plane = pool.apply_async(self._plane.start)
            endpoints = self._services.start("postgres", "temporal")
            addresses = [endpoints.api, endpoints.temporal, endpoints.database, store, *settings.values()]
            self._hub.relay(addresses)
            plane.get()
            others = images.of_debian(roots.get())
            ours = images.of_ranksnap(others[0].layers[0], dependencies.get(), self._folder / "image")
            self._say(f"Waiting for {', '.join(node.name for node in nodes)}")

            def prepare(node: KubernetesNode) -> None:
                node.boot(roots.get(), control_plane.programs(self._say), self._plane.keys, store)
                node.load([*others, ours])

            pool.map(prepare, nodes)
        self._install(
            chart, _values(ours, endpoints.temporal, store, settings, nodes[0].name), _keys(settings)
        )
        self._open_doorway()
        self._wait(self._services.server_answers, "the server")
        self._give_controller_a_token()
        self._wait(self._rolled_out, "the chart's pods")

    def down(self) -> None:
        """Once the nodes have stopped."""
        self._doorway.stop()
        self._plane.stop()

    def _kubectl(self, *arguments: str, stdin: str = "") -> str:
        return self._plane.call("kubectl", f"--namespace={NAMESPACE}", *arguments, stdin=stdin)

    def _apply(self, *documents: Mapping[str, object]) -> None:
        listed = json.dumps({"apiVersion": "v1", "kind": "List", "items": documents})
        self._kubectl("apply", "--server-side", "--validate=false", "--filename=-", stdin=listed)

    def _install(self, chart: Path, values: Mapping[str, object], keys: str) -> None:
        stamp = self._folder / "installed"
        recipe = digest(json.dumps(values), keys, *map(Path.read_bytes, files_under(chart)))
        if stamp.exists() and stamp.read_text() == recipe:
            return
        self._say("Installing the chart")
        endpoints = self._services.endpoints
        own = seen_from_nodes({"RANKSNAP_DATABASE": endpoints.database, "RANKSNAP_TOKEN": endpoints.token})
        own["RANKSNAP_RECOVERY_KEY"] = self._services.recovery_key()
        namespace = {"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": NAMESPACE}}
        self._apply(namespace, _secret("ranksnap-server", own), _secret("ranksnap-keys", {"keys": keys}))
        # Helm would leave the definitions of an earlier release as they are.
        self._kubectl("apply", "--server-side", "--force-conflicts", f"--filename={chart / 'crds'}")
        options = (f"--namespace={NAMESPACE}", "--values=-", "--skip-crds", f"--timeout={_WAIT_SECONDS}s")
        self._plane.call(
            "helm", "upgrade", "--install", "ranksnap", chart, *options, stdin=json.dumps(values)
        )
        stamp.write_text(recipe)

    def _open_doorway(self) -> None:
        server = self._kubectl("get", "service/ranksnap-server", "--output=jsonpath={.spec.clusterIP}:7480")
        ways = {self._plane.port: control_plane.ADDRESS, port_of(self._services.endpoints.api): server}
        argv = [sys.executable, "-m", "ranksnap.lab.kubernetes.doorway", str(self._hub.holder.running_pid)]
        argv += [f"{port}={address}" for port, address in ways.items()]
        running = self._doorway.process
        if not running or running.words("cmdline")[1:-1] != argv[1:]:
            self._doorway.stop()
            self._doorway.start(argv, os.environ)

    def _give_controller_a_token(self) -> None:
        if self._kubectl("get", "secret/ranksnap-controller", "--ignore-not-found"):
            return
        endpoints = self._services.endpoints
        with Client(endpoints.api, endpoints.token) as api:
            token = api.create_token(f"kubernetes-{secrets.token_hex(3)}", "operator")
        self._apply(_secret("ranksnap-controller", {"RANKSNAP_TOKEN": token.secret}))
        # A change to the pod makes its kubelet look for the Secret now, and not in a quarter of a minute.
        self._kubectl("annotate", "pods", "--selector=app.kubernetes.io/component=controller", "token=given")

    def _rolled_out(self) -> bool:
        try:
            return bool(self._kubectl("rollout", "status", "deployments,daemonsets", "--timeout=30s"))
        except RanksnapError:
            return False

    def _wait(self, ready: Callable[[], bool], what: str) -> None:
        deadline = time.monotonic() + _WAIT_SECONDS
        while not ready():
            if time.monotonic() > deadline:
                raise Unavailable(
                    f"{what} did not become ready in {_WAIT_SECONDS} s. The pods' logs are in "
                    f"{self._services.home / 'logs'}/NODE/pods.\n{self._kubectl('get', 'pods')}"
                )
            time.sleep(0.5)


def _secret(name: str, variables: Mapping[str, str]) -> dict[str, object]:
    return {"apiVersion": "v1", "kind": "Secret", "metadata": {"name": name}, "stringData": variables}


def _keys(settings: Mapping[str, str]) -> str:
    file = settings.get("RANKSNAP_ENCRYPTION_KEYS")
    return Path(file).expanduser().read_text() if file else ""


def _values(
    image: images.Image, temporal: str, store: str, settings: Mapping[str, str], first: str
) -> dict[str, object]:
    known = {f"RANKSNAP_{key.upper()}" for key in Settings.model_fields if key not in _OF_THE_CHART}
    passed = {name: text for name, text in settings.items() if name in known or "RANKSNAP_" not in name}
    namespace = settings.get("RANKSNAP_TEMPORAL_NAMESPACE") or "default"
    return {
        "image": {
            "repository": images.REPOSITORY,
            "tag": image.name.rpartition(":")[2],
            "pullPolicy": "Never",
        },
        "temporal": seen_from_nodes({"address": temporal, "namespace": namespace}),
        **seen_from_nodes({"store": store}),
        "encryptionSecret": "ranksnap-keys" if _keys(settings) else "",
        "env": seen_from_nodes(passed),
        # One of each, on the first node, so that the others can be drained.
        "nodeSelector": {"kubernetes.io/hostname": first},
        "server": {"replicas": 1},
        "webhook": {"enabled": True, "replicas": 1},
        "agent": {"sweepSeconds": 10},
    }
