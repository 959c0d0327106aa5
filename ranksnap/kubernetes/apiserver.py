"""The requests that the controller makes of Kubernetes."""

import hashlib
import json
import ssl
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager, suppress
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import httpx

from ranksnap.kubernetes.resources import GROUP, VERSION, Kind, Resource, Status
from ranksnap.model.errors import BadUsage, NotFound, Refused, Unavailable

_ANSWER_SECONDS = 30
_WATCH_SECONDS = 600
_OURS = f"/apis/{GROUP}/{VERSION}"
_LONGEST_EVENT = 1024


class ApiServer:
    """`credentials` is a folder with `token` and `ca.crt`, as a pod gets for its service account."""

    def __init__(self, url: str, credentials: Path) -> None:
        self._url = url
        self._token = credentials / "token"
        try:
            base = httpx.URL(url)
        except httpx.InvalidURL:
            base = httpx.URL()
        if base.scheme != "https" or not base.host:
            raise BadUsage(f"--apiserver must be an https:// URL, not {url!r}")
        try:
            self._token.read_bytes()
            trusted = ssl.create_default_context(cafile=credentials / "ca.crt")
        except OSError as error:
            raise BadUsage(f"{credentials} must hold the files token and ca.crt: {error}") from None
        self._http = httpx.AsyncClient(base_url=base, verify=trusted, trust_env=False)

    async def close(self) -> None:
        await self._http.aclose()

    async def watch(self, kind: Kind) -> AsyncIterator[Resource]:
        """Every resource that exists, and then each new one, for some minutes."""
        # Version 0 is served from the API server's cache. Each resource is read afresh before it counts.
        async for change, document in self.changes(f"{_OURS}/{_plural(kind)}", {"resourceVersion": "0"}):
            if change == "ADDED":
                yield Resource.model_validate(document)

    async def changes(self, path: str, query: Mapping[str, str]) -> AsyncIterator[tuple[str, Any]]:
        """To a collection, for some minutes: `ADDED`, `MODIFIED` or `DELETED`, with the object."""
        watching = {**query, "watch": "true", "timeoutSeconds": _WATCH_SECONDS}
        async with self._request("GET", path, _WATCH_SECONDS + _ANSWER_SECONDS, params=watching) as response:
            rest = b""
            async for chunk in response.aiter_bytes():
                *lines, rest = (rest + chunk).split(b"\n")
                for event in map(json.loads, lines):
                    if event["type"] == "ERROR":
                        raise Unavailable(f"Kubernetes ended the watch: {event['object'].get('message')}")
                    yield event["type"], event["object"]

    async def get(self, path: str, query: Mapping[str, str] | None = None) -> Any:
        async with self._request("GET", path, params=query) as response:
            return json.loads(await response.aread())

    async def current(self, resource: Resource) -> Resource:
        """`NotFound` once it has been deleted, even if another has taken its name."""
        async with self._request("GET", _path(resource)) as response:
            found = Resource.model_validate_json(await response.aread())
        if found.metadata.uid != resource.metadata.uid:
            raise NotFound(f"{resource} was deleted.")
        return found

    async def set_status(self, resource: Resource, status: Status) -> None:
        """`Refused` if the resource has changed since it was read."""
        patch = {
            "metadata": {"resourceVersion": resource.metadata.resource_version},
            "status": status.model_dump(mode="json", by_alias=True),
        }
        path = f"{_path(resource)}/status"
        async with self._request("PATCH", path, json=patch) as response:
            await response.aread()

    async def event(self, about: Mapping[str, str], reason: str, message: str, warning: bool = False) -> None:
        """`about` has an object's apiVersion, kind, namespace, name and uid. It gets no event twice."""
        now = datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%SZ")
        event = {
            "metadata": {"name": hashlib.sha256(f"{about['uid']} {reason} {message}".encode()).hexdigest()},
            "involvedObject": dict(about),
            "type": "Warning" if warning else "Normal",
            "reason": reason,
            "message": message[:_LONGEST_EVENT],
            "source": {"component": "ranksnap"},
            "firstTimestamp": now,
            "lastTimestamp": now,
            "count": 1,
        }
        with suppress(Refused):  # it is there already
            async with self._request("POST", f"/api/v1/namespaces/{about['namespace']}/events", json=event):
                pass

    @asynccontextmanager
    async def _request(
        self, method: str, path: str, seconds: float = _ANSWER_SECONDS, **options: Any
    ) -> AsyncIterator[httpx.Response]:
        timeout = httpx.Timeout(_ANSWER_SECONDS, read=seconds)
        try:
            headers = {
                # Read each time, since the kubelet replaces it before it expires.
                "Authorization": f"Bearer {self._token.read_text().strip()}",
                "Content-Type": "application/merge-patch+json" if method == "PATCH" else "application/json",
            }
            async with self._http.stream(method, path, headers=headers, timeout=timeout, **options) as answer:
                if not answer.is_success:
                    kind = {404: NotFound, 409: Refused}.get(answer.status_code, Unavailable)
                    text = (await answer.aread()).decode(errors="replace")[:500].strip()
                    raise kind(f"Kubernetes answered {answer.status_code} to {method} {path}: {text}")
                yield answer
        except (httpx.HTTPError, OSError) as error:
            raise Unavailable(f"cannot reach Kubernetes at {self._url}: {error!r}") from error


def _plural(kind: Kind) -> str:
    return f"{kind.lower()}s"


def _path(resource: Resource) -> str:
    metadata = resource.metadata
    return f"{_OURS}/namespaces/{metadata.namespace}/{_plural(resource.kind)}/{metadata.name}"
