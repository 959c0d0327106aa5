"""The one way in which events enter the log."""

from collections.abc import Callable, Sequence

from ranksnap.ledger import log, projection_tables
from ranksnap.ledger.database import Database
from ranksnap.ledger.projection import Projection
from ranksnap.ledger.storable import storable
from ranksnap.model.events import NewEvent, OperationRequested
from ranksnap.model.operation import Operation

Rule = Callable[[Projection, NewEvent], NewEvent | None]
"""Sees the state before an event. It raises to refuse the event, or returns another to go with it."""

Listener = Callable[[NewEvent, Operation | None], None]
"""Hears of each event that this process has committed, with its operation, and never of a repeat."""


class Writer:
    def __init__(self, database: Database, listener: Listener | None = None) -> None:
        self._database = database
        self._listener = listener

    async def record(self, events: Sequence[NewEvent], rule: Rule | None = None) -> Projection:
        """Append what is new, and update the projections, in one transaction."""
        events = [storable(event) for event in events]
        async with self._database.transaction() as connection:
            await log.lock_streams(connection, (stream for event in events for stream in _streams(event)))
            seen = await log.known_keys(connection, [event.key for event in events])
            state = await projection_tables.load(connection, events)
            new = []
            for event in events:
                if event.key in seen or not state.is_news(event):
                    continue
                for accepted in filter(None, [event, rule(state, event) if rule else None]):
                    seen.add(accepted.key)
                    state.apply(accepted)
                    new.append(accepted)
            if new:
                positions = await log.write(connection, new)
                await projection_tables.save(connection, state, list(zip(positions, new, strict=True)))
        if self._listener:
            for event in new:
                tracked = state.operations.get(event.operation or "")
                self._listener(event, tracked.operation if tracked else None)
        return state


def _streams(event: NewEvent) -> list[str]:
    """A replica's request takes turns with the removal of its checkpoint, so one of them sees the other."""
    replica = event.body.request.replica if isinstance(event.body, OperationRequested) else None
    return [event.job, *([replica.source.job] if replica else ())]
