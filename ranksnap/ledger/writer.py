"""The one way in which events enter the log."""

from collections.abc import Callable, Sequence

from ranksnap.ledger import log, projection_tables
from ranksnap.ledger.database import Database
from ranksnap.ledger.projection import Projection
from ranksnap.ledger.storable import storable
from ranksnap.model.events import NewEvent

Rule = Callable[[Projection, NewEvent], Sequence[NewEvent]]
"""Sees the state before an event. It raises to refuse the event, or returns others to go with it."""


async def record(database: Database, events: Sequence[NewEvent], rule: Rule | None = None) -> Projection:
    """Append what is new, and update the projections, in one transaction."""
    events = [storable(event) for event in events]
    async with database.transaction() as connection:
        await log.lock_streams(connection, (event.job for event in events))
        seen = await log.known_keys(connection, [event.key for event in events])
        state = await projection_tables.load(connection, events)
        new = []
        for event in events:
            if event.key in seen or not state.is_news(event):
                continue
            for accepted in [event, *(rule(state, event) if rule else ())]:
                seen.add(accepted.key)
                state.apply(accepted)
                new.append(accepted)
        if new:
            positions = await log.write(connection, new)
            await projection_tables.save(connection, state, list(zip(positions, new, strict=True)))
    return state
