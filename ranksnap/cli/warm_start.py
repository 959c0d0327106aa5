"""`run --warm`, which the webhook gives a pod. Whatever goes wrong, the pod's command is started."""

import hashlib
import json
import os
import signal
import sys
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import NoReturn

from ranksnap.model.errors import BadUsage, RanksnapError
from ranksnap.node.state.run_protocol import WarmRequest


def read(text: str) -> WarmRequest:
    """`kubernetes/warm_pods.py` writes it. Mounted files can only be read from here, inside the pod."""
    try:
        asked = json.loads(text)
        inputs = hashlib.sha256(asked["spec"].encode())
        for file in (file for mount in asked["files"] for file in _files(Path(mount), asked["skipped"])):
            inputs.update(os.fsencode(file) + b"\0" + _digest(file))
        return {
            "workload": asked["workload"],
            "inputs": inputs.hexdigest(),
            "identities": asked["identities"],
        }
    except (ValueError, LookupError, TypeError, AttributeError):
        raise BadUsage(f"--warm takes what the webhook writes, not {text[:40]!r}.") from None


def _files(path: Path, skipped: Collection[str]) -> Iterator[Path]:
    """The kubelet keeps a volume's versions in folders whose names begin with two dots, and hold a time."""
    if str(path) in skipped or path.name.startswith(".."):
        return
    if os.path.isdir(path) and os.access(path, os.R_OK | os.X_OK):
        for entry in sorted(path.iterdir()):
            yield from _files(entry, skipped)
    elif os.path.isfile(path):
        yield path


def _digest(file: Path) -> bytes:
    try:
        return hashlib.sha256(file.read_bytes()).digest()
    except OSError:  # then the job cannot read it either
        return b""


def start_alone(command: Sequence[str], cause: RanksnapError) -> NoReturn:
    print(f"ranksnap: starting cold, and without ranksnap: {cause}", file=sys.stderr, flush=True)
    for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores them, and a program would inherit that
        signal.signal(number, signal.SIG_DFL)
    os.execvp(command[0], list(command))
