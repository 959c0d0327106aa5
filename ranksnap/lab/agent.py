"""An agent that runs on this machine, and the keepers that it leaves behind."""

import os
import socket
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path

from ranksnap import paths
from ranksnap.lab.daemon import Daemon
from ranksnap.lab.processes import end, everyone

RANKSNAP = (sys.executable, "-m", "ranksnap")
"""The `ranksnap` command of this very installation, wherever PATH leads."""

_KEEPER = "ranksnap.node.keeper"
_KEEPER_GRACE = 20
_SECRETS = ("RANKSNAP_DATABASE", "RANKSNAP_TOKEN")


def agent_environment(node: Mapping[str, str]) -> dict[str, str]:
    """The node's environment with no credentials, and with a home that holds none either."""
    kept = {name: value for name, value in node.items() if name not in _SECRETS}
    return kept | {"RANKSNAP_HOME": node["RANKSNAP_NODE_DIR"]}


class Agent:
    def __init__(self, home: Path, name: str, node_dir: Path) -> None:
        self.daemon = Daemon(home, name)
        self.node_dir = node_dir

    def start(self, node: Mapping[str, str], enter: Sequence[str] = ()) -> None:
        self.node_dir.mkdir(parents=True, exist_ok=True)
        self.daemon.start([*enter, *RANKSNAP, "agent"], agent_environment(node))

    def ready(self) -> bool:
        # Through a descriptor, since a socket's address holds only 107 bytes.
        folder = os.open(self.node_dir, os.O_PATH)
        try:
            with socket.socket(socket.AF_UNIX) as probe:
                return probe.connect_ex(f"/proc/self/fd/{folder}/{paths.agent_socket().name}") == 0
        finally:
            os.close(folder)

    def stop(self) -> None:
        """Ends the node's jobs too. Keepers are no children of an agent that has been restarted."""
        mark = f"RANKSNAP_NODE_DIR={self.node_dir}"
        keepers = (p for p in everyone() if _KEEPER in p.words("cmdline") and mark in p.words("environ"))
        end([*keepers, *filter(None, [self.daemon.process])], _KEEPER_GRACE)
        self.daemon.stop()
