"""Takes secrets out of text that is to leave the cluster."""

import re
from collections.abc import Iterable, Mapping
from typing import Any

HIDDEN = "(hidden)"
_SHORTEST = 8
"""A shorter value is more likely a word that the text has for another reason."""
_NAMES = r"token|secret|passw(?:or)?d|credential|signature|(?:api|access|account|private)[_-]?key(?:[_-]?id)?"
_FORMS = (
    (r"(?<=://)\S*(?=@)", HIDDEN),
    (r"(://[^\s?]*\?)[^\s'\")]+", rf"\1{HIDDEN}"),
    (r"(?i)\b(bearer|basic) [\w.~+/=-]{8,}", rf"\1 {HIDDEN}"),
    (rf"(?i)((?:{_NAMES})\w*[\"']?(?:=|[\"']: ?|>))[\"']?[^\s\"'&,<]+", rf"\1{HIDDEN}"),
    (r"\b(?:AKIA|ASIA)[A-Z0-9]{16}\b", HIDDEN),
    (r"(?s)-----BEGIN [A-Z ]*PRIVATE KEY-----.*?(?:-----END [A-Z ]*-----|\Z)", HIDDEN),
)


def secrets_among(variables: Mapping[str, str]) -> list[str]:
    return [value for name, value in variables.items() if re.search(rf"(?i){_NAMES}|_KEY$|HEADERS", name)]


def redact(document: Any, known: Iterable[str]) -> Any:
    """A copy of a JSON document. Others' secrets are not known here, so they are told by their form."""
    values = sorted({value for value in known if len(value) >= _SHORTEST}, key=len, reverse=True)

    def clean(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: clean(item) for key, item in value.items()}
        if isinstance(value, list):
            return list(map(clean, value))
        if isinstance(value, str):
            for secret in values:
                value = value.replace(secret, HIDDEN)
            for form, instead in _FORMS:
                value = re.sub(form, instead, value)
        return value

    return clean(document)
