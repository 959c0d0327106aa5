"""Puts nodes on the roll, takes them off it, and asks all that are on it how they are."""

import asyncio
import secrets
from contextlib import suppress
from datetime import timedelta
from functools import partial

from temporalio.client import Client
from temporalio.common import WorkflowIDConflictPolicy

from ranksnap import release
from ranksnap.model.errors import NotFound, Refused, Unavailable
from ranksnap.model.nodes import NodeReport
from ranksnap.model.queues import SERVER_QUEUE
from ranksnap.temporal.client import answered, execute, is_open
from ranksnap.workflows.nodes import NodeWorkflow, SurveyWorkflow

_PREFIX = "node:"
_ENROL_SECONDS = 600
_SURVEY_SECONDS = 90
_NODES_PER_SURVEY = 500
"""Well under the 2,000 activities that Temporal lets one workflow wait for."""


async def stay_enrolled(client: Client, node: str) -> None:
    """For an agent. It repeats itself, in case the node was forgotten by mistake."""
    while True:
        pause = 1
        with suppress(Unavailable, NotFound):
            async with answered(client):
                await client.start_workflow(
                    NodeWorkflow.run,
                    id=_PREFIX + node,
                    task_queue=SERVER_QUEUE,
                    id_conflict_policy=WorkflowIDConflictPolicy.USE_EXISTING,
                )
            pause = _ENROL_SECONDS
        await asyncio.sleep(pause)


async def forget(client: Client, node: str) -> None:
    handle = client.get_workflow_handle(_PREFIX + node)
    try:
        async with answered(client):
            await handle.signal(NodeWorkflow.forget)
            await handle.result()
    except NotFound:
        raise NotFound(f"there is no node named {node}. See `ranksnap doctor --cluster`.") from None


async def enrolled(client: Client) -> list[str]:
    async with answered(client):
        roll = client.list_workflows("WorkflowType = 'node' AND ExecutionStatus = 'Running'")
        return sorted({entry.id.removeprefix(_PREFIX) async for entry in roll})


async def survey(client: Client) -> list[NodeReport]:
    nodes = await enrolled(client)
    groups = (nodes[first : first + _NODES_PER_SURVEY] for first in range(0, len(nodes), _NODES_PER_SURVEY))
    limit = timedelta(seconds=_SURVEY_SECONDS)
    ask = partial(execute, client, SurveyWorkflow.run, within=_SURVEY_SECONDS, execution_timeout=limit)
    surveys = (ask(group, f"survey:{secrets.token_hex(8)}", _SURVEY_SECONDS) for group in groups)
    reports = [report for group in await asyncio.gather(*surveys) for report in group]
    # Temporal's lists lag, so a silent node may be one that has just been forgotten.
    return [_judged(r) for r in reports if r.facts or await is_open(client, _PREFIX + r.node)]


def _judged(report: NodeReport) -> NodeReport:
    try:
        if report.facts:
            report.facts.release.demand_server(release.RUNNING, "its agent")
    except Refused as error:
        return report.replace(error=str(error))
    return report
