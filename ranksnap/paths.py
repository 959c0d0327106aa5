"""Where ranksnap keeps things. Standard library only, because `ranksnap run` imports it."""

import os
import sys
from pathlib import Path

OFFLINE_TOOLS, OFFLINE_CHANNEL = "tools", "offline-packages"


def _from_env(name: str) -> Path | None:
    value = os.environ.get(name)
    return Path(value).expanduser().absolute() if value else None


def _user_home() -> Path:
    """A container's user, or one that systemd makes for a service, may have none."""
    try:
        return Path.home()
    except RuntimeError:
        return Path("/nonexistent")


def _ours(variable: str, default: str) -> Path:
    return (_from_env(variable) or _user_home() / default) / "ranksnap"


def home() -> Path:
    """The state of one installation. Two homes do not disturb each other."""
    return _from_env("RANKSNAP_HOME") or _ours("XDG_STATE_HOME", ".local/state")


def cache() -> Path:
    """Built tools and the guest image, shared by all of a user's homes."""
    return _from_env("RANKSNAP_CACHE") or _ours("XDG_CACHE_HOME", ".cache")


def offline() -> Path | None:
    """Where the archive of `setup --offline` was unpacked, if this ranksnap came in one."""
    folder = Path(sys.executable).parent.parent
    return folder if os.path.isdir(folder / OFFLINE_CHANNEL) else None


def tools() -> Path:
    """The node's programs and libraries, as `ranksnap setup` lays them out."""
    unpacked = offline()
    return _from_env("RANKSNAP_TOOLS") or (unpacked / OFFLINE_TOOLS if unpacked else cache() / "tools")


def node_dir() -> Path:
    """The agent's socket, and its jobs' logs and images."""
    return _from_env("RANKSNAP_NODE_DIR") or home() / "node"


def agent_socket() -> Path:
    return node_dir() / "agent.sock"
