"""Finding the ticket that an agent gave to one of its node's users."""

from datetime import UTC, datetime

from temporalio.client import Client

from ranksnap.model.access import Ticket, secret_digest, ticket_id
from ranksnap.model.errors import NotFound, StepError
from ranksnap.temporal.client import answered

_ANSWER_SECONDS = 15.0
"""Its workflow may still wait for a busy server."""


class Tickets:
    def __init__(self, temporal: Client) -> None:
        self._temporal = temporal
        self._known: dict[str, Ticket] = {}

    async def find(self, secret: str) -> Ticket | None:
        """It may have expired."""
        if ticket := self._known.get(digest := secret_digest(secret)):
            return ticket
        try:
            async with answered(self._temporal, _ANSWER_SECONDS):
                handle = self._temporal.get_workflow_handle(ticket_id(digest), result_type=Ticket)
                found: Ticket = await handle.result()
        except (NotFound, StepError):  # the second, if no server took it up in time
            return None
        now = datetime.now(UTC)
        self._known = {key: old for key, old in self._known.items() if not old.has_expired(now)}
        self._known[digest] = found
        return found
