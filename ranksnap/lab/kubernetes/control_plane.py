"""Kubernetes' own services. They run in the hub's network namespace, where nothing leads outside."""

import base64
import json
import shutil
from collections.abc import Mapping
from pathlib import Path

from ranksnap.lab.daemon import Daemon, write_private
from ranksnap.lab.endpoints import LOOPBACK, free_ports, port_of
from ranksnap.lab.network import HUB_ADDRESS, Hub
from ranksnap.model.errors import RanksnapError
from ranksnap.toolchain.commands import Say, run
from ranksnap.toolchain.programs import conda_environment

HOST_PACKAGES = ("openssl",)
PODS = "10.78.0.0/16"
SERVICES = "10.79.0.0/16"
ADDRESS = f"{HUB_ADDRESS}:6443"

_RELEASE = "1.34"
"""The last whose kubelet takes both versions of cgroups as they come, and Debian 13's containerd."""
_DAEMONS = ("etcd", "kube-apiserver", "kube-controller-manager", "kube-scheduler", "coredns")
_ETCD = f"http://{LOOPBACK}:2379"
_NAMES = f"IP:{HUB_ADDRESS},IP:{LOOPBACK},IP:10.79.0.1,DNS:kubernetes.default.svc"
_COREFILE = """cluster.local:53 in-addr.arpa:53 {{
    bind {address}
    kubernetes cluster.local in-addr.arpa {{
        kubeconfig "{kubeconfig}" lab
    }}
}}
"""


def programs(say: Say) -> Path:
    """The folder whose `bin` has them all."""
    ours = [f"kubernetes-{part} {_RELEASE}.*" for part in ("server", "node", "client")]
    specs = [*ours, "kubernetes-helm >=3.14", "etcd >=3.4.10", "coredns >=1.8.4"]
    return conda_environment(f"kubernetes-{_RELEASE}", specs, say)


def folder_of(home: Path) -> Path:
    """All that the cluster keeps. It goes with the lab."""
    return home / "kubernetes"


class ControlPlane:
    def __init__(self, home: Path, hub: Hub, say: Say) -> None:
        self._home, self._hub, self._say = home, hub, say
        self._folder = folder_of(home)
        self.keys = self._folder / "keys"
        """One certificate, which is the authority, the server and the administrator, and a `kubeconfig`."""
        self.kubeconfig = self._folder / "kubeconfig"
        """For this machine, where the API server is at a port on loopback."""

    @property
    def port(self) -> int:
        return port_of(json.loads(self.kubeconfig.read_text())["clusters"][0]["cluster"]["server"])

    def start(self) -> None:
        """Starts whatever is not running."""
        if not self.kubeconfig.exists():
            self._write_keys()
        certificate, key, inside = (self.keys / name for name in ("tls.crt", "tls.key", "kubeconfig"))
        etcd = {"listen-client-urls": _ETCD, "advertise-client-urls": _ETCD, "unsafe-no-fsync": "true"}
        self._start("etcd", etcd | {"data-dir": self._folder / "etcd"})
        apiserver = {
            "etcd-servers": _ETCD,
            **dict.fromkeys(("bind-address", "advertise-address"), HUB_ADDRESS),
            **dict.fromkeys(("tls-cert-file", "client-ca-file", "kubelet-client-certificate"), certificate),
            **dict.fromkeys(("tls-private-key-file", "kubelet-client-key"), key),
            "service-account-issuer": f"https://{ADDRESS}",
            "service-account-key-file": certificate,
            "service-account-signing-key-file": key,
            "service-cluster-ip-range": SERVICES,
            "authorization-mode": "RBAC",
            "allow-privileged": "true",
            "kubelet-preferred-address-types": "InternalIP",
            "enable-aggregator-routing": "true",
        }
        self._start("kube-apiserver", apiserver).wait_until(self._ready)
        client = {"kubeconfig": inside, "secure-port": 0, "leader-elect": "false"}
        manager = {
            "root-ca-file": certificate,
            "flex-volume-plugin-dir": self._folder / "plugins",  # or it makes a folder in /usr
            "node-monitor-grace-period": "10m",  # a busy machine is no lost node
        }
        self._start("kube-controller-manager", client | manager)
        self._start("kube-scheduler", client)
        (corefile := self._folder / "Corefile").write_text(
            _COREFILE.format(address=HUB_ADDRESS, kubeconfig=inside)
        )
        self._start("coredns", {"conf": corefile})

    def stop(self) -> None:
        for name in reversed(_DAEMONS):
            Daemon(self._home, name).stop(grace=0)  # what they would save is about to be removed
        if self._folder.exists():
            shutil.rmtree(self._folder)

    def call(self, program: str, *arguments: str | Path, stdin: str = "") -> str:
        """Runs `kubectl` or `helm` as the administrator."""
        argv = [programs(self._say) / "bin" / program, f"--kubeconfig={self.keys / 'kubeconfig'}", *arguments]
        try:
            return run(*self._hub.holder.enter(), "env", "-i", f"HOME={self._folder}", *argv, stdin=stdin)
        except RanksnapError as error:
            said, logs = str(error).partition("\n")[2], self._home / "logs"
            raise RanksnapError(
                f"{program} failed. The pods' logs are in {logs}/NODE/pods.\n{said}"
            ) from None

    def _start(self, name: str, options: Mapping[str, object]) -> Daemon:
        daemon = Daemon(self._home, name)
        if not daemon.process:
            flags = (f"--{key}={value}" for key, value in options.items())
            daemon.start([*self._hub.holder.enter(), programs(self._say) / "bin" / name, *flags])
        return daemon

    def _ready(self) -> bool:
        try:
            return bool(self.call("kubectl", "get", "--raw=/readyz"))
        except RanksnapError:
            return False

    def _write_keys(self) -> None:
        self._folder.mkdir(mode=0o700, exist_ok=True)
        self.keys.mkdir(exist_ok=True)
        run(
            *("openssl", "req", "-x509", "-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:prime256v1"),
            *("-nodes", "-days", "3650", "-keyout", "tls.key", "-out", "tls.crt"),
            *("-subj", "/O=system:masters/CN=lab", "-addext", f"subjectAltName={_NAMES}"),
            *("-addext", "keyUsage=digitalSignature,keyCertSign"),
            cwd=self.keys,
        )
        certificate, key = (
            base64.b64encode((self.keys / name).read_bytes()).decode() for name in ("tls.crt", "tls.key")
        )
        user = {"client-certificate-data": certificate, "client-key-data": key}
        places = {self.keys / "kubeconfig": ADDRESS, self.kubeconfig: f"{LOOPBACK}:{next(free_ports())}"}
        for file, address in places.items():
            cluster = {"server": f"https://{address}", "certificate-authority-data": certificate}
            config = {
                "apiVersion": "v1",
                "kind": "Config",
                "clusters": [{"name": "lab", "cluster": cluster}],
                "users": [{"name": "lab", "user": user}],
                "contexts": [{"name": "lab", "context": {"cluster": "lab", "user": "lab"}}],
                "current-context": "lab",
            }
            write_private(file, json.dumps(config))
