"""Starts one operation for each resource, and keeps the resource's status in step with it.

A resource's UID is the request's idempotency key. So the controller keeps no state and needs no leader:
whichever copy asks, however often, the server gives it the same operation.
"""

import asyncio
import logging
import signal
from collections.abc import Callable, Coroutine, Iterable
from contextlib import suppress
from typing import get_args

from pydantic import ValidationError

from ranksnap.api.client import Client
from ranksnap.api.schemas import NewCheckpoint, NewReplica, NewRestore
from ranksnap.kubernetes import status
from ranksnap.kubernetes.apiserver import ApiServer
from ranksnap.kubernetes.resources import Kind, Resource, Status, job_name
from ranksnap.model.errors import BadUsage, NotFound, RanksnapError, Refused
from ranksnap.model.names import qualified, short
from ranksnap.model.operation import Operation
from ranksnap.model.pod import user_of

log = logging.getLogger(__name__)

_POLL_SECONDS = 0.5
_LONGEST_PAUSE_SECONDS = 10.0


class Controller:
    def __init__(self, kubernetes: ApiServer, api: Client) -> None:
        self._kubernetes = kubernetes
        self._api = api
        self._followed: set[str] = set()

    async def serve(self, *beside: Callable[[], Coroutine[None, None, None]]) -> None:
        """Until SIGINT or SIGTERM."""
        work = asyncio.create_task(self._watch_all(beside))
        for number in (signal.SIGINT, signal.SIGTERM):
            asyncio.get_running_loop().add_signal_handler(number, work.cancel)
        with suppress(asyncio.CancelledError):
            await work
        await self._kubernetes.close()

    async def _watch_all(self, beside: Iterable[Callable[[], Coroutine[None, None, None]]]) -> None:
        async with asyncio.TaskGroup() as tasks:
            for work in beside:
                tasks.create_task(work())
            for kind in get_args(Kind):
                tasks.create_task(self._watch(kind, tasks))

    async def _watch(self, kind: Kind, tasks: asyncio.TaskGroup) -> None:
        log.info("watching %s resources", kind)
        pause = _POLL_SECONDS
        while True:
            try:
                async for resource in self._kubernetes.watch(kind):
                    if not resource.status.ended and resource.metadata.uid not in self._followed:
                        self._followed.add(resource.metadata.uid)
                        tasks.create_task(self._follow(resource))
                pause = _POLL_SECONDS
            except RanksnapError as error:
                log.warning("cannot watch %s resources: %s", kind, error)
                pause = _longer(pause)
            await asyncio.sleep(pause)

    async def _follow(self, resource: Resource) -> None:
        """It is read afresh for each round, so one that was deleted while it waited is never started."""
        pause = _POLL_SECONDS
        while True:
            try:
                resource = await self._kubernetes.current(resource)
                if resource.status.ended:
                    break
                found = await asyncio.to_thread(self._advance, resource)
                if found and found != resource.status:
                    await self._kubernetes.set_status(resource, found)
                    if found.phase != resource.status.phase:
                        log.info("%s is %s (%s)", resource, found.phase, found.operation or "no operation")
                    await self._announce(resource, found)
                pause = _POLL_SECONDS if found and found.phase != "Pending" else _longer(pause)
            except NotFound:
                break
            except Refused:
                pass  # another copy of the controller wrote first
            except RanksnapError as error:
                log.warning("%s: %s", resource, error)
                pause = _longer(pause)
            await asyncio.sleep(pause)
        self._followed.discard(resource.metadata.uid)

    async def _announce(self, resource: Resource, found: Status) -> None:
        """The status is the record. So an event that cannot be written holds nothing up."""
        try:
            for news in status.news(resource.status, found):
                await self._kubernetes.event(resource.reference, *news)
        except RanksnapError as error:
            log.warning("%s: %s", resource, error)

    def _advance(self, resource: Resource) -> Status | None:
        """None while an operation that has begun cannot be seen."""
        if not resource.status.operation:
            return self._begin(resource)
        try:
            operation = self._api.operation(resource.status.operation)
        except RanksnapError as error:
            log.warning("%s: %s", resource, error)
            return None
        # Whoever may write a status must not learn of another namespace's operations by it.
        own = (resource.metadata.namespace, resource.spec.replica or resource.spec.job)
        if short(operation.job).partition(".")[::2] != own:
            return status.rejected(resource, "Invalid", "status.operation belongs to another job.")
        return status.of_operation(resource, operation)

    def _begin(self, resource: Resource) -> Status:
        try:
            return status.of_operation(resource, self._start(resource))
        except ValidationError as error:
            cause = error.errors()[0]["msg"].removeprefix("Value error, ")
            return status.rejected(resource, "Invalid", cause)
        except BadUsage as error:
            return status.rejected(resource, "Invalid", str(error))
        except NotFound as error:
            # The server would name the job that the checkpoint belongs to, which may be anyone's.
            asked = resource.spec.checkpoint
            cause = f"job {resource.job} has no checkpoint {asked}." if asked else str(error)
            return status.rejected(resource, "NotFound", cause)
        except RanksnapError as error:  # an outage, or our token: neither is the resource's fault
            log.warning("%s: %s", resource, error)
            return status.waiting(resource, str(error))

    def _start(self, resource: Resource) -> Operation:
        spec, key, job = resource.spec, resource.metadata.uid, self._meant(resource)
        if resource.kind == "Restore":
            asked = spec.model_dump(include={"checkpoint", "node_map", "gpu_map"})
            if not spec.replica:
                return self._api.restore(job, NewRestore(**asked), key)
            name = job_name(resource.metadata.namespace, spec.replica)
            replica = NewReplica(name=name, ports=spec.ports, shared=spec.share, **asked)
            return self._api.replicate(job, replica, key)
        body = NewCheckpoint(stop=spec.stop, dry_run=spec.dry_run, max_pause_seconds=spec.max_pause_seconds)
        return self._api.checkpoint(job, body, key)

    def _meant(self, resource: Resource) -> str:
        """The job of the namespace's pods, even where a node's user has one of the same name."""
        with suppress(NotFound):
            self._api.job(own := qualified(resource.job, user_of(resource.metadata.namespace)))
            return own
        return resource.job


def _longer(pause: float) -> float:
    return min(2 * pause, _LONGEST_PAUSE_SECONDS)
