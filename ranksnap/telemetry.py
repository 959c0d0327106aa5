"""Traces. They are sent by OTLP where the standard `OTEL_*` variables ask for it.

OpenTelemetry is imported only when it is needed, since most commands never export.
"""

import logging
import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager

_EXPORT_SECONDS = 3


def exporting() -> bool:
    setting = os.environ.get
    if setting("OTEL_SDK_DISABLED", "").lower() == "true":
        return False
    if chosen := setting("OTEL_TRACES_EXPORTER"):
        return "otlp" in map(str.strip, chosen.split(","))
    return bool(setting("OTEL_EXPORTER_OTLP_TRACES_ENDPOINT") or setting("OTEL_EXPORTER_OTLP_ENDPOINT"))


def configure(service_name: str) -> None:
    """Call once in each process. From then on spans have ids, whether or not they are exported."""
    from opentelemetry import trace
    from opentelemetry.sdk.resources import OTELResourceDetector, Resource
    from opentelemetry.sdk.trace import TracerProvider

    resource = Resource.create({"service.name": service_name}).merge(OTELResourceDetector().detect())
    provider = TracerProvider(resource=resource)
    if exporting():
        from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
        from opentelemetry.sdk.trace.export import BatchSpanProcessor

        if _otlp_setting("PROTOCOL") not in (None, "http/protobuf"):
            logging.getLogger(__name__).warning("traces are sent as http/protobuf, whatever OTEL_* names")
        # A collector that is down must not hold up a command's exit for long.
        exporter = OTLPSpanExporter(timeout=None if _otlp_setting("TIMEOUT") else _EXPORT_SECONDS)
        provider.add_span_processor(BatchSpanProcessor(exporter))
    trace.set_tracer_provider(provider)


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


def _otlp_setting(name: str) -> str | None:
    return os.environ.get(f"OTEL_EXPORTER_OTLP_TRACES_{name}") or os.environ.get(f"OTEL_EXPORTER_OTLP_{name}")
