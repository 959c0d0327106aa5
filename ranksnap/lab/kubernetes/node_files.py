"""The files that make a root of Debian's into a node of Kubernetes."""

import json
import secrets

from ranksnap.lab.kubernetes.control_plane import PODS
from ranksnap.lab.kubernetes.images import SANDBOX
from ranksnap.lab.network import HUB_ADDRESS, address_of

PROGRAMS = "/opt/kubernetes"
KEYS = "/etc/kubernetes"

_CONTAINERD = """version = 2
disabled_plugins = ["io.containerd.snapshotter.v1.aufs"]
[plugins."io.containerd.grpc.v1.cri"]
sandbox_image = "{sandbox}"
restrict_oom_score_adj = true
disable_apparmor = true
cni = {{bin_dir = "/usr/lib/cni", conf_dir = "/etc/cni/net.d"}}
[plugins."io.containerd.grpc.v1.cri".containerd.runtimes.runc]
runtime_type = "io.containerd.runc.v2"
options = {{BinaryName = "{runc}"}}
"""
_UNLIMITED_RUNC = "usr/local/bin/runc-without-limits"
# runc refuses a limit for which there is no controller, and passes over a key that it does not know.
_WITHOUT_LIMITS = r"""#!/bin/sh
for word; do
    [ "$last" != --bundle ] ||
        sed -Ei 's/"(cpu|memory|pids|hugepageLimits|unified)":/"no \1":/g' "$word/config.json"
    last=$word
done
exec /usr/bin/runc "$@"
"""
_UNIT = """[Unit]
DefaultDependencies=no
After={after}
StartLimitIntervalSec=0
[Service]
ExecStart={command}
Restart=always
RestartSec=2
StandardOutput=append:/var/log/{name}.log
{more}
"""
_PROXY = (
    *("--proxy-mode=nftables", f"--cluster-cidr={PODS}", "--oom-score-adj=0"),
    # With these it leaves the kernel's connection tracking as it is.
    *("--conntrack-max-per-core=0", "--conntrack-tcp-timeout-established=0"),
    "--conntrack-tcp-timeout-close-wait=0",
)


def pods_of(number: int) -> str:
    return f"10.78.{number}.0/24"


def node_files(number: int, limits: bool) -> dict[str, str]:
    """By their paths. Without `limits`, the node uses no controller of the cgroups."""
    kubelet = {
        "apiVersion": "kubelet.config.k8s.io/v1beta1",
        "kind": "KubeletConfiguration",
        "address": address_of(number),
        "authentication": {"x509": {"clientCAFile": f"{KEYS}/tls.crt"}},
        "tlsCertFile": f"{KEYS}/tls.crt",
        "tlsPrivateKeyFile": f"{KEYS}/tls.key",
        "clusterDNS": [HUB_ADDRESS],
        "clusterDomain": "cluster.local",
        "cgroupDriver": "cgroupfs",
        "enforceNodeAllocatable": [],
        # The machine's settings, memory and disk are not the kubelet's to manage.
        "protectKernelDefaults": True,
        "makeIPTablesUtilChains": False,
        "failSwapOn": False,
        "oomScoreAdj": 0,
        "evictionHard": {"memory.available": "1Mi"},
        "imageGCHighThresholdPercent": 100,
        "localStorageCapacityIsolation": False,
        "runtimeRequestTimeout": "10m",
    }
    addresses = {"type": "host-local", "subnet": pods_of(number), "routes": [{"dst": "0.0.0.0/0"}]}
    # Routed, since Services would reach pods on a bridge only with a module that the machine may lack.
    network = {"cniVersion": "0.4.0", "name": "pods", "plugins": [{"type": "ptp", "ipam": addresses}]}
    known = f"--kubeconfig={KEYS}/kubeconfig"
    own = f"--config=/etc/kubelet.json --node-ip={address_of(number)} --housekeeping-interval=1m"
    services = {
        "containerd": ("", "/usr/bin/containerd", "Type=notify\nTimeoutStartSec=600\nKillMode=process"),
        "kubelet": ("containerd.service", f"{PROGRAMS}/bin/kubelet {known} {own}", ""),
        "kube-proxy": ("", f"{PROGRAMS}/bin/kube-proxy {known} {' '.join(_PROXY)}", ""),
    }
    runc = "runc" if limits else f"/{_UNLIMITED_RUNC}"
    wanted = " ".join(f"{name}.service" for name in services)
    return {
        "etc/machine-id": f"{secrets.token_hex(16)}\n",
        "etc/resolv.conf": "",
        "etc/kubelet.json": json.dumps(kubelet),
        "etc/containerd/config.toml": _CONTAINERD.format(sandbox=SANDBOX, runc=runc),
        _UNLIMITED_RUNC: _WITHOUT_LIMITS,
        "etc/cni/net.d/pods.conflist": json.dumps(network),
        "etc/systemd/system/node.target": f"[Unit]\nDefaultDependencies=no\nWants={wanted}\n",
        **{
            f"etc/systemd/system/{name}.service": _UNIT.format(
                name=name, after=after, command=argv, more=more
            )
            for name, (after, argv, more) in services.items()
        },
    }
