"""What one check found."""

from collections.abc import Callable
from typing import Literal

from ranksnap.model.errors import RanksnapError
from ranksnap.model.record import Record


class Caution(RanksnapError):
    """Checkpoints work, but not for every job, or not as well as they could."""


class Finding(Record):
    check: str
    result: Literal["ok", "warning", "failed"]
    detail: str
    """What was seen, and unless all is well, what to do."""


def examine(name: str, check: Callable[[], str]) -> Finding:
    """A check returns what it saw, or raises with the remedy."""
    try:
        return Finding(check=name, result="ok", detail=check())
    except Caution as caution:
        return Finding(check=name, result="warning", detail=str(caution))
    except (RanksnapError, OSError) as error:
        return Finding(check=name, result="failed", detail=str(error))
