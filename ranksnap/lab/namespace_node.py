"""A node made of network, mount and UTS namespaces. It shares this machine's files and pids."""

import os
import signal
import sys
import sysconfig
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NoReturn

import ranksnap
from ranksnap import paths
from ranksnap.lab.agent import Agent
from ranksnap.lab.network import MTU, PREFIX_LENGTH, Holder, Hub, empty_namespace_of
from ranksnap.lab.node import Node, RunningNode, hosts_file
from ranksnap.node.network import perch
from ranksnap.toolchain.commands import run, search_path

PACKAGES = ("iproute2", "nftables", "mount")

# A new sysfs lists the node's own links. The cgroups below the old one are carried over.
_FURNISH = """
echo "$1" > /proc/sys/kernel/hostname
mount --bind "$2" /etc/hosts
mount -t sysfs sysfs "$3"
mount --rbind /sys/fs/cgroup "$3/fs/cgroup"
mount --move "$3" /sys
"""

# The working folder stays on the machine's /tmp while the node's own covers it.
_TEMPORARY = """
cd "$1"; top=$1; own=$2; shift 2
if [ "$own" = True ]; then mount -t tmpfs -o mode=1777,nosuid,nodev tmp "$top"; fi
umask 022
for shared; do
    mkdir -p "$top/$shared"
    mount --no-canonicalize --rbind "./$shared" "$top/$shared"
done
"""
_TEMPORARY_FOLDERS = (Path("/tmp"), Path("/var/tmp"))


def _environment(settings: Mapping[str, str]) -> dict[str, str]:
    """All of the caller's, but for its RANKSNAP_* variables: `settings` has those that a node may see."""
    kept = {name: value for name, value in os.environ.items() if not name.startswith("RANKSNAP_")}
    return kept | dict(settings)


class NamespaceNode(Node):
    def __init__(self, home: Path, hub: Hub, number: int) -> None:
        super().__init__(home, hub, number)
        self._holder = Holder(home, self.name)
        self._agent = Agent(home, f"{self.name}-agent", home / "nodes" / self.name)

    def own_settings(self) -> dict[str, str]:
        path = os.pathsep.join([sysconfig.get_path("scripts"), search_path()])
        return {"RANKSNAP_NODE_DIR": str(self._agent.node_dir), "PATH": path}

    def _enter(self) -> list[str]:
        return self._holder.enter("--mount", "--uts")

    def boot(self, store: str, private_tmp: bool) -> None:
        """Makes the namespaces, unless they are there."""
        if not self._holder.process:
            self.stop()
            try:
                self._create()
                self._lay_temporary_folders(store, private_tmp)
            except BaseException:
                self.stop()
                raise

    def start(self, settings: Mapping[str, str]) -> RunningNode:
        if not self._agent.daemon.process:
            self._agent.start(_environment(settings), self._enter())
        agent = self._agent.daemon.wait_until(self._agent.ready)
        return RunningNode(
            name=self.name, address=self.address, agent_pid=agent.pid, pid=self._holder.running_pid
        )

    def _create(self) -> None:
        self._holder.hold("--mount", "--propagation=slave", "--uts")
        peer = f"eth0 mtu {MTU} address 02:77:00:00:00:{self.number:02x} netns {self._holder.running_pid}"
        self.hub.plug(self.name, f"link add {self.name} type veth peer name {peer}")
        self._holder.ip(
            "link set lo up", f"address add {self.address}/{PREFIX_LENGTH} dev eth0", "link set eth0 up"
        )
        staging = self.home / "lab/sys"
        staging.mkdir(exist_ok=True)
        run(*self._enter(), "sh", "-ec", _FURNISH, "sh", self.name, hosts_file(self.home), staging)

    def _lay_temporary_folders(self, store: str, private: bool) -> None:
        """What a cluster would share or install is a mount, even under /tmp, and so is not temporary."""
        installed = (
            Path(sys.prefix),
            Path(sys.base_prefix),
            Path(ranksnap.__file__).parents[1],
            paths.cache(),
        )
        wanted = (self.home, *installed, paths.tools(), Path(store.removeprefix("file://")))
        shared = {path.resolve() for path in wanted if path.is_absolute() and path.is_dir()}
        for top in {folder.resolve() for folder in _TEMPORARY_FOLDERS if folder.is_dir()}:
            inside = {path for path in shared if top in path.parents}
            outermost = (path.relative_to(top) for path in inside if not inside.intersection(path.parents))
            run(*self._enter(), "sh", "-ec", _TEMPORARY, "sh", top, str(private), *outermost)

    def become(self, command: Sequence[str], settings: Mapping[str, str]) -> NoReturn:
        argv = [*self._enter(), *command]
        # Python ignores these two, and an ignored signal stays so across exec.
        for number in (signal.SIGPIPE, signal.SIGXFSZ):
            signal.signal(number, signal.SIG_DFL)
        os.execvpe(argv[0], argv, _environment(settings))

    def stop(self) -> None:
        if not self._holder.process and (agent := self._agent.daemon.process):
            # The holder has died, so the agent is the last process known to be inside.
            empty_namespace_of(agent)
        self._agent.stop()
        if holder := self._holder.process:
            empty_namespace_of(holder)
        self._holder.stop()
        perch.sweep()
