"""A real etcd, kube-apiserver and kube-controller-manager on loopback. There is no scheduler or kubelet."""

import json
import secrets
import ssl
import subprocess
from pathlib import Path

import httpx
import trustme
import yaml

from ranksnap.lab.daemon import Daemon
from ranksnap.lab.endpoints import free_ports
from ranksnap.toolchain.programs import from_conda_forge
from tests.cluster import wait_until

INFRA = Path(__file__).parents[2] / "infra/kubernetes"
CHART = INFRA / "chart"
NAMESPACE = "ranksnap"
_CONTROLLERS = "serviceaccount,clusterrole-aggregation,deployment,replicaset,daemonset,statefulset,job"


def example(name):
    return list(yaml.safe_load_all((INFRA / "examples" / name).read_text()))


def collection(api_version, kind, namespace=None):
    group = "/api/v1" if api_version == "v1" else f"/apis/{api_version}"
    return f"{group}{f'/namespaces/{namespace}' if namespace else ''}/{kind.lower()}s"


def path_of(document):
    metadata = document["metadata"]
    folder = collection(document["apiVersion"], document["kind"], metadata.get("namespace"))
    return f"{folder}/{metadata['name']}"


class Api:
    """Requests of an API server, made with `http`."""

    def post(self, document, namespace=None, **options):
        path = collection(document["apiVersion"], document["kind"], namespace)
        return self.http.post(path, json=document, params={"fieldValidation": "Strict"}, **options)

    def create(self, document, namespace=None):
        return _accepted(self.post(document, namespace))

    def get(self, path, **query):
        return _accepted(self.http.get(path, params=query))

    def patch(self, path, changes):
        return self.http.patch(path, json=changes, headers={"Content-Type": "application/merge-patch+json"})

    def namespace(self, name=None):
        name = name or f"team-{secrets.token_hex(3)}"
        self.create({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": name}})
        account = f"{collection('v1', 'ServiceAccount', name)}/default"
        wait_until(lambda: self.http.get(account).is_success, "the namespace's service account")
        return name

    def secret(self, name, values):
        """Makes or replaces one, in the chart's namespace."""
        document = {"apiVersion": "v1", "kind": "Secret", "metadata": {"name": name, "namespace": NAMESPACE}}
        self.http.delete(path_of(document))
        self.create(document | {"stringData": values}, NAMESPACE)

    def pods(self, namespace, selector):
        return self.get(collection("v1", "Pod", namespace), labelSelector=selector)["items"]

    def pod_of(self, component):
        selector = f"app.kubernetes.io/component={component}"
        return wait_until(lambda: self.pods(NAMESPACE, selector), f"a pod of the {component}")[0]

    def address_of(self, component):
        return self.get(f"{collection('v1', 'Service', NAMESPACE)}/ranksnap-{component}")["spec"]["clusterIP"]

    def allows(self, user, verb, resource, namespace=NAMESPACE, group="ranksnap.io"):
        name, _, subresource = resource.partition("/")
        asked = {"verb": verb, "group": group, "resource": name, "subresource": subresource}
        spec = {"user": user, "resourceAttributes": asked | {"namespace": namespace}}
        review = {"apiVersion": "authorization.k8s.io/v1", "kind": "SubjectAccessReview", "spec": spec}
        return self.create(review)["status"]["allowed"]


class ControlPlane(Api):
    def __init__(self, home):
        self.home = home
        self.authority = trustme.CA()
        self._ports = free_ports()
        self.url = f"https://127.0.0.1:{next(self._ports)}"
        self._daemons = []
        self._kubeconfig = home / "kubeconfig"
        self._token = secrets.token_hex(16)
        trusted = ssl.create_default_context(cadata=self.authority.cert_pem.bytes().decode())
        headers = {"Authorization": f"Bearer {self._token}"}
        self.http = httpx.Client(
            base_url=self.url, headers=headers, verify=trusted, trust_env=False, timeout=60
        )

    def start(self):
        programs = from_conda_forge("kubernetes-server", ">=1.30", print)
        self._write_credentials()
        self._start_apiserver(programs, self._start_etcd())
        options = {"kubeconfig": self._kubeconfig, "controllers": _CONTROLLERS, "secure-port": 0}
        self._start(programs / "kube-controller-manager", options | {"leader-elect": "false"})

    def stop(self):
        self.http.close()
        for daemon in reversed(self._daemons):
            daemon.stop(grace=0)

    def _start(self, program, options):
        self._daemons.append(daemon := Daemon(self.home, program.name))
        daemon.start([program, *(f"--{name}={value}" for name, value in options.items())], env={})
        return daemon

    def _write_credentials(self):
        self.authority.cert_pem.write_to_path(self.home / "ca.crt")
        own = self.authority.issue_cert("127.0.0.1")
        own.cert_chain_pems[0].write_to_path(self.home / "tls.crt")
        own.private_key_pem.write_to_path(self.home / "tls.key")
        (self.home / "tokens.csv").write_text(f"{self._token},admin,admin,system:masters\n")
        cluster = {"server": self.url, "certificate-authority": str(self.home / "ca.crt")}
        config = {
            "clusters": [{"name": "test", "cluster": cluster}],
            "users": [{"name": "test", "user": {"token": self._token}}],
            "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
            "current-context": "test",
        }
        self._kubeconfig.touch(0o600)
        self._kubeconfig.write_text(json.dumps(config))

    def _start_etcd(self):
        clients, peers = (f"http://127.0.0.1:{next(self._ports)}" for _ in range(2))
        options = {
            "data-dir": self.home / "etcd",
            "listen-client-urls": clients,
            "advertise-client-urls": clients,
            "listen-peer-urls": peers,
            "initial-advertise-peer-urls": peers,
            "initial-cluster": f"default={peers}",
        }
        self._start(from_conda_forge("etcd", ">=3.4", print) / "etcd", options)
        return clients

    def _start_apiserver(self, programs, etcd):
        options = {
            "etcd-servers": etcd,
            "bind-address": "127.0.0.1",
            "advertise-address": "127.0.0.1",
            "secure-port": httpx.URL(self.url).port,
            "endpoint-reconciler-type": "none",
            # So a program can listen at its Service's address, and the chart needs no change to reach it.
            "service-cluster-ip-range": f"127.{secrets.randbelow(250) + 1}.{secrets.randbelow(256)}.0/24",
            "tls-cert-file": self.home / "tls.crt",
            "tls-private-key-file": self.home / "tls.key",
            "cert-dir": self.home,
            "token-auth-file": self.home / "tokens.csv",
            "authorization-mode": "RBAC",
            "allow-privileged": "true",
            "service-account-issuer": self.url,
            "service-account-key-file": self.home / "tls.crt",
            "service-account-signing-key-file": self.home / "tls.key",
        }
        self._start(programs / "kube-apiserver", options).wait_until(self._ready)

    def _ready(self):
        try:
            return self.http.get("/readyz").is_success
        except httpx.TransportError:
            return False

    def helm(self, *args, check=True):
        program = from_conda_forge("kubernetes-helm", ">=3.14", print) / "helm"
        argv = [program, f"--kubeconfig={self._kubeconfig}", f"--namespace={NAMESPACE}", *args]
        done = subprocess.run(argv, env={"HOME": str(self.home)}, capture_output=True, text=True, timeout=300)
        assert not check or done.returncode == 0, done.stderr
        return done


def _accepted(response):
    assert response.is_success, response.text
    return response.json()
