"""An agent that runs on this machine, and the keepers that it leaves behind."""

import sys
from collections.abc import Mapping, Sequence
from pathlib import Path

from ranksnap import paths
from ranksnap.lab.daemon import Daemon
from ranksnap.lab.processes import end, everyone
from ranksnap.node.linux import wire

RANKSNAP = (sys.executable, "-m", "ranksnap")
"""The `ranksnap` command of this very installation, wherever PATH leads."""

_KEEPER = "ranksnap.node.keeper"
_KEEPER_GRACE = 20
_SECRETS = ("RANKSNAP_DATABASE", "RANKSNAP_TOKEN", "RANKSNAP_RECOVERY_KEY")


def agent_environment(node: Mapping[str, str]) -> dict[str, str]:
    """The node's environment with no credentials, and with a home that holds none either."""
    kept = {name: value for name, value in node.items() if name not in _SECRETS}
    return kept | {"RANKSNAP_HOME": node["RANKSNAP_NODE_DIR"]}


def accepts_connections(node_dir: Path) -> bool:
    try:
        wire.connect(node_dir / paths.agent_socket().name).close()
    except OSError:
        return False
    return True


class Agent:
    def __init__(self, home: Path, name: str, node_dir: Path) -> None:
        self.daemon = Daemon(home, name)
        self.node_dir = node_dir

    def start(self, node: Mapping[str, str], enter: Sequence[str] = ()) -> None:
        self.node_dir.mkdir(parents=True, exist_ok=True)
        self.daemon.start([*enter, *RANKSNAP, "agent"], agent_environment(node))

    def ready(self) -> bool:
        return accepts_connections(self.node_dir)

    def stop(self) -> None:
        """Ends the node's jobs too. Keepers are no children of an agent that has been restarted."""
        mark = f"RANKSNAP_NODE_DIR={self.node_dir}"
        keepers = (p for p in everyone() if _KEEPER in p.words("cmdline") and mark in p.words("environ"))
        end([*keepers, *filter(None, [self.daemon.process])], _KEEPER_GRACE)
        self.daemon.stop()
        for staged in self.node_dir.glob("images/*/gpu*"):  # kept warm, or of an operation that was cut short
            from ranksnap.node.gpu import host_memory  # slow to import, and seldom needed

            host_memory.free(staged)
