"""A node of Kubernetes: a root of its own in new namespaces, with systemd, containerd and a kubelet."""

import os
import secrets
import shutil
import signal
import socket
import struct
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NoReturn

from ranksnap.lab.daemon import Daemon, write_private
from ranksnap.lab.kubernetes import images
from ranksnap.lab.kubernetes.control_plane import SERVICES, folder_of
from ranksnap.lab.kubernetes.node_files import KEYS, PROGRAMS, node_files, pods_of
from ranksnap.lab.network import HUB_ADDRESS, PREFIX_LENGTH, Holder, Hub
from ranksnap.lab.node import Node, RunningNode, hosts_file
from ranksnap.lab.processes import HostProcess, end, holds_within
from ranksnap.model.errors import RanksnapError, Unavailable
from ranksnap.node.linux import cgroups, mounts, wire
from ranksnap.node.linux import processes as proc
from ranksnap.toolchain.commands import SYSTEM_PATH, run, search_path

_RANKSNAP = "/var/lib/ranksnap"
_CGROUPS = Path("/sys/fs/cgroup")
_SHARES = "4096"
"""Four times those of one process, since a node is many."""
_JOIN = 'while [ "$1" != -- ]; do echo 0 > "$1/cgroup.procs"; shift; done; shift; exec "$@"'
_CREDENTIALS = struct.Struct("iII")


class KubernetesNode(Node):
    def __init__(self, home: Path, hub: Hub, number: int) -> None:
        super().__init__(home, hub, number)
        self._holder = Holder(home, f"{self.name}-network")
        self._machine = Daemon(home, self.name)
        self._folder = folder_of(home) / self.name
        self._cgroups_file = home / f"run/{self.name}.cgroups"

    def own_settings(self) -> dict[str, str]:
        return {
            "RANKSNAP_NODE_DIR": f"{_RANKSNAP}/node",
            "RANKSNAP_TOOLS": f"{_RANKSNAP}/current/tools",
            "KUBECONFIG": f"{KEYS}/kubeconfig",
            "HOME": "/root",
            "PATH": f"{_RANKSNAP}/current/bin:{PROGRAMS}/bin:{SYSTEM_PATH}",
        }

    def boot(self, debian: Path, programs: Path, keys: Path, store: str) -> None:
        """Starts the node unless it is running, and returns when its containerd listens."""
        if not self._machine.process:
            self.stop()
            try:
                self._connect()
                self._power_on(debian, programs, keys, store)
            except BaseException:
                self.stop()
                raise
        self._machine.wait_until(self._has_containerd)

    def load(self, wanted: Sequence[images.Image]) -> None:
        images.load(wanted, [*self._enter(), "/usr/bin/ctr", "--namespace=k8s.io"])

    def start(self, settings: Mapping[str, str]) -> RunningNode:
        """The agent is the chart's to start."""
        self._machine.wait_until(self._agent_pid)
        agent, init = self._agent_pid(), self._running_pid()
        return RunningNode(name=self.name, address=self.address, agent_pid=agent, pid=init)

    def become(self, command: Sequence[str], settings: Mapping[str, str]) -> NoReturn:
        # tini stays in this machine's PID namespace, and passes signals on to its child in the node's.
        argv = [*self._enter("--no-fork"), "/usr/bin/env", f"PATH={settings['PATH']}", "tini", "-s", "--"]
        for number in (signal.SIGPIPE, signal.SIGXFSZ):
            signal.signal(number, signal.SIG_DFL)
        os.execvpe(argv[0], [*argv, *command], {**settings, "PATH": search_path()})

    def stop(self) -> None:
        groups = self._cgroups()
        for state in (file for group in groups for file in group.rglob("freezer.state")):
            with suppress(OSError):  # a frozen process would outlast SIGKILL
                state.write_text("THAWED")
        end(filter(None, [self._init()]), grace=0, ask=signal.SIGKILL)
        self._machine.stop()
        self._holder.stop()
        if not holds_within(30, lambda: all(map(_removed, groups))):
            raise RanksnapError(f"a process of {self.name} is left in {groups[0]}. Run `lab down` again.")
        self._cgroups_file.unlink(missing_ok=True)
        run("rm", "-rf", "--one-file-system", self._folder)

    def _connect(self) -> None:
        self._holder.hold()
        peer = f"eth0 address 02:77:00:00:00:{self.number:02x} netns {self._holder.running_pid}"
        self.hub.plug(self.name, f"link add {self.name} type veth peer name {peer}")
        self._holder.ip(
            *("link set lo up", f"address add {self.address}/{PREFIX_LENGTH} dev eth0", "link set eth0 up"),
            f"route add default via {HUB_ADDRESS}",
        )
        # The hub has no default route, so what is not for a pod or a Service ends there.
        routed = [pods_of(self.number), *([SERVICES] if self.number == 1 else [])]
        self.hub.holder.ip(*(f"route replace {network} via {self.address}" for network in routed))
        run(*self.hub.holder.enter(), "sh", "-c", "echo 1 > /proc/sys/net/ipv4/ip_forward")

    def _power_on(self, debian: Path, programs: Path, keys: Path, store: str) -> None:
        logs = self.home / "logs" / self.name
        shutil.rmtree(logs, ignore_errors=True)
        run("mkdir", "-p", logs, *(self._folder / part for part in ("upper", "work", "root", "lib")))
        # With version 2, the node could have controllers only by a change to the cgroups above it.
        files = node_files(self.number, limits=not (_CGROUPS / "cgroup.controllers").exists())
        for name, text in (files | {"etc/hosts": hosts_file(self.home).read_text()}).items():
            mode = "--mode=755" if text.startswith("#!") else "--mode=644"
            run("install", "-D", mode, "/dev/stdin", self._folder / "upper" / name, stdin=text)
        shared = [self.home / "share", *([] if "://" in store else [Path(store)])]
        hierarchies = self._make_cgroups()
        places: list[tuple[Path, str | Path, str]] = [
            (self._folder / "lib", "/var/lib", "rw"),  # containers' overlays cannot be written on an overlay
            (logs, "/var/log", "rw"),
            (programs, PROGRAMS, "ro"),
            (keys, KEYS, "ro"),
            *((folder, folder, "rw") for folder in shared),
            *((group, point, "rw") for group, point in hierarchies.items()),
        ]
        # By a link, since the overlay's options cannot name just any path.
        (self._folder / "debian").symlink_to(debian)
        layers = ":".join(f"debian/{part}" for part in ("node", "python", "base"))
        self._machine.start(
            [
                *self._joining(),
                *self._holder.enter(),
                *("unshare", "--mount", "--pid", "--uts", "--ipc", "--cgroup", "--kill-child", "sh"),
                *(Path(__file__).with_name("boot.sh"), self.name, self._folder, layers),
                *(word for place in places for word in place),
            ]
        )

    def _make_cgroups(self) -> dict[Path, Path]:
        """One below this process's in each hierarchy, with the place where the node is to see it."""
        name = f"ranksnap-lab-{self.name}-{secrets.token_hex(4)}"
        points = {Path(mount.point) for mount in mounts.table() if mount.kind in ("cgroup", "cgroup2")}
        made = {
            parent / name: next(above for above in (parent, *parent.parents) if above in points)
            for parent in cgroups.folders(os.getpid())
            if (parent / "cgroup.procs").exists()
        }
        write_private(self._cgroups_file, "".join(f"{group}\n" for group in made))
        for group in made:
            group.mkdir()
            if (group / "tasks").exists():  # version 1
                for file in (*group.glob("cpuset.cpus"), *group.glob("cpuset.mems")):  # they start empty
                    file.write_text((group.parent / file.name).read_text())
                for file in group.glob("cpu.shares"):
                    file.write_text(_SHARES)
        return made

    def _cgroups(self) -> list[Path]:
        try:
            return [Path(line) for line in self._cgroups_file.read_text().splitlines()]
        except FileNotFoundError:
            return []

    def _joining(self) -> list[str]:
        return ["sh", "-ec", _JOIN, "sh", *map(str, self._cgroups()), "--"]

    def _init(self) -> HostProcess | None:
        children = proc.children(pid) if (pid := self._machine.pid) else []
        return HostProcess.of(children[0]) if children else None

    def _running_pid(self) -> int:
        if not (init := self._init()):
            raise Unavailable(f"the lab's {self.name} is not running. Run `ranksnap lab up`.")
        return init.pid

    def _enter(self, *options: str) -> list[str]:
        return [*self._joining(), "nsenter", f"--target={self._running_pid()}", "--all", *options, "--"]

    def _has_containerd(self) -> bool:
        init = self._init()
        if not init or init.words("comm") != ["systemd\n"]:  # until then, its root is this machine's
            return False
        return Path(f"/proc/{init.pid}/root/run/containerd/containerd.sock").exists()

    def _agent_pid(self) -> int:
        try:
            with wire.connect(self._folder / "lib/ranksnap/node/agent.sock") as agent:
                credentials = agent.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
        except OSError:
            return 0
        return int(_CREDENTIALS.unpack(credentials)[0])


def _removed(group: Path) -> bool:
    for folder, _, _ in os.walk(group, topdown=False):
        with suppress(OSError):
            os.rmdir(folder)
    return not group.exists()
