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
from ranksnap.activities.connection import connect
from ranksnap.api.app import create_app
from ranksnap.api.backend import Backend
from ranksnap.ledger import Ledger
from ranksnap.model.errors import BadUsage, Refused, Unavailable
from ranksnap.settings import Settings
from ranksnap.storage import Store
from ranksnap.workflows import worker
from ranksnap.workflows.client import Operations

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
    if not settings.database:
        raise BadUsage("the server needs a database. Set RANKSNAP_DATABASE, or run `ranksnap up`.")
    if not listen and settings.api.startswith("https:") != bool(certificate):
        raise BadUsage("RANKSNAP_API must be https:// if RANKSNAP_TLS_CERTIFICATE is set, and else http://")
    ledger = Ledger(settings.database)
    telemetry.configure("ranksnap-server")
    store = Store(settings.store)
    temporal = await connect(settings, store)
    backend = Backend(settings, ledger, temporal, Operations(temporal, store))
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

    migration = asyncio.create_task(_migrate(backend))
    # The worker does not wait for the database: a rollback must be able to go on without it.
    working = asyncio.create_task(worker.serve(temporal, ledger, store, settings))
    for task in (migration, working):
        task.add_done_callback(stop_on_failure)
    try:
        await http.serve([listener])
        for task in (migration, working):
            if task.done():
                task.result()
    finally:
        migration.cancel()
        working.cancel()
        await asyncio.wait([migration, working], timeout=_STOP_SECONDS)
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(ledger.close(), _STOP_SECONDS)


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
