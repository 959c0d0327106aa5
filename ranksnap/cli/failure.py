"""What a command that could not do its work prints, and the code that it exits with."""

import json
import sys
from collections.abc import Sequence

from ranksnap.model.errors import BadUsage, InDoubt, RankLost

_OPERATIONS = ("checkpoint", "restore", "verify", "migrate", "kill", "cancel")
_FOR_ATTENTION = (RankLost, InDoubt)


def report(error: Exception, arguments: Sequence[str]) -> int:
    print(f"ranksnap: {error}", file=sys.stderr)
    if "--json" in arguments:
        print(json.dumps(_document(error, arguments)))
    return 2 if isinstance(error, BadUsage) else 3 if isinstance(error, _FOR_ATTENTION) else 1


def _document(error: Exception, arguments: Sequence[str]) -> dict[str, object]:
    command, subject = [*arguments, ""][:2]
    if command not in _OPERATIONS:
        return {"error": str(error)}
    return {
        "id": None,
        "kind": command if command != "cancel" else None,
        "job": None if subject.startswith(("-", "op-")) else subject,
        "state": "failed" if isinstance(error, _FOR_ATTENTION) else "refused",
        "dry_run": "--dry-run" in arguments,
        "checkpoint": None,
        "rehearsed": None,
        "pause_seconds": None,
        "stored_bytes": 0,
        "steps": [],
        "error": str(error),
        "warnings": [],
        "bandwidth": {"before": None, "after": None, "ratio": None, "verdict": "unmeasured"},
        "trace_id": None,
        "temporal_ui": None,
    }
