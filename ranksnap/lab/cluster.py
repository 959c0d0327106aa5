"""The lab of one home: its services, its network and its nodes."""

import os
import platform
from collections.abc import Mapping, Sequence
from contextlib import suppress
from multiprocessing.pool import ThreadPool
from pathlib import Path
from typing import TYPE_CHECKING, NoReturn

from ranksnap.lab import emulator, guest_image, namespace_node
from ranksnap.lab.daemon import write_private
from ranksnap.lab.guest_node import GuestNode
from ranksnap.lab.guest_payload import write_payload
from ranksnap.lab.kubernetes.control_plane import folder_of
from ranksnap.lab.kubernetes.node import KubernetesNode
from ranksnap.lab.network import Hub, seen_from_nodes
from ranksnap.lab.node import Node, RunningNode, hosts_file, in_folder
from ranksnap.lab.services import SERVICES, Services
from ranksnap.model.errors import BadUsage, NotFound, Refused
from ranksnap.model.record import Record
from ranksnap.toolchain import apt
from ranksnap.toolchain.commands import Say, require_root
from ranksnap.toolchain.install import ensure_tools

if TYPE_CHECKING:
    from ranksnap.lab.kubernetes.cluster import Kubernetes

_DEFAULT_NODES = 2
_MOST_NAMESPACES = 64
_MOST_MACHINES = 8
_PASSED_ON = ("RANKSNAP_", "OTEL_", "AWS_", "TRACEPARENT")


class _Layout(Record):
    nodes: int
    rdma: bool
    store: str
    settings: dict[str, str]
    """Those of the last `lab up`."""
    private_tmp: bool = False
    kubernetes: bool = False

    def __str__(self) -> str:
        kind = "guests" if self.rdma else "kubelets" if self.kubernetes else "namespace nodes"
        return f"{self.nodes} {kind}"


class Lab:
    def __init__(self, home: Path, say: Say, from_files: Mapping[str, str] = {}) -> None:
        """`from_files` is what the caller's settings files hold, as variables."""
        self.services = Services(home, say, callers := {**os.environ, **from_files})
        self._callers_settings = {
            name: value for name, value in callers.items() if name.startswith(_PASSED_ON)
        }
        for only_for_servers in ("RANKSNAP_DATABASE", "RANKSNAP_RECOVERY_KEY"):
            self._callers_settings.pop(only_for_servers, None)
        self._home = home
        self._say = say
        self._hub = Hub(home)
        self._layout_file = home / "run/lab.json"

    def up(
        self,
        nodes: int | None = None,
        rdma: bool = False,
        private_tmp: bool = False,
        kubernetes: bool = False,
    ) -> list[RunningNode]:
        """Starts whatever is not running. A lab that is up keeps its number and kind of nodes."""
        if rdma and kubernetes:
            raise BadUsage("a lab has guests or kubelets, not both. Give --rdma or --kubernetes.")
        flag = " with --rdma" if rdma else " with --kubernetes" if kubernetes else ""
        most = _MOST_MACHINES if flag else _MOST_NAMESPACES
        if nodes is not None and not 1 <= nodes <= most:
            raise BadUsage(f"--nodes takes 1 to {most}{flag}, not {nodes}.")
        if rdma and platform.machine() != "x86_64":
            raise Refused(f"RDMA guests need an x86-64 machine, and this one is {platform.machine()}.")
        require_root("`ranksnap lab up`")
        with self.services.exclusive():
            layout = self._choose_layout(nodes, rdma, private_tmp, kubernetes)
            apt.install(
                namespace_node.PACKAGES + (guest_image.HOST_PACKAGES if layout.rdma else ()), self._say
            )
            ensure_tools(self._say)
            write_private(self._layout_file, layout.model_dump_json())
            members = self._nodes(layout)
            self._lay_network(members)
            if layout.kubernetes:
                kubelets = [node for node in members if isinstance(node, KubernetesNode)]
                self._kubernetes().up(kubelets, layout.store, layout.settings)
                return [node.start(self._settings(node, layout)) for node in members]
            self._boot(members, layout)
            endpoints = self.services.start("postgres", "temporal")
            self._hub.relay([endpoints.api, endpoints.temporal, layout.store, *layout.settings.values()])
            self._say(f"Waiting for {', '.join(node.name for node in members)}")
            # Unlike an executor, this pool does not make Ctrl-C wait for a slow guest.
            with ThreadPool(len(members)) as pool:
                started = pool.map_async(lambda node: node.start(self._settings(node, layout)), members)
                self.services.start("server")
                return started.get()

    def become(self, name: str, command: Sequence[str]) -> NoReturn:
        """Runs the command on a node, in place of this process."""
        require_root("`ranksnap lab exec`")
        layout = self._layout()
        if not layout:
            raise Refused(f"no lab is up in {self._home}. Run `ranksnap lab up`.")
        nodes = {node.name: node for node in self._nodes(layout)}
        if name not in nodes:
            raise NotFound(f"the lab has no node {name!r}. Its nodes are {', '.join(nodes)}.")
        endpoints = self.services.endpoints
        settings = {"RANKSNAP_TOKEN": endpoints.token, **self._settings(nodes[name], layout)}
        folder = "/"
        with suppress(FileNotFoundError):
            folder = os.getcwd()
        nodes[name].become(in_folder(folder, command), settings)

    def down(self) -> None:
        """Ends the nodes, their jobs and the services. The ledger and the store are kept."""
        if (self._home / "run").is_dir():
            require_root(f"stopping what runs in {self._home}")
            with self.services.exclusive():
                self._remove_nodes()
                self.services.stop(*SERVICES)

    @property
    def kubeconfig(self) -> Path | None:
        file = folder_of(self._home) / "kubeconfig"
        return file if file.exists() else None

    def _kubernetes(self) -> "Kubernetes":
        from ranksnap.lab.kubernetes.cluster import Kubernetes  # slow to import, and `lab exec` needs none

        return Kubernetes(self.services, self._hub, self._say)

    def _layout(self) -> _Layout | None:
        try:
            return _Layout.model_validate_json(self._layout_file.read_bytes())
        except FileNotFoundError:
            return None

    def _choose_layout(self, nodes: int | None, rdma: bool, private_tmp: bool, kubernetes: bool) -> _Layout:
        old = self._layout()
        if old and self._hub.holder.process:
            if (
                nodes not in (None, old.nodes)
                or (rdma and not old.rdma)
                or (kubernetes and not old.kubernetes)
            ):
                raise Refused(f"the lab in {self._home} is up with {old}. Run `ranksnap lab down` first.")
            if private_tmp and not (old.private_tmp or old.rdma or old.kubernetes):
                raise Refused(
                    f"the nodes of the lab in {self._home} share /tmp. Run `ranksnap lab down` first."
                )
            return old.replace(settings=self._callers_settings)
        if kubernetes and "server" in self.services.pids():
            raise Refused(
                f"a server runs in {self._home}, and the chart brings its own. Run `ranksnap down`."
            )
        self._remove_nodes()
        return _Layout(
            nodes=nodes or _DEFAULT_NODES,
            rdma=rdma,
            store=self.services.store,
            settings=self._callers_settings,
            private_tmp=private_tmp,
            kubernetes=kubernetes,
        )

    def _nodes(self, layout: _Layout) -> list[Node]:
        plain = GuestNode if layout.rdma else namespace_node.NamespaceNode
        kind = KubernetesNode if layout.kubernetes else plain
        return [kind(self._home, self._hub, number) for number in range(1, layout.nodes + 1)]

    def _settings(self, node: Node, layout: _Layout) -> dict[str, str]:
        settings = layout.settings | self._callers_settings | self.services.node_environment()
        settings |= {"RANKSNAP_STORE": layout.store}
        settings |= {"RANKSNAP_NODE": node.name, "RANKSNAP_NODE_ADDRESS": node.address}
        return seen_from_nodes(settings) | node.own_settings()

    def _lay_network(self, nodes: list[Node]) -> None:
        for folder in ("lab", "share"):
            (self._home / folder).mkdir(exist_ok=True)
        lines = ["127.0.0.1 localhost", "::1 localhost", *(f"{node.address} {node.name}" for node in nodes)]
        hosts = hosts_file(self._home)
        if not self._hub.holder.process:
            hosts.write_text("\n".join(lines) + "\n")
            hosts.chmod(0o644)
            self._hub.start()

    def _boot(self, nodes: list[Node], layout: _Layout) -> None:
        if layout.rdma:
            image = guest_image.guest_image(self._say)
            write_payload(self._home / "lab", image)
        for node in nodes:
            if isinstance(node, GuestNode):
                node.boot(emulator.command(self._say), image, layout.store)
            elif isinstance(node, namespace_node.NamespaceNode):
                node.boot(layout.store, layout.private_tmp)

    def _remove_nodes(self) -> None:
        if layout := self._layout():
            with ThreadPool(layout.nodes) as pool:
                pool.map(lambda node: node.stop(), self._nodes(layout))
            if layout.kubernetes:
                self._kubernetes().down()
        self._hub.stop()
        self._layout_file.unlink(missing_ok=True)
