"""Keeps the log's copy up to date, in the background of each server. No operation waits for it."""

import asyncio
import logging
from contextlib import suppress

from ranksnap.model.errors import RanksnapError
from ranksnap.recovery.guard import BEHIND, REMEDY, Guard
from ranksnap.recovery.signing import NO_KEY

log = logging.getLogger(__name__)

_REST_SECONDS = 2.0
_IDLE_SECONDS = 30.0


class Copier:
    def __init__(self, guard: Guard) -> None:
        self._guard = guard
        self._news = asyncio.Event()
        self._whole = False
        self._said: str | None = None
        self.failing = False

    def wake(self) -> None:
        self._news.set()

    async def keep_copying(self) -> None:
        if not self._guard.signer.has_key:
            log.warning("%s", NO_KEY)
        while True:
            await self.catch_up()
            await asyncio.sleep(_REST_SECONDS)
            with suppress(TimeoutError):
                await asyncio.wait_for(self._news.wait(), _IDLE_SECONDS)

    async def catch_up(self) -> None:
        self._news.clear()
        try:
            await self._guard.copy.extend(again=None if self._whole else "missing")
            self._whole, self.failing = True, False
            behind = await self._guard.is_behind()
            trouble = f"{BEHIND}. Nothing is restored or removed for now. {REMEDY}" if behind else None
        except RanksnapError as error:
            trouble = f"cannot copy the log to the store: {error}"
            self.failing = True
            self._news.set()
        if self._said != trouble and trouble:
            log.warning("%s", trouble)
        self._said = trouble
