"""An agent's requests, each as a workflow."""

import asyncio
import hashlib
import secrets
from collections.abc import Awaitable, Callable
from contextlib import suppress
from datetime import timedelta
from typing import Any

from temporalio.client import Client, WorkflowHandle
from temporalio.service import RPCError

from ranksnap.model.access import Visitor, ticket_id
from ranksnap.model.errors import RanksnapError, Refused, StepError, Unavailable
from ranksnap.model.events import NewEvent
from ranksnap.model.nodes import LaunchOrder
from ranksnap.model.triggers import Arrival, Choice, Gathered, Gathering, Subject
from ranksnap.node.state.keeper_protocol import RemoteLaunch
from ranksnap.storage import Store
from ranksnap.temporal.client import A, R, Run, answered, execute, start
from ranksnap.workflows.housekeeping import LaunchWorkflow, ReportWorkflow
from ranksnap.workflows.resume import ChooseWorkflow, GatherWorkflow
from ranksnap.workflows.ticket import TicketWorkflow
from ranksnap.workflows.triggers import SignalWorkflow

_LAUNCH_SECONDS = 70.0
_ANSWER_SECONDS = 20.0


class TemporalUplink:
    def __init__(self, client: Client, store: Store) -> None:
        self._client = client
        self._store = store

    async def report(self, event: NewEvent) -> str | None:
        while True:
            try:
                handle = await self._start(ReportWorkflow.run, event, f"{event.job}/{event.key}")
                async with answered(self._client, None):
                    return await handle.result()
            except Refused:
                raise
            except Exception:
                await asyncio.sleep(1)

    async def vouch(self, visitor: Visitor, digest: str) -> None:
        """It does not wait for a server, since the caller's next request does."""
        limit = timedelta(seconds=3 * _ANSWER_SECONDS)
        await start(
            self._client,
            TicketWorkflow.run,
            visitor,
            ticket_id(digest),
            _ANSWER_SECONDS,
            execution_timeout=limit,
        )

    async def forward(self, node: str, remote: RemoteLaunch) -> None:
        token, data = secrets.token_hex(8), remote.model_dump_json().encode()
        digest = hashlib.sha256(data).hexdigest()
        order = LaunchOrder(node=node, blob=f"launches/{token}/command", sha256=digest)
        await self._store.put_blob(order.blob, data)
        try:
            name, limit = f"{remote.launch.job}/launch-{token}", timedelta(seconds=_LAUNCH_SECONDS)
            options = {"within": _LAUNCH_SECONDS, "execution_timeout": limit}
            await execute(self._client, LaunchWorkflow.run, order, name, _LAUNCH_SECONDS, **options)
        finally:
            await self._store.delete_blobs(f"launches/{token}")

    async def choose(self, arrival: Arrival) -> Choice:
        name, limit = f"{arrival.job}/choose-{secrets.token_hex(8)}", timedelta(seconds=2 * _ANSWER_SECONDS)
        handle = await self._start(ChooseWorkflow.run, arrival, name, execution_timeout=limit)
        return await self._soon(handle.result())

    async def gather(self, gathering: Gathering, arrival: Arrival, early: Callable[[int], None]) -> Gathered:
        name = f"{arrival.job}/{gathering.checkpoint.id}/gather"
        if gathering.replica:
            # The first node's checkpoint stands, though its job takes a newer one before the last has come.
            name = f"{gathering.job}/from/{gathering.replica.owner}/{gathering.checkpoint.job}/gather"
        try:
            signal = {"start_signal": "arrive", "start_signal_args": [arrival]}
            handle = await self._start(GatherWorkflow.run, gathering, name, **signal)
            with suppress(Unavailable):
                if (missing := await self._soon(handle.query(GatherWorkflow.missing))) > 0:
                    early(missing)
            return await self._result(handle)
        except asyncio.CancelledError:
            with suppress(RanksnapError):
                await self._soon(self._client.get_workflow_handle(name).signal("withdraw", arrival))
            raise

    async def stop(self, subject: Subject, user: str) -> None:
        handle = await self._start(SignalWorkflow.run, subject, f"{subject.job}/on-signal/{user}")
        try:
            await self._soon(handle.query(SignalWorkflow.alive))
        except Unavailable:
            with suppress(RanksnapError):  # or a server that comes back would stop the job, long after
                await self._soon(handle.terminate(reason="no server answered"))
            raise
        await self._result(handle)

    async def _start(self, run: Run[A, R], argument: A, id: str, **options: Any) -> WorkflowHandle[Any, R]:
        return await self._soon(start(self._client, run, argument, id, _ANSWER_SECONDS, **options))

    async def _soon(self, call: Awaitable[R]) -> R:
        try:
            async with answered(self._client, _ANSWER_SECONDS):
                return await call
        except (Unavailable, StepError) as error:
            where = self._client.service_client.config.target_host
            raise Unavailable(f"Temporal at {where}, the server or PostgreSQL does not answer") from error

    async def _result(self, handle: WorkflowHandle[Any, R]) -> R:
        """A workflow outlasts a restart of Temporal, so the wait for it does too."""
        while True:
            async with answered(self._client, None):
                with suppress(RPCError):
                    return await handle.result()
            await asyncio.sleep(1)
