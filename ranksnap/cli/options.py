"""Options that several commands take, and the meaning of what is typed into them."""

import os
import re
from datetime import UTC, datetime, timedelta
from typing import Annotated

import typer

from ranksnap.model.errors import BadUsage

AsJson = Annotated[bool, typer.Option("--json", help="Print one JSON document.")]
AsCsv = Annotated[bool, typer.Option("--csv", help="Print CSV.")]
JobName = Annotated[str, typer.Argument(metavar="JOB")]
Ports = Annotated[
    list[str] | None,
    typer.Option("--port", metavar="OLD=NEW,...", help="Where the replica is to have a port of the job's."),
]
Shared = Annotated[
    list[str] | None,
    typer.Option("--share", metavar="PATH", help="Let the replica write the original's own. Repeatable."),
]

_UNITS = {"ms": 0.001, "s": 1, "m": 60, "h": 3600, "d": 86_400, "w": 604_800}
_NUMBER = r"[0-9]{1,9}(?:\.[0-9]{1,9})?|\.[0-9]{1,9}"
_SPAN = re.compile(rf"({_NUMBER})({'|'.join(_UNITS)})")


def seconds(text: str | None, option: str) -> float | None:
    """`90`, `500ms` or `1h30m`."""
    if text is None:
        return None
    value = float(text) if re.fullmatch(_NUMBER, text) else _span(text)
    if not value:
        raise BadUsage(f"{option} needs a length of time above zero, such as 30s or 2m, not {text[:40]!r}")
    return value


def moment(text: str | None, option: str, *, ahead: bool = False) -> datetime | None:
    """`2h` ago or ahead, a date, or ISO 8601. With no zone, it is local time."""
    if text is None:
        return None
    try:
        if (ago := _span(text)) is not None:
            return datetime.now(UTC) - timedelta(seconds=-ago if ahead else ago)
        return datetime.fromisoformat(text).astimezone(UTC)
    except (ValueError, OverflowError):
        raise BadUsage(
            f"{option} needs a time such as 2h, 2026-03-01 or 2026-03-01T12:00+01:00, not {text[:40]!r}"
        ) from None


def pairs(texts: list[str] | None, option: str) -> dict[str, str]:
    found: dict[str, str] = {}
    for pair in ",".join(texts).split(",") if texts else ():
        old, _, new = map(str.strip, pair.partition("="))
        if not old or not new:
            raise BadUsage(f"{option} needs OLD=NEW,..., and {pair[:40]!r} is not such a pair")
        if old in found or new in found.values():
            raise BadUsage(f"{option} names {(old if old in found else new)[:40]!r} twice on one side")
        found[old] = new
    return found


def ports(texts: list[str] | None) -> dict[str, str]:
    found = pairs(texts, "--port")
    for text in (*found, *found.values()):
        if not (re.fullmatch(r"[1-9][0-9]{0,4}", text) and int(text) < 1 << 16):
            raise BadUsage(f"--port needs numbers from 1 to 65535, such as 8000=8001, not {text[:40]!r}")
    return found


def paths(texts: list[str] | None, option: str) -> tuple[str, ...]:
    """Made absolute. They are the nodes' paths, so none is looked up here."""
    if texts and not all(texts):
        raise BadUsage(f"{option} needs a path")
    return tuple(map(os.path.abspath, texts or ()))


def _span(text: str) -> float | None:
    if not 0 < len(text) <= 40 or _SPAN.sub("", text):
        return None
    return sum(float(number) * _UNITS[unit] for number, unit in _SPAN.findall(text))
