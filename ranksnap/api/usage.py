"""Measuring the store's use.

The ledger knows what each checkpoint added. But chunks outlast their checkpoint while a later one shares
them, and only the store knows how many those are.
"""

import asyncio
import time
from contextlib import suppress

from ranksnap.ledger.view import View
from ranksnap.model.errors import RanksnapError
from ranksnap.model.usage import Usage
from ranksnap.storage import Store

_PATIENCE_SECONDS = 5.0
_AT_ONCE = 8
_SLOW_SECONDS = 1.0
_REMEMBER_SECONDS = 600.0


class Meter:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._turns = asyncio.Semaphore(_AT_ONCE)
        self._listings: dict[str, asyncio.Task[int | None]] = {}
        """One goes on after its request has given up, and a slow one serves later requests too."""

    async def usage(self, view: View, job: str | None) -> Usage:
        holders = None
        with suppress(RanksnapError, TimeoutError):
            holders = await asyncio.wait_for(self._store.holders_of_packs(), _PATIENCE_SECONDS)
        removed = await view.removed(job, holders or [])
        listings = {id: self._listing(id) for id in removed}
        if listings:
            await asyncio.wait(listings.values(), timeout=_PATIENCE_SECONDS)
        sizes = {id: task.result() if task.done() else None for id, task in listings.items()}
        uses = {use.job: use for use in await view.uses(job, set(removed.values()))}
        for id, name in removed.items():
            if use := uses.get(name):
                uses[name] = use.replace(stored_bytes=use.stored_bytes + (sizes[id] or 0))
        taking_room = (use for use in uses.values() if use.checkpoints or use.stored_bytes)
        return Usage.of(taking_room, complete=holders is not None and None not in sizes.values())

    def _listing(self, checkpoint: str) -> asyncio.Task[int | None]:
        if checkpoint not in self._listings:
            self._listings[checkpoint] = asyncio.create_task(self._list(checkpoint))
        return self._listings[checkpoint]

    async def _list(self, checkpoint: str) -> int | None:
        slow = False
        try:
            async with self._turns:
                began = time.monotonic()
                size = await self._store.bytes_in_packs(checkpoint)
                slow = time.monotonic() - began > _SLOW_SECONDS
                return size
        except RanksnapError:
            return None
        finally:
            asyncio.get_running_loop().call_later(_REMEMBER_SECONDS * slow, self._listings.pop, checkpoint)
