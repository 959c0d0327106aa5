"""An agent's word for one of its node's users.

Whoever can start a workflow is root on every node already, so a server takes that word as it is.
Only the digest of the ticket's secret comes here, in the workflow's id.
"""

from datetime import timedelta

from temporalio import workflow

from ranksnap.model.access import TICKET_SECONDS, Ticket, Visitor


@workflow.defn(name="ticket")
class TicketWorkflow:
    @workflow.run
    async def run(self, visitor: Visitor) -> Ticket:
        now = workflow.now()  # so that a node's clock plays no part
        expires = now + timedelta(seconds=TICKET_SECONDS)
        user = visitor.user
        return Ticket(name=user, role="operator", owner=user, created=now, expires=expires, visitor=visitor)
