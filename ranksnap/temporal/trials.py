"""Starts, watches and cancels the workflow of `doctor --trial`."""

import secrets
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager

from temporalio.client import Client, WorkflowHandle

from ranksnap.model.errors import NotFound
from ranksnap.model.trial import Trial, TrialOrder
from ranksnap.temporal import client as calls
from ranksnap.workflows.trial import TrialWorkflow

_ANSWER_SECONDS = 15


async def start(client: Client, nodes: Sequence[str], gpu_mib: int, actor: str) -> Trial:
    name, secret = f"trial-{secrets.token_hex(4)}", secrets.token_hex(16)
    order = TrialOrder(name=name, nodes=tuple(nodes), gpu_mib=gpu_mib, actor=actor, secret=secret)
    await calls.start(client, TrialWorkflow.run, order, _id(name))
    return Trial(name=name)


async def progress(client: Client, name: str) -> Trial:
    async with _found(client, name) as handle:
        return await handle.query(TrialWorkflow.progress)


async def cancel(client: Client, name: str) -> Trial:
    """One that has ended stays as it is."""
    if await calls.is_open(client, _id(name)):
        async with _found(client, name) as handle:
            await handle.signal(TrialWorkflow.cancel)
    return await progress(client, name)


def _id(name: str) -> str:
    return f"{name}/trial"


@asynccontextmanager
async def _found(client: Client, name: str) -> AsyncIterator[WorkflowHandle[TrialWorkflow, Trial]]:
    try:
        async with calls.answered(client, _ANSWER_SECONDS):
            yield client.get_workflow_handle_for(TrialWorkflow.run, _id(name))
    except NotFound:
        raise NotFound(f"there is no trial {name}. Start one with `ranksnap doctor --trial`.") from None
