"""The logs of the server and the agents, on stderr: lines of JSON, or of text. Both carry trace ids."""

import json
import logging
import sys
from datetime import UTC, datetime
from typing import Literal

from opentelemetry import trace

_GIVEN = ("trace_id", "job", "operation", "workflow")
"""What a caller can add to a line, through `extra`."""


def configure(form: Literal["auto", "json", "text"] = "auto") -> None:
    as_json = form == "json" or (form == "auto" and not sys.stderr.isatty())
    handler = logging.StreamHandler()
    handler.setFormatter(_Json() if as_json else _Text("%(asctime)s %(levelname)s %(name)s: %(message)s"))
    logging.basicConfig(handlers=[handler])
    logging.captureWarnings(True)
    logging.getLogger("ranksnap").setLevel(logging.INFO)


def _context(record: logging.LogRecord) -> dict[str, str]:
    given = {name: value for name in _GIVEN if (value := getattr(record, name, None))}
    span = trace.get_current_span().get_span_context()
    current = {
        "trace_id": trace.format_trace_id(span.trace_id),
        "span_id": trace.format_span_id(span.span_id),
    }
    if span.is_valid and given.get("trace_id") in (None, current["trace_id"]):
        return current | given
    return given


class _Json(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        line = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "logger": record.name,
            "message": record.getMessage(),
            **_context(record),
        }
        if record.exc_info:
            line["exception"] = self.formatException(record.exc_info)
        return json.dumps(line, default=str)


class _Text(logging.Formatter):
    def formatMessage(self, record: logging.LogRecord) -> str:
        trace_id = _context(record).get("trace_id")
        return super().formatMessage(record) + (f" (trace {trace_id})" if trace_id else "")
