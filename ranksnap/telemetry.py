"""Traces, and what metrics share with them. Both are sent by OTLP where `OTEL_*` asks for it.

OpenTelemetry is imported only when it is needed, since most commands never export.
"""

import logging
import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Literal

if TYPE_CHECKING:
    from opentelemetry.sdk.resources import Resource

Signal = Literal["TRACES", "METRICS"]

_EXPORT_SECONDS = 3


def exporting(signal: Signal = "TRACES") -> bool:
    setting = os.environ.get
    if setting("OTEL_SDK_DISABLED", "").lower() == "true":
        return False
    if chosen := setting(f"OTEL_{signal}_EXPORTER"):
        return "otlp" in map(str.strip, chosen.split(","))
    return bool(_otlp_setting(signal, "ENDPOINT"))


def export_timeout(signal: Signal) -> float | None:
    """Unless the user has chosen one: a collector that is down must not hold up an exit for long."""
    if _otlp_setting(signal, "PROTOCOL") not in (None, "http/protobuf"):
        logging.getLogger(__name__).warning(
            "%s are sent as http/protobuf, whatever OTEL_* names", signal.lower()
        )
    return None if _otlp_setting(signal, "TIMEOUT") else _EXPORT_SECONDS


def configure(service_name: str, node: str | None = None) -> "Resource":
    """Call once in each process. From then on spans have ids, whether or not they are exported."""
    from opentelemetry import trace
    from opentelemetry.sdk.resources import OTELResourceDetector, Resource
    from opentelemetry.sdk.trace import TracerProvider

    attributes = {"service.name": service_name} | ({"ranksnap.node": node} if node else {})
    resource = Resource.create(attributes).merge(OTELResourceDetector().detect())
    provider = TracerProvider(resource=resource)
    if exporting():
        from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
        from opentelemetry.sdk.trace.export import BatchSpanProcessor

        exporter = OTLPSpanExporter(timeout=export_timeout("TRACES"))
        provider.add_span_processor(BatchSpanProcessor(exporter))
    trace.set_tracer_provider(provider)
    return resource


def trace_id() -> str:
    """Of the current span, or a new one if tracing has been switched off."""
    from opentelemetry import trace

    context = trace.get_current_span().get_span_context()
    return trace.format_trace_id(context.trace_id) if context.is_valid else secrets.token_hex(16)


@contextmanager
def command_span(name: str) -> Iterator[dict[str, str]]:
    """The root of a command's trace, or a child of `TRACEPARENT`. Gives the headers that continue it."""
    caller = {key: value for key in ("traceparent", "tracestate") if (value := os.environ.get(key.upper()))}
    if not exporting():
        yield {key: value for key, value in caller.items() if value.isascii() and value.isprintable()}
        return
    from opentelemetry import propagate, trace

    logging.getLogger("opentelemetry").setLevel(logging.CRITICAL)
    configure("ranksnap-cli")
    with trace.get_tracer("ranksnap").start_as_current_span(name, propagate.extract(caller)):
        headers: dict[str, str] = {}
        propagate.inject(headers)
        yield headers


def _otlp_setting(signal: Signal, name: str) -> str | None:
    return os.environ.get(f"OTEL_EXPORTER_OTLP_{signal}_{name}") or os.environ.get(
        f"OTEL_EXPORTER_OTLP_{name}"
    )
