"""Checks of what this machine must reach."""

import asyncio
import secrets
import ssl
import stat
from collections.abc import Awaitable
from typing import TypeVar

import httpx
from temporalio.api.workflowservice.v1 import DescribeNamespaceRequest
from temporalio.service import RPCError

from ranksnap import paths
from ranksnap.doctor.finding import Caution
from ranksnap.lab.agent import accepts_connections
from ranksnap.model.errors import Unavailable
from ranksnap.settings import Settings
from ranksnap.storage.store import Store
from ranksnap.temporal.connection import connect

_SECONDS = 10
_T = TypeVar("_T")


def _in_time(work: Awaitable[_T], silence: str) -> _T:
    try:
        return asyncio.run(asyncio.wait_for(work, _SECONDS))
    except TimeoutError:
        raise Unavailable(silence) from None


def server(settings: Settings) -> str:
    url = f"{settings.api.rstrip('/')}/v1/health"
    try:
        # The system's authorities, as for every other command, and not those that httpx brings.
        answer = httpx.get(url, timeout=_SECONDS, verify=ssl.create_default_context(), trust_env=False)
    except (httpx.HTTPError, httpx.InvalidURL) as error:
        raise Unavailable(f"{settings.api}: {error}. Run `ranksnap up`, or set RANKSNAP_API.") from None
    if not answer.is_success:
        raise Unavailable(f"{settings.api} is not ready: {answer.text[:300]}. See the server's log.")
    return f"{settings.api} is ready"


def temporal(settings: Settings) -> str:
    async def describe() -> None:
        client = await connect(settings, Store(settings.store), lazy=False)
        request = DescribeNamespaceRequest(namespace=settings.temporal_namespace)
        await client.workflow_service.describe_namespace(request)

    try:
        _in_time(describe(), f"{settings.temporal} does not answer in time. Check RANKSNAP_TEMPORAL.")
    except RPCError as error:
        raise Unavailable(f"{settings.temporal}: {error} Check RANKSNAP_TEMPORAL_NAMESPACE.") from None
    return f"{settings.temporal} has the namespace {settings.temporal_namespace}"


def agent() -> str:
    if not accepts_connections(paths.node_dir()):
        raise Caution(f"none listens in {paths.node_dir()}. To run jobs here, start `ranksnap agent`.")
    return f"listens in {paths.node_dir()}"


def store(settings: Settings) -> str:
    async def probe() -> bool:
        objects, token = Store(settings.store, settings.encryption_keys), secrets.token_hex(8)
        if not (await objects.keys.standing()).sealing:
            objects = Store(settings.store)  # A check must not be what turns encryption on.
        await objects.put_blob(f"doctor/{token}", token.encode())
        try:
            return await objects.get_blob(f"doctor/{token}") == token.encode()
        finally:
            await objects.delete_blobs(f"doctor/{token}")

    if not _in_time(probe(), f"{settings.store} does not answer. Check RANKSNAP_STORE."):
        raise Unavailable(f"{settings.store} gave back other bytes than it was given. Use another store.")
    return f"{settings.store} was written and read back"


def encryption(settings: Settings) -> str:
    keys = Store(settings.store, file := settings.encryption_keys).keys
    _, sealing = _in_time(keys.standing(), f"{settings.store} does not answer. Check RANKSNAP_STORE.")
    if not file:
        return "is off, so whoever can read the store can read every job's memory"
    if file.stat().st_mode & stat.S_IROTH:
        raise Caution(f"every user may read the keys in {file}. Run `chmod 600` on it.")
    if not sealing:
        return f"begins with the next write to the store, under the last key in {file}"
    return f"the store is under the key {sealing}, which is in {file}"
