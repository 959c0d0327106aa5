"""Checkpoints the first pod of each key once it is Ready, tells how each pod started, and tidies up.

It keeps nothing that a restart could lose. The ledger sees to it that a key gets only one checkpoint.
"""

import asyncio
import logging
import time
from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass
from typing import Any
from weakref import WeakValueDictionary

from ranksnap.api.client import Client
from ranksnap.api.schemas import NewCheckpoint
from ranksnap.kubernetes.apiserver import ApiServer
from ranksnap.kubernetes.resources import job_name
from ranksnap.kubernetes.warm_pods import POD_VARIABLE, WARM
from ranksnap.model import warm
from ranksnap.model.errors import BadUsage, NotFound, RanksnapError
from ranksnap.model.job import Job
from ranksnap.model.names import qualified
from ranksnap.model.operation import Operation
from ranksnap.model.pod import user_of
from ranksnap.model.warm import Warm

log = logging.getLogger(__name__)

_PODS = "/api/v1/pods"
_LABELLED = {"labelSelector": WARM}
_COLLECTIONS = {
    "Deployment": "/apis/apps/v1/namespaces/{}/deployments",
    "StatefulSet": "/apis/apps/v1/namespaces/{}/statefulsets",
    "Job": "/apis/batch/v1/namespaces/{}/jobs",
}
_POLL_SECONDS = 0.5
_LONGEST_PAUSE_SECONDS = 10.0
_LONGEST_RETRY_SECONDS = 600.0
_SWEEP_SECONDS = 60.0
_JOINING_SECONDS = 20.0
"""How long the ledger may lack the job of a pod that is Ready."""


@dataclass(frozen=True)
class _Pod:
    namespace: str
    name: str
    uid: str
    container: str
    """The runtime's id of the one that runs the job. Empty until it has been started."""
    ready: bool
    wrapped: bool

    @classmethod
    def of(cls, document: dict[str, Any]) -> "_Pod":
        metadata, status, containers = (
            document["metadata"],
            document.get("status", {}),
            document["spec"]["containers"],
        )
        main = next((c for c in containers if any(map(_is_ours, c.get("env", ())))), None)
        name = (main or containers[0])["name"]
        own: dict[str, Any] = next((s for s in status.get("containerStatuses", ()) if s["name"] == name), {})
        conditions = {condition["type"]: condition["status"] for condition in status.get("conditions", ())}
        return cls(
            namespace=metadata["namespace"],
            name=metadata["name"],
            uid=metadata["uid"],
            container=own.get("containerID", "").rpartition("/")[2],
            ready=conditions.get("Ready") == "True"
            and own.get("ready", False)
            and "deletionTimestamp" not in metadata,
            wrapped=main is not None,
        )

    @property
    def job(self) -> str:
        return qualified(job_name(self.namespace, self.name), user_of(self.namespace))


def _is_ours(variable: dict[str, Any]) -> bool:
    return bool(variable["name"] == POD_VARIABLE["name"])


class WarmStarts:
    def __init__(self, kubernetes: ApiServer, api: Client, keep_seconds: float) -> None:
        """An outdated checkpoint is kept for `keep_seconds`, in case its rollout is undone."""
        self._kubernetes = kubernetes
        self._api = api
        self._keep_seconds = keep_seconds
        self._pods: dict[str, _Pod] = {}
        self._following: dict[str, asyncio.Task[None]] = {}
        self._keys: dict[str, Warm] = {}
        """All three are by the pod's UID."""
        self._turns = WeakValueDictionary[str, asyncio.Lock]()
        self._outdated_since: dict[str, float] = {}

    async def serve(self) -> None:
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self._watch(tasks))
            while True:
                await asyncio.sleep(min(_SWEEP_SECONDS, self._keep_seconds / 2))
                try:
                    await self._sweep()
                except RanksnapError as error:
                    log.warning("cannot look for outdated warm starts: %s", error)

    async def _watch(self, tasks: asyncio.TaskGroup) -> None:
        while True:
            try:
                listed = await self._kubernetes.get(_PODS, _LABELLED)
                pods = [_Pod.of(document) for document in listed["items"]]
                for uid in self._pods.keys() - {pod.uid for pod in pods}:
                    self._forget(uid)
                for pod in pods:
                    self._note(pod, tasks)
                since = {"resourceVersion": listed["metadata"]["resourceVersion"]}
                async for kind, document in self._kubernetes.changes(_PODS, _LABELLED | since):
                    if kind == "DELETED":
                        self._forget(document["metadata"]["uid"])
                    else:
                        self._note(_Pod.of(document), tasks)
            except RanksnapError as error:
                log.warning("cannot watch the pods of warm starts: %s", error)
                await asyncio.sleep(_LONGEST_PAUSE_SECONDS / 2)

    def _note(self, pod: _Pod, tasks: asyncio.TaskGroup) -> None:
        before, self._pods[pod.uid] = self._pods.get(pod.uid), pod
        if pod.container and not (before and before.container == pod.container):
            if earlier := self._following.get(pod.uid):
                earlier.cancel()
            self._following[pod.uid] = tasks.create_task(self._follow(pod))

    def _forget(self, uid: str) -> None:
        self._pods.pop(uid, None)
        self._keys.pop(uid, None)
        if following := self._following.pop(uid, None):
            following.cancel()

    async def _follow(self, pod: _Pod) -> None:
        """For one run of the pod's container."""
        while True:
            try:
                return await self._see_through(pod)
            except BadUsage as error:
                return log.warning("pod %s/%s cannot start warm: %s", pod.namespace, pod.name, error)
            except RanksnapError as error:
                log.warning("pod %s/%s: %s", pod.namespace, pod.name, error)
                await asyncio.sleep(_LONGEST_PAUSE_SECONDS / 2)

    async def _see_through(self, pod: _Pod) -> None:
        if not pod.wrapped:
            cause = "ranksnap's webhook did not answer when the pod was made."
            await self._tell(pod, "ColdStart", f"Started cold: {cause}", warning=True)
            return
        job, own = await self._job_of(pod)
        self._keys[pod.uid] = own
        if job.source:
            await self._tell(pod, "WarmStart", f"Restored from checkpoint {job.source.checkpoint}.")
            return
        if failure := job.members[0].warm_failure:
            await self._tell(pod, "ColdStart", f"Started cold: {failure}", warning=True)
        else:
            await self._tell(
                pod, "ColdStart", f"Started cold: there was no checkpoint for the key {own.key}."
            )
        pause = 2 * _POLL_SECONDS
        while not await self._see_saved(pod, own):
            await asyncio.sleep(pause := min(2 * pause, _LONGEST_RETRY_SECONDS))

    async def _job_of(self, pod: _Pod) -> tuple[Job, Warm]:
        """Once it is settled how the container has started. A restore that fails has been in the ledger."""
        began = unready = time.monotonic()
        while True:
            with suppress(NotFound):
                job = await asyncio.to_thread(self._api.job, pod.job)
                if job.members and (own := job.members[0].warm) and own.container == pod.container:
                    restoring = job.operation or job.members[0].left not in (None, "exited")
                    if not (job.source and restoring):
                        return job, own
                    unready = time.monotonic()
            if not self._pods[pod.uid].ready:
                unready = time.monotonic()
            elif time.monotonic() - unready > _JOINING_SECONDS:
                cause = "ranksnap does not know of the pod. The start of its log says why."
                await self._tell(pod, "ColdStart", f"Started cold: {cause}", warning=True)
                unready = float("inf")
            await asyncio.sleep(min(_LONGEST_PAUSE_SECONDS, _POLL_SECONDS + (time.monotonic() - began) / 10))

    async def _see_saved(self, pod: _Pod, own: Warm) -> bool:
        """Whether the key has its checkpoint. Its pods take turns, so that one that fails blocks no other."""
        while not self._pods[pod.uid].ready:
            await asyncio.sleep(_POLL_SECONDS / 5)
        async with self._turns.setdefault(own.key, asyncio.Lock()):
            if any(saved.key == own.key for _, _, saved in await self._checkpoints()):
                return True
            if not self._pods[pod.uid].ready:
                return False
            operation = await self._ended(
                await asyncio.to_thread(self._api.checkpoint, pod.job, NewCheckpoint(warm=own))
            )
        if operation.state == "succeeded":
            message = f"Saved as checkpoint {operation.id}. Later pods with the key {own.key} start from it."
            await self._tell(pod, "WarmCheckpoint", message)
        else:
            await self._tell(pod, "WarmCheckpointFailed", f"Not saved: {operation.error}", warning=True)
        return operation.state == "succeeded"

    async def _ended(self, operation: Operation) -> Operation:
        while operation.state == "running":
            await asyncio.sleep(_POLL_SECONDS)
            with suppress(NotFound):  # until its workflow has taken its first step
                operation = await asyncio.to_thread(self._api.operation, operation.id)
        return operation

    async def _checkpoints(self) -> list[tuple[str, str, Warm]]:
        """Newest first, each with its id and its namespace."""
        found = await asyncio.to_thread(list, self._api.checkpoints())
        return [(each.id, each.job.partition(".")[0], each.warm) for each in found if each.warm]

    async def _sweep(self) -> None:
        families = defaultdict[tuple[str, str], dict[str, Warm]](dict)
        for id, namespace, saved in await self._checkpoints():
            families[namespace, saved.workload][id] = saved
        in_use = defaultdict[tuple[str, str], set[str]](set)
        for uid, own in self._keys.items():
            in_use[self._pods[uid].namespace, own.workload].add(own.revision)
        now, since = time.monotonic(), dict[str, float]()
        for family, checkpoints in families.items():
            exists = bool(in_use[family]) or await self._exists(*family)
            verdicts = warm.outdated(list(checkpoints.values()), in_use[family], workload_exists=exists)
            since |= {
                id: self._outdated_since.get(id, now)
                for id, old in zip(checkpoints, verdicts, strict=True)
                if old
            }
        self._outdated_since = since
        for id in (id for id, then in since.items() if now - then >= self._keep_seconds):
            try:
                await asyncio.to_thread(self._api.remove_checkpoint, id)
                log.info("removed the outdated warm start %s", id)
            except RanksnapError as error:  # it is pinned, or being read
                log.info("the outdated warm start %s stays for now: %s", id, error)

    async def _exists(self, namespace: str, workload: str) -> bool:
        """A workload of any other kind is known only by its pods."""
        kind, _, name = workload.partition("/")
        if kind in _COLLECTIONS:
            with suppress(NotFound):
                return bool(await self._kubernetes.get(f"{_COLLECTIONS[kind].format(namespace)}/{name}"))
        return False

    async def _tell(self, pod: _Pod, reason: str, message: str, warning: bool = False) -> None:
        about = {
            "apiVersion": "v1",
            "kind": "Pod",
            "namespace": pod.namespace,
            "name": pod.name,
            "uid": pod.uid,
        }
        try:
            await self._kubernetes.event(about, reason, message, warning)
        except RanksnapError as error:  # which must not keep the pod from being saved
            log.warning("pod %s/%s: %s: %s (%s)", pod.namespace, pod.name, reason, message, error)
