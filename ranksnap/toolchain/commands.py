"""Runs other programs, and turns their failure into a message."""

import os
import subprocess
from collections.abc import Callable, Mapping
from pathlib import Path

from ranksnap.model.errors import RanksnapError, Refused

Say = Callable[[str], object]
"""Shows one line of progress."""

SYSTEM_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
_TAIL_LINES = 20


def require_root(action: str) -> None:
    if os.geteuid() != 0:
        raise Refused(f"{action} needs root. Run it again with sudo.")


def search_path() -> str:
    """The caller's PATH, and then the system's, since `su` and cron leave the sbin folders out."""
    return os.pathsep.join(filter(None, [os.environ.get("PATH"), SYSTEM_PATH]))


def tail(text: str) -> str:
    return "\n".join(text.strip().splitlines()[-_TAIL_LINES:])


def run(
    *argv: str | Path,
    cwd: Path | None = None,
    env: Mapping[str, str] | None = None,
    stdin: str = "",
) -> str:
    """Returns the program's standard output. `env` is added to the caller's environment."""
    try:
        done = subprocess.run(
            argv,
            cwd=cwd,
            env={**os.environ, "PATH": search_path(), "LC_ALL": "C", **(env or {})},
            input=stdin,
            capture_output=True,
            text=True,
            errors="replace",
            umask=0o022,
        )
    except OSError as error:
        raise Refused(f"cannot run {argv[0]}: {error.strerror}. See docs/install.md.") from None
    if done.returncode != 0:
        output = tail(done.stderr) or tail(done.stdout)
        raise RanksnapError(f"{Path(argv[0]).name} failed with exit code {done.returncode}:\n{output}")
    return done.stdout
