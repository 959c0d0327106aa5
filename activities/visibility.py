"""The activities' part in what Temporal's UI shows: the search attributes' names, and transfers' progress."""

import asyncio
import logging
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from datetime import timedelta

from temporalio import activity
from temporalio.api.enums.v1 import IndexedValueType
from temporalio.api.operatorservice.v1 import AddSearchAttributesRequest, ListSearchAttributesRequest
from temporalio.client import Client
from temporalio.common import SearchAttributeKey
from temporalio.service import RPCError

from ranksnap.activities.durable import in_a_crowd, progress

log = logging.getLogger(__name__)

KEYWORDS = {
    name: SearchAttributeKey.for_keyword(f"Ranksnap{name.title()}")
    for name in ("job", "checkpoint", "step", "outcome")
}
NODES = SearchAttributeKey.for_keyword_list("RanksnapNode")
PROGRESS_SIGNAL = "progress"
_KINDS = {key.name: IndexedValueType.INDEXED_VALUE_TYPE_KEYWORD for key in KEYWORDS.values()} | {
    NODES.name: IndexedValueType.INDEXED_VALUE_TYPE_KEYWORD_LIST
}

_ANSWER = timedelta(seconds=3)
_FIRST_REPORT_SECONDS = 2.0
_FIRST_REPORT_IN_A_CROWD = 30.0


async def register_attributes(client: Client) -> None:
    """Where the server may not, an administrator can. Operations run without them meanwhile."""
    operator = client.operator_service
    listing = ListSearchAttributesRequest(namespace=client.namespace)
    try:
        known = (await operator.list_search_attributes(listing, timeout=_ANSWER)).custom_attributes
        if missing := {name: kind for name, kind in _KINDS.items() if name not in known}:
            request = AddSearchAttributesRequest(namespace=client.namespace, search_attributes=missing)
            await operator.add_search_attributes(request, timeout=_ANSWER)
    except RPCError as error:
        log.warning("cannot register the search attributes %s: %s", ", ".join(_KINDS), error)


async def attributes_usable(client: Client) -> bool:
    """Asks by a search, which needs no right to administer the namespace."""
    query = " AND ".join(f"{name} = '-'" for name in _KINDS)
    try:
        await client.count_workflows(query, rpc_timeout=_ANSWER)
    except RPCError:
        return False
    return True


@asynccontextmanager
async def transfer_progress(node: str) -> AsyncIterator[Callable[[int], None]]:
    """Gives a function that takes the bytes done so far. Every heartbeat carries them.

    The workflow hears of them ever more seldom, since each signal lengthens its history.
    """
    heartbeat, done = progress(), 0

    def note(count: int) -> None:
        nonlocal done
        heartbeat(done := count)

    async def report() -> None:
        handle = activity.client().get_workflow_handle(activity.info().workflow_id or "")
        wait = _FIRST_REPORT_IN_A_CROWD if in_a_crowd() else _FIRST_REPORT_SECONDS
        while True:
            await asyncio.sleep(wait)
            wait *= 1.5
            if done:
                with suppress(RPCError):
                    await handle.signal(PROGRESS_SIGNAL, args=[node, done], rpc_timeout=_ANSWER)

    reporter = asyncio.create_task(report())
    try:
        yield note
    finally:
        reporter.cancel()
