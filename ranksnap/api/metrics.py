"""The server's metrics, for Prometheus and for OTLP.

Counters count the events that this server wrote, so they add up over servers. Gauges are read from the
ledger, so all servers report the same, and a restart changes nothing.
"""

import asyncio
import itertools
from collections.abc import Callable, Iterable
from datetime import UTC, datetime
from typing import get_args

from opentelemetry import metrics
from opentelemetry.exporter.prometheus import PrometheusMetricReader
from opentelemetry.metrics import Observation
from opentelemetry.sdk.metrics import MeterProvider, ObservableGauge
from opentelemetry.sdk.metrics.export import MetricReader, PeriodicExportingMetricReader
from opentelemetry.sdk.resources import Resource
from prometheus_client import CollectorRegistry, generate_latest

from ranksnap import telemetry
from ranksnap.ledger import Ledger
from ranksnap.model import events as ev
from ranksnap.model.audit import LiveJob, Overview
from ranksnap.model.errors import RanksnapError
from ranksnap.model.operation import Kind, Operation, Outcome

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"
_SECONDS = (0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120, 300, 600, 1800, 7200)
_REFRESH_SECONDS = 5
_MOST_JOBS = 100_000
# Prometheus keeps the label `job` for itself.
_JOB = "ranksnap.job"
# A kind, and no further label, so that a query which counts checkpoints counts none of these.
_DRY_RUN = "dry_run"


class Metrics:
    def __init__(self, resource: Resource) -> None:
        self._registry = CollectorRegistry()
        self._overview: Overview | None = None
        self._pushing = telemetry.exporting("METRICS")
        self._provider = MeterProvider(self._readers(), resource, shutdown_on_exit=False)
        metrics.set_meter_provider(self._provider)
        meter = self._meter = self._provider.get_meter("ranksnap")

        def seconds(name: str, description: str) -> metrics.Histogram:
            return meter.create_histogram(
                name, "s", description, explicit_bucket_boundaries_advisory=_SECONDS
            )

        self._operations = meter.create_counter("ranksnap.operations", "", "Operations that ended")
        self._durations = seconds("ranksnap.operation.duration", "From an operation's request to its end")
        self._pauses = seconds("ranksnap.pause", "For how long an operation paused its job")
        self._steps = seconds("ranksnap.step.duration", "Of a step that completed on one node")
        self._stored = meter.create_counter("ranksnap.stored", "By", "What checkpoints added to the store")
        self._removed = meter.create_counter("ranksnap.removed_checkpoints", "", "Checkpoints removed")
        self._denied = meter.create_counter("ranksnap.denied_requests", "", "Requests recorded as denied")
        # A series that first appears with a 1 has no increase for an alert to see.
        for kind, outcome in itertools.product((*get_args(Kind), _DRY_RUN), get_args(Outcome)):
            self._operations.add(0, {"kind": kind, "outcome": outcome})
        for by in ("request", "retention"):
            self._removed.add(0, {"by": by})
        self._stored.add(0)
        self._denied.add(0)
        self._add_gauges()

    def _readers(self) -> list[MetricReader]:
        limits: dict[type, int] = {ObservableGauge: _MOST_JOBS}
        readers: list[MetricReader] = [
            PrometheusMetricReader(
                scope_info_enabled=False, registry=self._registry, cardinality_limits=limits
            )
        ]
        if self._pushing:
            from opentelemetry.exporter.otlp.proto.http.metric_exporter import OTLPMetricExporter

            exporter = OTLPMetricExporter(timeout=telemetry.export_timeout("METRICS"))
            readers.append(PeriodicExportingMetricReader(exporter, cardinality_limits=limits))
        return readers

    def _add_gauges(self) -> None:
        def gauge(
            name: str, unit: str, about: str, read: Callable[[Overview], Iterable[Observation]]
        ) -> None:
            def observe(_: object) -> Iterable[Observation]:
                overview = self._overview
                return read(overview) if overview else ()

            self._meter.create_observable_gauge(f"ranksnap.{name}", [observe], unit, about)

        def total(name: str, unit: str, about: str, read: Callable[[Overview], float]) -> None:
            gauge(name, unit, about, lambda overview: [Observation(read(overview))])

        def per_job(name: str, unit: str, about: str, read: Callable[[LiveJob], float | None]) -> None:
            def observe(overview: Overview) -> Iterable[Observation]:
                values = ((job.name, read(job)) for job in overview.jobs)
                return [Observation(value, {_JOB: job}) for job, value in values if value is not None]

            gauge(f"job.{name}", unit, about, observe)

        def jobs(overview: Overview) -> Iterable[Observation]:
            states = [job.state for job in overview.jobs]
            return [Observation(states.count(state), {"state": state}) for state in ("joining", "running")]

        self._meter.create_observable_gauge(
            "ranksnap.ledger.up",
            [lambda _: [Observation(int(self._overview is not None))]],
            "",
            "1 if PostgreSQL answers",
        )
        gauge("jobs", "", "Jobs that are live", jobs)
        total("running_operations", "", "Operations in progress", lambda o: o.running_operations)
        total("checkpoints", "", "Checkpoints that exist", lambda o: o.checkpoints)
        total("checkpoints.size", "By", "Their images, before sharing", lambda o: o.checkpoint_bytes)
        per_job(
            "unsaved",
            "s",
            "Since its start, restore or newest checkpoint",
            lambda j: _age(j.unsaved_since) if j.unsaved_since else None,
        )
        per_job("locked_gpus", "", "GPUs that an operation holds", lambda j: j.gpus_locked)
        per_job("gpu_lock", "s", "The age of the oldest such lock, or 0", lambda j: _age(j.gpus_locked_since))
        per_job("bandwidth.ratio", "", "After over before, as last measured", lambda j: j.bandwidth_ratio)
        per_job(
            "bandwidth.degraded",
            "",
            "1 if that was the verdict",
            lambda j: int(j.bandwidth_verdict == "degraded"),
        )

    def add_flag(self, name: str, about: str, read: Callable[[], bool]) -> None:
        self._meter.create_observable_gauge(
            f"ranksnap.{name}", [lambda _: [Observation(int(read()))]], "", about
        )

    def count(self, event: ev.NewEvent, operation: Operation | None) -> None:
        match body := event.body:
            case ev.StepEnded(type="step_completed"):
                self._steps.record(body.seconds, {"step": body.step})
            case ev.CheckpointCommitted(origin=None | "import"):
                self._stored.add(body.checkpoint.stored_bytes)
            case ev.CheckpointRemoved():
                self._removed.add(1, {"by": "retention" if body.policy else "request"})
            case ev.RequestDenied():
                self._denied.add(1)
            case ev.OperationFinished() if operation:
                labels = {"kind": _DRY_RUN if operation.dry_run else operation.kind, "outcome": body.outcome}
                self._operations.add(1, labels)
                self._durations.record(max((event.time - operation.requested).total_seconds(), 0), labels)
                if body.pause_seconds is not None:
                    self._pauses.record(body.pause_seconds, {"kind": operation.kind})

    async def scrape(self, ledger: Ledger) -> bytes:
        await self._refresh(ledger)
        return generate_latest(self._registry)

    async def keep_fresh(self, ledger: Ledger) -> None:
        """The OTLP reader has a thread of its own, and takes what was read last."""
        while self._pushing:
            await self._refresh(ledger)
            await asyncio.sleep(_REFRESH_SECONDS)

    async def close(self) -> None:
        await asyncio.to_thread(self._provider.shutdown)

    async def _refresh(self, ledger: Ledger) -> None:
        try:
            self._overview = await ledger.audit.overview()
        except RanksnapError:
            self._overview = None


def _age(since: datetime | None) -> float:
    return max((datetime.now(UTC) - since).total_seconds(), 0.0) if since else 0.0
