"""Fetching a job's output from its nodes. It comes through the store, never through Temporal."""

import secrets
from collections.abc import Mapping, Sequence
from datetime import timedelta

from temporalio.client import Client

from ranksnap.model.job import Job, LogTail, Member, NodeLog
from ranksnap.model.nodes import LogOrder
from ranksnap.storage import Store
from ranksnap.temporal.client import execute
from ranksnap.workflows.housekeeping import LogsWorkflow

_ENDED = "end"
"""The mark of a member that has left, and whose log has been read since."""
_SKIPPED = "some output is missing here, since the node keeps only the newest"


async def whole(client: Client, store: Store, job: Job) -> list[NodeLog]:
    """Of every member since the job was started, oldest first."""
    return [log for log, _ in await _fetch(client, store, job, _members(job), None)]


async def tail(client: Client, store: Store, job: Job, after: Mapping[str, str]) -> LogTail:
    unread = [member for member in _members(job) if after.get(member.keeper) != _ENDED]
    fetched = await _fetch(client, store, job, unread, after) if unread else []
    marks = {member.keeper: _ENDED for member in _members(job)}
    marks |= {m.keeper: mark for m, (_, mark) in zip(unread, fetched, strict=True) if not m.left}
    logs = tuple(log for log, _ in fetched if log.text or log.error)
    return LogTail(logs=logs, after=marks, ended=not (job.live or job.operation))


def _members(job: Job) -> list[Member]:
    """One with no keeper never ran here."""
    return [member for member in (*job.earlier, *job.members) if member.keeper]


async def _fetch(
    client: Client, store: Store, job: Job, members: Sequence[Member], after: Mapping[str, str] | None
) -> list[tuple[NodeLog, str]]:
    token, orders = secrets.token_hex(8), []
    for member in members:
        mark = None if after is None else after.get(member.keeper, "")
        order = LogOrder(keeper=member.keeper, blob=f"logs/{token}/{member.keeper}", after=mark)
        orders.append((member.node, order))
    name, limit = f"{job.name}/logs-{token}", timedelta(minutes=1)
    try:
        failures = await execute(client, LogsWorkflow.run, orders, name, 60, execution_timeout=limit)
        return [
            (NodeLog(node=node, error=failure), order.after or "")
            if failure
            else _unpacked(node, order, await store.get_blob(order.blob))
            for (node, order), failure in zip(orders, failures, strict=True)
        ]
    finally:
        await store.delete_blobs(f"logs/{token}")


def _unpacked(node: str, order: LogOrder, data: bytes) -> tuple[NodeLog, str]:
    if found := order.unpack(data):
        data, mark, skipped = found
    else:  # An agent of an earlier release sends the whole log, so the mark is its length.
        seen = int(order.after) if order.after and order.after.isdecimal() else 0
        mark, skipped = str(len(data)), seen > len(data)
        data = data if skipped else data[seen:]
    return NodeLog(node=node, text=data.decode(errors="replace"), error=_SKIPPED if skipped else None), mark
