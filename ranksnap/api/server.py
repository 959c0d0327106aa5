"""The server's process: the API, and the worker for workflows. It outlasts outages of what it needs."""

import asyncio
import contextlib
import logging
import signal
import socket
from collections.abc import Iterator
from pathlib import Path
from urllib.parse import urlsplit

import uvicorn

from ranksnap import telemetry
from ranksnap.api.app import create_app
from ranksnap.api.backend import Backend
from ranksnap.api.metrics import Metrics
from ranksnap.api.usage import Meter
from ranksnap.ledger import Ledger
from ranksnap.model.errors import BadUsage, Refused, Unavailable
from ranksnap.model.events import NewEvent, OperationFinished
from ranksnap.model.operation import Operation
from ranksnap.recovery.copier import Copier
from ranksnap.recovery.guard import Guard
from ranksnap.settings import Settings
from ranksnap.storage import Store
from ranksnap.temporal import server as worker
from ranksnap.temporal.client import Operations
from ranksnap.temporal.connection import connect

_log = logging.getLogger(__name__)
_RETRY_SECONDS = 1
_STOP_SECONDS = 2


class _Http(uvicorn.Server):
    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        """Uvicorn would raise the signal again as it ends, before the worker stops and spans are sent."""
        for number in (signal.SIGINT, signal.SIGTERM):
            asyncio.get_running_loop().add_signal_handler(number, setattr, self, "should_exit", True)
        yield


async def serve(
    settings: Settings, listen: str | None = None, certificate: Path | None = None, key: Path | None = None
) -> None:
    """Until SIGINT or SIGTERM."""
    database = _database(settings)
    if not listen and settings.api.startswith("https:") != bool(certificate):
        raise BadUsage("RANKSNAP_API must be https:// if RANKSNAP_TLS_CERTIFICATE is set, and else http://")
    metrics = Metrics(telemetry.configure("ranksnap-server"))

    def heard(event: NewEvent, operation: Operation | None) -> None:
        metrics.count(event, operation)
        copier.wake()
        if operation and isinstance(event.body, OperationFinished):
            _log_end(operation)

    ledger = Ledger(database, heard)
    store = Store(settings.store, settings.encryption_keys)
    copier = Copier(guard := Guard(settings, store, ledger))
    metrics.add_flag("ledger.behind", "1 if the store has events that it lacks", lambda: guard.was_behind)
    metrics.add_flag("log_copy.failing", "1 if the log cannot be copied to the store", lambda: copier.failing)
    temporal = await connect(settings, store)
    backend = Backend(settings, ledger, temporal, Operations(temporal), store, metrics, guard, Meter(store))
    config = uvicorn.Config(
        create_app(backend),
        log_config=None,
        access_log=False,
        lifespan="off",
        timeout_graceful_shutdown=_STOP_SECONDS,
        ssl_certfile=certificate,
        ssl_keyfile=key,
    )
    try:
        config.load()
    except OSError as error:
        raise BadUsage(f"cannot use the TLS certificate {certificate} and its key: {error}") from None
    http = _Http(config)
    listener = _listen(f"//{listen}" if listen else settings.api)

    def stop_on_failure(task: asyncio.Task[None]) -> None:
        if not task.cancelled() and task.exception():
            http.should_exit = True

    async def migrate_and_copy() -> None:
        await _migrate(backend)
        await copier.keep_copying()

    copying = asyncio.create_task(migrate_and_copy())
    # The worker does not wait for the database: a rollback must be able to go on without it.
    working = asyncio.create_task(worker.serve(temporal, ledger, store, settings))
    tasks = [copying, working, asyncio.create_task(metrics.keep_fresh(ledger))]
    for task in tasks:
        task.add_done_callback(stop_on_failure)
    try:
        await http.serve([listener])
        for task in tasks:
            if task.done():
                task.result()
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.wait(tasks, timeout=_STOP_SECONDS)
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(copier.catch_up(), _STOP_SECONDS)
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(ledger.close(), _STOP_SECONDS)
        await metrics.close()


async def migrate(settings: Settings) -> None:
    """Once, without waiting for a database that is away."""
    ledger = Ledger(_database(settings))
    try:
        await ledger.migrate()
    finally:
        await ledger.close()


def _database(settings: Settings) -> str:
    if not settings.database:
        raise BadUsage("the server needs a database. Set RANKSNAP_DATABASE, or run `ranksnap up`.")
    return settings.database


def _log_end(operation: Operation) -> None:
    level = {"succeeded": logging.INFO, "failed": logging.ERROR}.get(operation.state, logging.WARNING)
    outcome = f"{operation.state}: {operation.error}" if operation.error else operation.state
    extra = {"job": operation.job, "operation": operation.id, "trace_id": operation.trace_id}
    _log.log(level, "%s %s of job %s: %s", operation.title, operation.id, operation.job, outcome, extra=extra)


def _listen(url: str) -> socket.socket:
    try:
        place = urlsplit(url)
        host, port = place.hostname, place.port or {"http": 80, "https": 443}.get(place.scheme)
    except ValueError:
        host = port = None
    if not host or not port:
        raise BadUsage(f"cannot listen at {url.removeprefix('//')!r}: it needs a host and a port")
    try:
        listener = socket.create_server(
            (host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET
        )
    except OSError as error:
        raise Refused(f"cannot listen at {host}:{port}: {error.strerror}. Set RANKSNAP_API.") from None
    # Connections inherit this. Without it, each answer's body waits 40 ms for its header's ACK.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    _log.info("listening at %s:%d", host, port)
    return listener


async def _migrate(backend: Backend) -> None:
    said = None
    while not backend.migrated:
        try:
            await backend.ledger.migrate()
            backend.migrated = True
        except Unavailable as error:
            if said != (said := str(error)):
                _log.warning("%s", error)
            await asyncio.sleep(_RETRY_SECONDS)
