"""What the lab asks of a node, whichever kind it is."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NoReturn

from ranksnap.lab.network import Hub, address_of
from ranksnap.model.record import Record


class RunningNode(Record):
    name: str
    address: str
    agent_pid: int
    """On this machine for a namespace, but inside the guest for a guest."""
    pid: int
    """On this machine: the process that holds the namespaces, or QEMU."""


def hosts_file(home: Path) -> Path:
    return home / "lab/hosts"


def in_folder(folder: str, command: Sequence[str]) -> list[str]:
    """The command, run in `folder` if the node has one by that path."""
    return ["sh", "-c", 'cd "$1" 2>/dev/null; shift; exec "$@"', "ranksnap lab exec", folder, *command]


class Node(ABC):
    def __init__(self, home: Path, hub: Hub, number: int) -> None:
        self.home = home
        self.hub = hub
        self.number = number
        self.name = f"n{number}"
        self.address = address_of(number)

    @abstractmethod
    def own_settings(self) -> dict[str, str]:
        """The variables that differ between kinds of node, RANKSNAP_NODE_DIR among them."""

    @abstractmethod
    def start(self, settings: Mapping[str, str]) -> RunningNode:
        """Starts the booted node's agent unless it is running, and returns when it is ready."""

    @abstractmethod
    def become(self, command: Sequence[str], settings: Mapping[str, str]) -> NoReturn:
        """Runs the command on the node with this process's streams, and exits as it does."""

    @abstractmethod
    def stop(self) -> None: ...
