"""The agent's part in a restore, and in a verify: all that needs the store, or comes before a keeper."""

import asyncio
from collections import Counter
from collections.abc import Awaitable
from functools import cached_property
from pathlib import Path

from ranksnap import paths
from ranksnap.model import steps
from ranksnap.model.attempt import Call
from ranksnap.model.batches import TRANSFER_TRIES
from ranksnap.model.errors import RanksnapError, Refused
from ranksnap.model.manifest import NodeImage
from ranksnap.model.replica import apart_for
from ranksnap.model.steps import Atlas, Done, Nothing, Placement, Prepared, Presence, Revived
from ranksnap.node.agent import host, keepers, vetting, warm
from ranksnap.node.agent.feed import HolderGone
from ranksnap.node.agent.filling import Filling
from ranksnap.node.agent.relay import Relay
from ranksnap.node.gpu import Staging
from ranksnap.node.state.image import Image
from ranksnap.node.state.job_folder import JobFolder, Stay
from ranksnap.node.state.keeper_protocol import AWAIT_FILL, FILL, RENEW, FillOrder
from ranksnap.storage import StoredImage

_TAIL = 1 / 40
"""Of a step's deadline: `fetch` leaves that much of the stream to `restore`, which is not tried again."""


class RestoreSteps(Relay):
    @cached_property
    def _fillings(self) -> dict[str, Filling]:
        """By keeper."""
        return {}

    @steps.CHECK_GONE.in_agent
    async def check_gone(self, call: Call, nothing: Nothing) -> Presence:
        try:
            await keepers.ask(call.keeper, RENEW, nothing, call.attempt)
        except keepers.KeeperGone as gone:
            return Presence(departure=self.departure(call, gone))
        return Presence(departure=None)

    @steps.CHECK_TARGET.in_agent
    async def check_target(self, call: Call, target: steps.Target) -> steps.TargetChecked:
        self.demand_release(call)
        await self.demand_key(call)
        if call.attempt.visitor_groups is not None:
            self.agent.demand_visitor_may(call.attempt.visitor_groups, target.footprint)
        await asyncio.to_thread(vetting.demand_owner, target.footprint, self.settings.node)
        stays = (folder.stay() for folder in JobFolder.running())
        own = [stay.keeper for stay in stays if stay.job == call.attempt.job]
        if own and target.trial:
            host.demand_spare_room(target.footprint, self.settings.node)
        elif any(keeper != target.replaces for keeper in own):
            raise Refused(f"job {call.attempt.job} is running on {self.settings.node}. Stop it first.")
        leaving = [process for keeper in own for process in (await keepers.census(keeper)).processes]
        pids, run = [process.pid for process in leaving], self.agent.waiting.find(call.keeper)
        caller, env = (run.caller, run.launch.env) if run else (None, {})
        return await asyncio.to_thread(host.check_target, self.settings, target, pids, caller, env)

    @steps.FETCH.in_agent
    async def fetch(self, call: Call, placement: Placement) -> Prepared:
        image, kept = Image.of(call.attempt), False
        stored = await warm.image(self.store, placement.image.tree, call.attempt)
        streamed = image.pages_among(stored.files)
        if not JobFolder.of(call.keeper).path.exists():
            kept = await self._make_ready(placement.image, image, sum(stored.files[n] for n in streamed))
        if all((image.folder / name).exists() for name in streamed):
            streamed = set()
        try:
            await self._bring(call, placement, stored, streamed, kept)
        except HolderGone:
            await self.step(AWAIT_FILL, call, Nothing())
            raise
        if image.fetching.exists():
            await self._vet(call, placement)
        self._expect(call, placement)
        if image.fetching.exists():
            if placement.attended:
                self.agent.waiting.hand_over(call.keeper)
            image.fetching.unlink()
        done = await self.step(steps.FETCH, call, placement)
        warmth = "the image was kept warm" + (", but for its GPU memory" if streamed else "")
        return done.replace(note="; ".join(filter(None, (warmth if kept else "", done.note))))

    async def _vet(self, call: Call, placement: Placement) -> None:
        run, image, node = self.agent.waiting.find(call.keeper), Image.of(call.attempt), self.settings.node
        waiting = run.caller if run else None
        await asyncio.to_thread(vetting.vet, paths.tools(), image, placement.image.footprint, waiting, node)

    async def _make_ready(self, saved: NodeImage, image: Image, streamed_bytes: int) -> bool:
        """Whether the node still had the image."""
        if not (kept := await asyncio.to_thread(warm.take, saved.tree, image)):
            image.create()
            Staging.receive(image.gpu, saved.tree.size - streamed_bytes if saved.footprint.gpu.ranks else 0)
        image.fetching.touch()
        return kept

    async def _bring(
        self, call: Call, placement: Placement, stored: StoredImage, streamed: set[str], kept: bool
    ) -> None:
        """The holders take longest to start, so the little that they need comes first."""
        image, done = Image.of(call.attempt), Counter[str]()
        filling: Filling | None = None
        first = {name for name in stored.files if name.startswith(f"{image.gpu_memory.name}/")}
        # What has never left the node's memory is not read again.
        trusted = [folder.name for folder in (image.gpu, image.gpu_memory) if kept and folder.is_mount()]

        async def download(part: str, names: set[str]) -> None:
            def note(count: int) -> None:
                done[part] = count
                watch()

            if image.fetching.exists():  # a repeat must not undo the keeper's edits
                await stored.download(names, image.folder, note, trusted)

        def watch() -> None:
            progress(done.total() + (filling.done if filling else 0))
            if filling:
                filling.check()
                if placement.attended and image.fetching.exists():
                    self.agent.waiting.run_of(call.keeper)

        async with self.progress() as progress:
            if first:
                await download("first", first - streamed)
                filling = self._filling(call, placement, stored if streamed else None)
            await download("rest", stored.files.keys() - first)
            if filling:
                await filling.near_end(call.attempt.limits.step_seconds * _TAIL, watch)

    def _filling(self, call: Call, placement: Placement, source: StoredImage | None) -> Filling:
        """A repeat joins the one that is under way, and replaces one that has failed."""
        if (filling := self._fillings.get(call.keeper)) and not filling.failed:
            return filling

        def start(feed: Path | None) -> Awaitable[Done]:
            remainder = placement.image.footprint.gpu.bytes
            return self.step(FILL, call, FillOrder(gpu_map=placement.gpu_map, remainder=remainder, feed=feed))

        self._expect(call, placement)
        folder, limits = JobFolder.of(call.keeper).path, call.attempt.limits
        self._fillings[call.keeper] = filling = Filling(start, source, folder, limits.step_seconds)
        # The workflow may end without reaching this node again.
        limit = limits.transfer_seconds * (TRANSFER_TRIES + 1)
        asyncio.get_running_loop().call_later(limit, self._fillings.pop, call.keeper, None)
        return filling

    def _expect(self, call: Call, placement: Placement) -> None:
        run = self.agent.waiting.find(call.keeper)
        attempt = call.attempt
        apart = apart_for(attempt.replica, attempt.job, attempt.operation, placement.image.footprint.replica)
        stay = Stay(
            job=call.attempt.job,
            node=self.place(call),
            keeper=call.keeper,
            user=run.caller.user if run else placement.image.footprint.user,
            size=placement.size,
            index=placement.image.index,
            family=apart.family if apart else None,
        )
        self.agent.expect_restore(stay, call.attempt, placement)

    @steps.DISCARD.in_agent
    async def discard(self, call: Call, _: steps.IdTables) -> Revived:
        """The undo of a whole restore. Claiming the folder keeps a late `fetch` from starting a keeper."""
        if filling := self._fillings.pop(call.keeper, None):
            filling.cancel()
        if not JobFolder.of(call.keeper).claim():
            await self.dismiss(call, steps.Dismissal(reason="killed"))
        await asyncio.to_thread(Image.of(call.attempt).remove)
        return Revived()

    @steps.RESTORE.in_agent
    async def restore(self, call: Call, atlas: Atlas) -> Revived:
        filling = self._fillings.get(call.keeper)
        try:
            revived = await self.with_criu(steps.RESTORE, call, atlas)
        except RanksnapError:
            if filling:
                await filling.raise_own_failure()
            raise
        self._fillings.pop(call.keeper, None)
        return revived

    @steps.READ_IMAGE.in_agent
    async def read_image(self, call: Call, placement: Placement) -> Done:
        """Takes every byte from the store, whatever the node has kept."""
        (image := Image.of(call.attempt)).create()
        stored = await self.store.image(placement.image.tree)
        pages = image.pages_among(stored.files)  # which a rehearsal does not need
        rest = stored.files.keys() - pages
        async with self.progress() as progress:
            await stored.download(rest, image.folder, progress)
            before = sum(stored.files[name] for name in rest)
            await stored.verify(pages, lambda done: progress(before + done))
        await self._vet(call, placement)
        return Done(note=f"{placement.image.tree.size:,} bytes")
