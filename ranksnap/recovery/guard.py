"""Notices when the store knows more than the ledger, and holds back what that would make harmful."""

import asyncio
import math
import time
from contextlib import suppress
from datetime import datetime
from typing import TYPE_CHECKING, NamedTuple

from ranksnap.model.errors import NotFound, RanksnapError, Refused, StepError, Unavailable
from ranksnap.model.manifest import Manifest
from ranksnap.model.names import is_operation_id, short
from ranksnap.model.pod import inherits
from ranksnap.model.recovery import Mark
from ranksnap.recovery.log_copy import LogCopy
from ranksnap.recovery.signing import Signer, copy_name
from ranksnap.settings import Settings
from ranksnap.storage import Store

if TYPE_CHECKING:
    from ranksnap.ledger import Ledger

BEHIND = "the ledger has lost events that the store still has"
REMEDY = "An admin must run `ranksnap recover`."
_JOIN_SECONDS = 3.0
_CLEAN_SECONDS = 300.0


class _Stranger(NamedTuple):
    """A checkpoint that the ledger knows nothing of, by its own word. It has no job if it cannot be read."""

    id: str
    job: str | None = None
    owner: str = ""

    def may_be(self, name: str) -> bool:
        """Which owner's job has a name without `@OWNER` is among the things that the ledger has lost."""
        return self.job is None or short(name) in (self.id, short(self.job))


def owner_of(manifest: Manifest) -> str:
    return manifest.images[0].footprint.user


def fence_at(moment: datetime) -> int:
    """Microseconds. A log grows far more slowly than they do, so this is above every earlier fence."""
    return int(moment.timestamp() * 1_000_000)


class Guard:
    def __init__(self, settings: Settings, store: Store, ledger: "Ledger") -> None:
        self._store = store
        self._ledger = ledger
        self.signer = Signer(settings.recovery_key)
        self.copy = LogCopy(store, ledger, copy_name(settings), self.signer)
        self.was_behind = False
        """What the last look showed."""
        self._turn = asyncio.Lock()
        self._looked = self._listed = -math.inf
        self._clean_at: Mark | None = None
        """The log's end at the last look, if that found no stranger."""
        self._strangers: dict[str, _Stranger] = {}

    async def is_behind(self) -> bool:
        # In this order, since a recovery settles the tips and begins in one transaction.
        tips = await self.copy.tips_ahead()
        standing = await self._ledger.mending.standing()
        self.was_behind = standing.unfinished or any(tip.label not in standing.ignored for tip in tips)
        return self.was_behind

    async def is_known_whole(self) -> bool:
        """False also if the store or the ledger cannot tell now."""
        with suppress(RanksnapError):
            return not await self.is_behind()
        return False

    async def demand_log(self, job: str, otherwise: str = "Nothing was changed.") -> None:
        """Its cost does not grow with the store."""
        if await self.is_behind():
            raise Refused(f"{BEHIND}, and may be wrong about job {job}. {otherwise} {REMEDY}")

    async def demand(self, job: str, otherwise: str = "Nothing was changed.") -> None:
        """Raises `Refused` unless the ledger knows all that the store does of the job, or the checkpoint."""
        await self.demand_log(job, otherwise)
        strangers = await self._look()
        if found := next((s for s in strangers if s.may_be(job)), None):
            whose = f"of job {found.job}" if found.job else f"that cannot be read, and may be of job {job}"
            raise Refused(
                f"the store has a checkpoint {found.id} {whose}, which the ledger lacks. {otherwise} {REMEDY}"
            )

    async def demand_for_removal(self, job: str) -> None:
        """A pin may be among what is lost. It does not wait for a store that is away."""
        try:
            await self.demand(job, "Nothing was removed.")
        except Unavailable as error:
            await self._ledger.mending.standing()  # raises if it is PostgreSQL that is away
            raise Refused(f"{error} Nothing was removed.") from None

    async def demand_name(self, job: str, user: str) -> None:
        """Whoever took the name would own the checkpoints that come back. No start waits for the store."""
        strangers: list[_Stranger] = []
        with suppress(RanksnapError, TimeoutError):
            strangers = await asyncio.wait_for(self._look(), _JOIN_SECONDS)
        if other := next((s for s in strangers if s.job == job and not inherits(user, s.owner, job)), None):
            raise Refused(
                f"job {job} has checkpoints in the store that belong to {other.owner}, and that the ledger "
                "lacks. Choose another name, or have an admin run `ranksnap recover`."
            )

    async def fence(self, position: int, requested: datetime) -> int:
        """Of a request. Keepers refuse one below what they have seen, and a lost log gave out higher ones."""
        with suppress(Unavailable, Refused):
            if await self.is_behind():
                return fence_at(requested)
        standing = await self._ledger.mending.standing()
        return fence_at(requested) if standing.unfinished else standing.fence + position

    async def unknown_checkpoints(self, *, running: bool = False) -> list[str]:
        ids = list(filter(is_operation_id, await self._store.checkpoint_ids()))
        if unknown := await self._ledger.mending.unaccounted(ids, running=running):
            unknown -= (await self._ledger.mending.standing()).ignored
        return sorted(unknown)

    async def _look(self) -> list[_Stranger]:
        """The nodes of a large job ask at once. One look that began after they asked serves them all."""
        asked = time.monotonic()
        async with self._turn:
            if self._looked <= asked:
                began, end = time.monotonic(), await self._ledger.mending.end()
                if not await self._is_still_clean(began):
                    self._clean_at = None
                    await self._find_strangers()
                    self._listed = began
                self._clean_at = None if self._strangers else end
                self._looked = began
            return list(self._strangers.values())

    async def _is_still_clean(self, now: float) -> bool:
        """A large store takes seconds to list. One of ours becomes a stranger only by a loss or a failure."""
        if self._clean_at is None or now - self._listed > _CLEAN_SECONDS:
            return False
        return await self._ledger.mending.untroubled_since(self._clean_at)

    async def _find_strangers(self) -> None:
        unknown = await self.unknown_checkpoints()
        known = self._strangers
        self._strangers = {id: known[id] for id in unknown if id in known and known[id].job}
        for id in (id for id in unknown if id not in self._strangers):
            try:
                manifest, _ = await self._store.found_manifest(id)
                self._strangers[id] = _Stranger(id, manifest.job, owner_of(manifest))
            except NotFound:
                pass  # it was never committed, or has been removed
            except (StepError, Refused):
                self._strangers[id] = _Stranger(id)
