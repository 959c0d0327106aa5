"""A real ledger, store and Temporal, with no server and no node. A test says what the nodes would answer."""

from datetime import UTC, datetime

import pytest
from temporalio.exceptions import ApplicationError
from temporalio.testing import ActivityEnvironment

from ranksnap.activities.server import Server
from ranksnap.model import events as ev
from ranksnap.model.job import Member
from ranksnap.model.recovery import RecoveryOrder, Roll
from ranksnap.model.replica import Pattern
from ranksnap.model.retention import Policy
from ranksnap.model.triggers import Arrival
from ranksnap.recovery.guard import Guard
from ranksnap.settings import Settings
from ranksnap.storage import Store
from ranksnap.temporal.recovery import Recoverer
from tests.ledger import facts as f
from tests.storage.images import manifest_of, noise, write

KEY = "k" * 32
_TABLES = ("events", "jobs", "operations", "steps", "checkpoints", "tokens", "policies", "subjects")


class Site:
    def __init__(self, ledger, sql, temporal, folder):
        self.ledger, self.sql, self.temporal, self.folder = ledger, sql, temporal, folder
        self.store = Store(folder / "store")
        self.rolls = {}
        self.set_key(KEY)

    def set_key(self, key):
        self.settings = Settings(recovery_key=key)
        self.guard = Guard(self.settings, self.store, self.ledger)
        self.server = Server(self.settings, self.store, self.ledger)

    async def call(self, activity, argument):
        return await ActivityEnvironment(self.temporal).run(getattr(self.server, activity), argument)

    async def choose(self, job="train", source=None):
        """What `run --restore` would do, with `--from` if there is a source."""
        member, pattern = Member(node="n1", keeper="x", user="ada"), source and Pattern(name=source)
        return await self.call("choose", Arrival(job=job, size=1, member=member, pattern=pattern))

    async def start(self, keeper="k1", job="train", user="ada"):
        await self.ledger.join(f.joined("n1", 1, keeper, user, job=job, key=f"{keeper}/joined"))

    async def stop(self, keeper="k1", job="train"):
        await self.ledger.append([f.left("n1", "stopped", keeper=keeper, job=job, key=f"{keeper}/left")])

    async def commit(self, number, job="train", user="ada"):
        """To the store alone."""
        id = f.op(number)
        manifest = manifest_of(id, await self.store.upload(id, write(self.folder / id, {"p": noise(64, id)})))
        (image,) = manifest.images
        image = image.replace(footprint=image.footprint.replace(user=user))
        manifest = manifest.replace(job=job, created=datetime.now(UTC), images=(image,))
        return manifest.checkpoint(await self.call("commit", manifest))

    async def save(self, number, job="train"):
        saved = await self.commit(number, job)
        committed = f.event(ev.CheckpointCommitted(checkpoint=saved), saved.id, job)
        await self.ledger.append([f.requested(number, job=job), committed, f.finished(number, job=job)])
        return saved

    async def chatter(self, count):
        denied = ev.RequestDenied(method="GET", path="/", status=401, reason="no token")
        await self.ledger.append([f.event(denied, job=ev.ACCESS_STREAM) for _ in range(count)])

    async def backup(self):
        return (await self.ledger.mending.end()).position

    async def lose(self, backup=0, copied=True):
        """Leaves the database as it was at the backup."""
        if copied:
            await self.guard.copy.extend()
        await self.sql.execute(f"""
            ALTER TABLE events DISABLE TRIGGER append_only; DELETE FROM events WHERE position > {backup};
            ALTER TABLE events ENABLE TRIGGER append_only; DELETE FROM head
        """)
        await self.ledger.audit.rebuild()

    async def tables(self):
        return {
            name: {tuple(row) for row in await self.sql.fetch(f"SELECT * FROM {name}")} for name in _TABLES
        }

    def pieces(self, shelf):
        return sorted(self.folder.glob(f"store/blobs/log/{self.guard.copy.name}/{shelf}/*"))

    def file(self, number, name):
        return self.folder / "store/checkpoints" / f.op(number) / name

    async def look(self, **order):
        return await self._recoverer().look(RecoveryOrder(**order))

    async def recover(self, **order):
        result = await self._recoverer().recover(RecoveryOrder(**order), "admin")
        assert (await self.ledger.audit.verify()).intact
        return result

    async def checkpoints(self):
        return [int(found.id[3:], 16) for found in (await self.ledger.checkpoints()).items]

    def _recoverer(self):
        rolls = self.rolls

        class WithoutNodes(Recoverer):
            async def _call_roll(self, asked):
                return {call.node: Roll() for call in asked} | rolls

        return WithoutNodes(self.settings, self.ledger, self.store, self.temporal, self.guard)


def full(*cases):
    return [pytest.param(*case, marks=pytest.mark.full) for case in cases]


def held():
    return pytest.raises(ApplicationError, match="ranksnap recover")


async def a_days_work(site):
    """Returns a backup from after the first checkpoint. Two others are left, and the job is stopped."""
    await site.start()
    first = await site.save(1)
    backup = await site.backup()
    await site.ledger.retention.pin(await site.save(2), "best", "ada")
    await site.ledger.retention.set("train", Policy(keep_last=5), "ada")
    await site.ledger.remove_checkpoint(
        ev.NewEvent.now("train", ev.CheckpointRemoved(checkpoint=first.id), "ada")
    )
    await site.store.drop(first.id)
    await site.save(3)
    await site.stop()
    return backup
