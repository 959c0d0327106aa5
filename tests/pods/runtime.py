"""Real pods, without a kubelet: containerd on each node of a lab, given the orders that a kubelet gives."""

import hashlib
import io
import json
import os
import secrets
import socket
import tarfile
import uuid
from contextlib import suppress
from pathlib import Path, PurePosixPath

from ranksnap.kubernetes.pods import NodeFolders, wrap
from ranksnap.lab.daemon import Daemon
from ranksnap.lab.relay import tcp_socket_beside
from ranksnap.model.errors import Unavailable
from ranksnap.node.linux import cgroups
from ranksnap.node.pods import cri
from ranksnap.toolchain.commands import run, search_path
from tests import cgroup
from tests.cluster import wait_until
from tests.debian import debian, unpacked
from tests.fakes import gpu_files

SOCKET = "/run/containerd/containerd.sock"
"""Each node has a /run of its own."""
RUN = ["/ranksnap/bin/ranksnap", "run"]
SERVER = ["/ranksnap/bin/python", "/share/pod_server.py"]
IMAGES = {
    "pause:1": {"Entrypoint": ["/bin/sleep", "infinity"]},
    "server:1": {"Entrypoint": SERVER, "Cmd": ["of-the-image"], "Volumes": {"/declared": {}}},
    "server:2": {"Entrypoint": SERVER, "Cmd": ["of-another-image"], "Volumes": {"/declared": {}}},
}
_EXITED = 2
_OWN, _NODES = 1, 2
_ID = {"id": (1, "string")}
_TYPES = cri.message_types(
    {
        **cri.SCHEMA,
        **{f"{verb}Request": _ID for verb in ("StartContainer", "StopPodSandbox", "RemovePodSandbox")},
        **{f"{verb}Response": {} for verb in ("StartContainer", "StopPodSandbox", "RemovePodSandbox")},
        "RunPodSandboxRequest": {"config": (1, "SandboxConfig")},
        "RunPodSandboxResponse": _ID,
        "SandboxConfig": {
            "metadata": (1, "SandboxMetadata"),
            "hostname": (2, "string"),
            "log_directory": (3, "string"),
            "labels": (6, "Pair*"),
            "linux": (8, "SandboxLinux"),
        },
        "Sandbox": {"network": (5, "Name")},
        "CreateContainerRequest": {
            "sandbox": (1, "string"),
            "config": (2, "ContainerConfig"),
            "sandbox_config": (3, "SandboxConfig"),
        },
        "CreateContainerResponse": _ID,
        "ContainerConfig": {
            "metadata": (1, "Name"),
            "image": (2, "Name"),
            "command": (3, "string*"),
            "args": (4, "string*"),
            "envs": (6, "Pair*"),
            "mounts": (7, "Mount*"),
            "devices": (8, "Device*"),
            "labels": (9, "Pair*"),
            "log_path": (11, "string"),
            "linux": (15, "Linux"),
        },
        "Device": {"inside": (1, "string"), "source": (2, "string"), "rights": (3, "string")},
        "Linux": {"resources": (1, "Resources"), "security": (2, "Security")},
        "Resources": {"oom_score_adj": (5, "int64")},
        "Security": {"namespaces": (3, "Namespaces"), "user": (5, "Number"), "read_only": (7, "bool")},
        "SandboxLinux": {"cgroup": (1, "string"), "security": (2, "SandboxSecurity")},
        "SandboxSecurity": {"namespaces": (1, "Namespaces")},
        "Namespaces": {"network": (1, "int64"), "pid": (2, "int64")},
        "Number": {"value": (1, "int64")},
        "Status": {"state": (3, "int64"), "exit_code": (7, "int64")},
        "ExecSyncRequest": {"id": (1, "string"), "command": (2, "string*")},
        "ExecSyncResponse": {"output": (1, "string"), "errors": (2, "string"), "code": (3, "int64")},
    }
)
_CONFIG = """
version = 2
root = "{home}/root"
disabled_plugins = ["io.containerd.internal.v1.opt"]
[plugins."io.containerd.grpc.v1.cri"]
sandbox_image = "localhost/pause:1"
restrict_oom_score_adj = true
disable_apparmor = true
cni = {{bin_dir = "{programs}/usr/lib/cni", conf_dir = "{home}/cni"}}
"""
# The plugins keep notes in /var/lib/cni, whatever they are told.
_PREPARE = """
mount -t tmpfs run /run; mount -t tmpfs lib /var/lib
ip route add 10.79.$1.0/24 via $2
"""


def _pairs(mapping):
    return [{"key": key, "value": value} for key, value in mapping.items()]


def write_images(archive):
    """They share one layer, a small Debian."""
    layer = io.BytesIO()
    with tarfile.open(fileobj=layer, mode="w") as tar:
        tar.add(debian("bookworm"), ".", lambda entry: None if "/usr/share/" in entry.name else entry)
        tar.addfile(tarfile.TarInfo("etc/passwd"))
    layers = {"type": "layers", "diff_ids": [f"sha256:{hashlib.sha256(layer.getvalue()).hexdigest()}"]}
    machine = {"x86_64": "amd64", "aarch64": "arm64"}[os.uname().machine]
    files, manifest = {"layer.tar": layer.getvalue()}, []
    for name, config in IMAGES.items():
        image = {"architecture": machine, "os": "linux", "config": config, "rootfs": layers}
        files[f"{name}.json"] = json.dumps(image).encode()
        manifest.append(
            {"Config": f"{name}.json", "RepoTags": [f"localhost/{name}"], "Layers": ["layer.tar"]}
        )
    with tarfile.open(archive, "w") as tar:
        for name, data in (files | {"manifest.json": json.dumps(manifest).encode()}).items():
            (entry := tarfile.TarInfo(name)).size = len(data)
            tar.addfile(entry, io.BytesIO(data))


class Node:
    """One of a lab's two nodes."""

    def __init__(self, cluster, number, portable):
        self.name, self.pid, self.address = map(
            cluster.state["nodes"][number].get, ("name", "pid", "address")
        )
        self.cluster, self.portable, self.pods = cluster, portable, []
        self.home = cluster.home / f"containerd-{self.name}"
        self.cgroup = f"ranksnap-test-{secrets.token_hex(4)}"
        self.enter = ["nsenter", f"--target={self.pid}", "--net", "--mount", "--uts", "--"]
        self._number, self._daemon = number, Daemon(cluster.home, self.home.name)
        self._programs = unpacked("containerd", "containernetworking-plugins")

    def start(self, images):
        other = 1 - self._number
        run(
            *self.enter,
            "sh",
            "-ec",
            _PREPARE,
            "sh",
            str(other),
            self.cluster.state["nodes"][other]["address"],
        )
        run(*self.enter, "sh", "-ec", gpu_files.PRIVATE_DEV, "sh", "0", "1")
        (self.home / "cni").mkdir(parents=True)
        addresses = {"type": "host-local", "subnet": f"10.79.{self._number}.0/24"}
        plugin = {"type": "ptp", "ipam": addresses | {"routes": [{"dst": "10.76.0.0/14"}]}}
        network = {"cniVersion": "0.4.0", "name": "pods", "plugins": [plugin]}
        (self.home / "cni/pods.conflist").write_text(json.dumps(network))
        (config := self.home / "config.toml").write_text(
            _CONFIG.format(home=self.home, programs=self._programs)
        )
        programs = self._programs / "usr/bin"
        command = [*self.enter, str(programs / "containerd"), f"--config={config}"]
        self._daemon.start(command, {"PATH": f"{programs}:{search_path()}"})
        self._daemon.wait_until(lambda: self._answers("ListContainers"))
        run(*self.enter, programs / "ctr", f"--address={SOCKET}", "-n", "k8s.io", "images", "import", images)
        for name in IMAGES:
            wait_until(
                lambda name=name: self.ask("ImageStatus", image={"name": f"localhost/{name}"}).image.id
            )

    def _answers(self, method):
        with suppress(Unavailable):
            return self.ask(method) is not None

    def ask(self, method, **fields):
        with cri.Runtime(Path(f"/proc/{self.pid}/root{SOCKET}"), _TYPES) as runtime:
            return runtime.ask(method, **fields)

    def give_lowest_address_next(self):
        for note in Path(f"/proc/{self.pid}/root/var/lib/cni").rglob("last_reserved_ip*"):
            note.unlink()

    def clear(self):
        while self.pods:
            self.pods[-1].delete()

    def stop(self):
        self.clear()
        self._daemon.stop()
        for hierarchy in cgroups.folders(os.getpid()):
            for top in {hierarchy, *hierarchy.parents}:
                cgroup.remove(top / self.cgroup)


class Pod:
    def __init__(self, node, namespace, name, labels=(), host_network=False):
        self._namespaces = {"pid": _OWN, "network": _NODES if host_network else 0}
        self.node, self.namespace, self.name, self.uid = node, namespace, name, str(uuid.uuid4())
        self.folder = node.home / "kubelet/pods" / self.uid
        self.folder.mkdir(parents=True)
        self._labels = _pairs(dict(labels))
        self._config = {
            "metadata": {"name": f"{name}-{self.uid[:5]}", "uid": self.uid, "namespace": namespace},
            "hostname": "" if host_network else name,
            "log_directory": str(self.folder),
            "labels": self._labels,
            "linux": {
                "cgroup": f"{node.cgroup}/kubepods/besteffort/pod{self.uid}",
                "security": {"namespaces": self._namespaces},
            },
        }
        self.sandbox = node.ask("RunPodSandbox", config=self._config).id
        node.pods.append(self)
        self.place = f"{node.name}/{self._config['metadata']['name']}"
        self.address = node.ask("PodSandboxStatus", id=self.sandbox).status.network.name or node.address
        full = f"{name}.peers.{namespace}.svc.cluster.local"
        own = node.name if host_network else f"{full}\t{name}"
        (self.folder / "etc-hosts").write_text(f"127.0.0.1 localhost\n{self.address}\t{own}\n")

    def empty_dir(self, name):
        (folder := self.folder / "volumes/kubernetes.io~empty-dir" / name).mkdir(parents=True, exist_ok=True)
        folder.chmod(0o777)
        return folder

    def start_job(self, job, annotations=(), **options):
        """With the command that the webhook gives a pod which has none."""
        asked = {
            f"ranksnap.io/{key}": value for key, value in {"restore": "true", **dict(annotations)}.items()
        }
        metadata = {"labels": {"ranksnap.io/job": job}, "annotations": asked}
        pod = {"metadata": metadata, "spec": {"containers": [{"name": "main"}]}}
        patch = wrap(pod, self.namespace, NodeFolders(PurePosixPath("/"), PurePosixPath("/")))
        return self.start(
            next(each["value"] for each in patch if each["path"].endswith("/command")), **options
        )

    def start(
        self, command, args=(), image="server:1", user=0, env=(), mounts=(), devices=(), read_only=False
    ):
        cluster = self.node.cluster
        fixed = {
            "/ranksnap": self.node.portable,
            "/run/ranksnap": cluster.home / "nodes" / self.node.name / "socket",
            "/share": cluster.share,
        }
        writable = {"/etc/hosts": self.folder / "etc-hosts", **dict(mounts)}
        config = {
            "metadata": {"name": "main"},
            "image": {"name": f"localhost/{image}"},
            "command": command,
            "args": args,
            "envs": _pairs({"RANKSNAP_NODE_DIR": "/run/ranksnap", "PATH": "/usr/bin:/bin", **dict(env)}),
            "mounts": [
                {"inside": inside, "source": str(source), "readonly": inside in fixed}
                for inside, source in (fixed | writable).items()
            ],
            "devices": [{"inside": path, "source": path, "rights": "rw"} for path in devices],
            "labels": self._labels,
            "log_path": "log",
            "linux": {
                "resources": {"oom_score_adj": 900},
                "security": {"namespaces": self._namespaces, "user": {"value": user}, "read_only": read_only},
            },
        }
        made = self.node.ask(
            "CreateContainer", sandbox=self.sandbox, config=config, sandbox_config=self._config
        )
        self.container = made.id
        self.node.ask("StartContainer", id=self.container)
        return self

    def exec(self, *command):
        return self.node.ask("ExecSync", id=self.container, command=command)

    def _status(self):
        return self.node.ask("ContainerStatus", id=self.container).status

    def log(self):
        return (self.folder / "log").read_text()

    def exit_code(self):
        wait_until(lambda: self._status().state == _EXITED, f"the end of pod {self.name}", 120)
        return self._status().exit_code

    def do(self, code, port=8000):
        """Has `jobs/pod_server.py` run that, once it listens. The question comes from the pod's node."""

        def connected():
            assert self._status().state != _EXITED, self.log()
            connection = tcp_socket_beside(self.node.pid)
            connection.settimeout(120)
            return connection.close() if connection.connect_ex((self.address, port)) else connection

        with wait_until(connected, f"the server in pod {self.name}", 120) as connection:
            connection.sendall(code.encode())
            connection.shutdown(socket.SHUT_WR)
            with connection.makefile("rb") as file:
                answer = json.load(file)
        assert "error" not in answer, answer["error"]
        return answer["result"]

    def delete(self):
        self.node.pods.remove(self)
        for method in ("StopPodSandbox", "RemovePodSandbox"):
            self.node.ask(method, id=self.sandbox)
