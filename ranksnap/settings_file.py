"""The settings file: flat TOML, in which each key stands for a variable.

Standard library only, because `ranksnap run` imports it.
"""

import os
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import NamedTuple

from ranksnap import text_file
from ranksnap.model.errors import BadUsage

VARIABLE = "RANKSNAP_CONFIG"
SYSTEM_FILE = Path("/etc/ranksnap/ranksnap.toml")
MAX_BYTES = 1 << 16

FOLDERS = ("home", "cache", "tools", "node_dir")
"""Keys for the variables that `paths` reads, in this process and in those that it starts."""
FOREIGN = (
    *("aws_access_key_id", "aws_secret_access_key", "aws_session_token", "aws_region", "aws_endpoint_url"),
    *("otel_exporter_otlp_endpoint", "otel_exporter_otlp_headers", "otel_resource_attributes"),
    "ssl_cert_file",
)
"""Keys for the variables that libraries read, which have no `RANKSNAP_` before them."""
_PATHS = (
    *(*FOLDERS, "store", "encryption_keys", "tls_certificate", "tls_key", "ssl_cert_file"),
    *("temporal_ca", "temporal_certificate", "temporal_key"),
)
_SLIPS = {
    r"[\u2018\u2019\u201c\u201d\u201e]": "it has typographic quotes. Use straight ones",
    r"[\xa0\u200b\u202f\ufeff]": "it has an invisible character, such as a no-break space. Type it again",
    r"^\s*```": "remove the marks of a Markdown block",
    r"^\s*(;|//)": "a comment begins with #",
    r"^\s*(export\s|[\w.-]+\s*:)": 'write a setting as key = "value"',
    r"=\s*(True|False|TRUE|FALSE)\s*(#|$)": "write true or false in lower case",
    r"=\s*\d+,\d+\s*(#|$)": "write a number with a point, not a comma",
    r"=\s*(?!true\b|false\b|[\d._]+\s*(#|$))[^\s\"'#]": "text needs quotes around it, and a number no unit",
}


class Entry(NamedTuple):
    text: str
    place: str
    """The file and the line."""
    in_force: bool
    """It is not empty, and no variable overrode it when it was read."""


Entries = Mapping[str, Entry]


def variable(key: str) -> str:
    return key.upper() if key in FOREIGN else f"RANKSNAP_{key.upper()}"


def own_file() -> Path | None:
    if named := os.environ.get(VARIABLE):
        return Path(os.path.expanduser(named))
    file = Path(
        os.environ.get("XDG_CONFIG_HOME") or os.path.expanduser("~/.config"), "ranksnap/ranksnap.toml"
    )
    return file if os.path.lexists(file) else None


def system_file() -> Path | None:
    """A file that the variable names stands alone. One in a closed folder is taken to be there."""
    closed = os.path.isdir(SYSTEM_FILE.parent) and not os.access(SYSTEM_FILE.parent, os.X_OK)
    return SYSTEM_FILE if not os.environ.get(VARIABLE) and (closed or os.path.lexists(SYSTEM_FILE)) else None


def as_variables(entries: Entries, keys: Iterable[str]) -> dict[str, str]:
    """For what reads no settings file: a library, or a child process."""
    return {variable(key): entries[key].text for key in keys if key in entries and entries[key].in_force}


def read(file: Path) -> dict[str, Entry]:
    """Errors never quote a line, since it may hold a secret."""
    import tomllib

    lines = text_file.lines(file, "settings file", MAX_BYTES)
    try:
        table = tomllib.loads("\n".join(lines))
    except (ValueError, RecursionError) as error:
        raise _syntax_error(file, lines, str(error)) from None
    entries: dict[str, Entry] = {}
    for written, value in table.items():
        key = written.lower().replace("-", "_").removeprefix("ranksnap_")
        start = re.compile(rf"\s*\[*\s*[\"']?{re.escape(written)}[\"']?\s*[=.\]]")
        number = next((number for number, line in enumerate(lines, 1) if start.match(line)), None)
        place = f"{file}, line {number}" if number else str(file)
        if key in entries:
            raise BadUsage(f"{place}: {key} is set twice. Remove one.")
        text = _text(file, key, value, place)
        entries[key] = Entry(text, place, bool(text) and not os.environ.get(variable(key)))
    return entries


def _syntax_error(file: Path, lines: list[str], message: str) -> BadUsage:
    cause, _, where = message.partition(" (at ")
    number = int(found[1]) if (found := re.match(r"line (\d+)", where)) else len(lines)
    if "overwrite" in cause:
        return BadUsage(f"{file}, line {number}: this key is set twice. Remove one.")
    slips = (slip for pattern, slip in _SLIPS.items() if re.search(pattern, lines[number - 1]))
    fallback = f'this is not TOML ({cause[:1].lower()}{cause[1:]}). Write key = "value"'
    return BadUsage(f"{file}, line {number}: {next(slips, fallback)}.")


def _text(file: Path, key: str, value: object, place: str) -> str:
    if isinstance(value, dict):
        raise BadUsage(f'{place}: the file has no tables. Remove [{key}], and write each as key = "value".')
    if not isinstance(value, str | int | float):
        raise BadUsage(f"{place}: {key} takes one value: text in quotes, a number, true or false.")
    text = value.strip() if isinstance(value, str) else str(value).lower()
    if "\ufffd" in text:
        raise BadUsage(f"{place}: the value of {key} is not UTF-8. Save the file as UTF-8.")
    if re.search(r"[\x00-\x1f]", text):
        raise BadUsage(f"{place}: the value of {key} has a control character. Is a backslash to blame?")
    if key in _PATHS and text and "://" not in text:
        if not isinstance(value, str):
            raise BadUsage(f"{place}: {key} takes a path, in quotes.")
        return str(file.absolute().parent / os.path.expanduser(text))
    return text
