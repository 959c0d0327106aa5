"""Where ranksnap keeps things. Standard library only, because `ranksnap run` imports it."""

import os
from pathlib import Path


def _from_env(name: str) -> Path | None:
    value = os.environ.get(name)
    return Path(value).expanduser().absolute() if value else None


def home() -> Path:
    """The state of one installation. Two homes do not disturb each other."""
    state = _from_env("XDG_STATE_HOME") or Path.home() / ".local/state"
    return _from_env("RANKSNAP_HOME") or state / "ranksnap"


def cache() -> Path:
    """Built tools and the guest image, shared by all of a user's homes."""
    caches = _from_env("XDG_CACHE_HOME") or Path.home() / ".cache"
    return _from_env("RANKSNAP_CACHE") or caches / "ranksnap"


def tools() -> Path:
    """The node's programs and libraries, as `ranksnap setup` lays them out."""
    return _from_env("RANKSNAP_TOOLS") or cache() / "tools"


def node_dir() -> Path:
    """The agent's socket, and its jobs' logs and images."""
    return _from_env("RANKSNAP_NODE_DIR") or home() / "node"


def agent_socket() -> Path:
    return node_dir() / "agent.sock"
