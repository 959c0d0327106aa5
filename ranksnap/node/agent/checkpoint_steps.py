"""The agent's part in a checkpoint: all that needs the store, or must outlast the keeper."""

import asyncio
import tempfile
from functools import cached_property
from pathlib import Path

from ranksnap import paths
from ranksnap.model import steps
from ranksnap.model.attempt import Call
from ranksnap.model.errors import RankLost, RanksnapError, Refused
from ranksnap.model.manifest import NodeImage, Tree
from ranksnap.model.step import A, Step
from ranksnap.model.steps import Done, IdTables, Nothing, Revived
from ranksnap.node.agent import host, keepers, warm
from ranksnap.node.agent.criu_logs import criu_log_kept
from ranksnap.node.agent.footprint import saved_footprint
from ranksnap.node.agent.relay import Relay
from ranksnap.node.agent.stage import Stage
from ranksnap.node.gpu.saving import await_whole
from ranksnap.node.state.image import Image
from ranksnap.node.state.job_folder import JobFolder
from ranksnap.node.state.keeper_protocol import CONFIRM, INSPECT

_MOST_SEARCHERS = 32
"""If every node of a larger job listed the store's images, the work would grow as the square of its size."""
_KNOWS_OF_LOSS = 2
"""The first protocol whose servers read `Revived.lost`. An earlier one would report success."""


class CheckpointSteps(Relay):
    @cached_property
    def _stage(self) -> Stage:
        return Stage()

    @steps.PREFLIGHT.in_agent
    async def preflight(self, call: Call, _: Nothing) -> steps.Surveyed:
        self.demand_release(call)
        await self.demand_key(call)
        await asyncio.to_thread(warm.expire)
        here = await asyncio.to_thread(host.describe, self.settings)
        surveyed = await self.step(INSPECT, call, here)
        if call.attempt.includes and not surveyed.footprint.owner:
            raise Refused(
                f"job {call.attempt.job} was started on {here.node} by an older release, which would ignore "
                "--include. Checkpoint it without that, and restore it."
            )
        found, folder = surveyed.footprint, JobFolder.of(call.keeper)
        size, again = found.image_bytes + found.gpu.owned_bytes, bool(folder.last_image())
        tight = await self.store.demand_room(here.node, size, nodes=folder.stay().size, again=again)
        return surveyed.replace(rehearses=True, encrypts=True, warnings=surveyed.warnings + tight)

    @steps.DUMP.in_agent
    async def dump(self, call: Call, nothing: Nothing) -> Done:
        pool = Image.of(call.attempt).pool
        if not call.attempt.files_only:
            await asyncio.to_thread(pool.offer)
        try:
            done = await self.with_criu(steps.DUMP, call, nothing)
        except RanksnapError:
            await asyncio.to_thread(pool.free_if_unused)
            raise
        await asyncio.to_thread(pool.free_if_unused)  # an older keeper could not remove its image otherwise
        return done

    @steps.REREGISTER.in_agent
    async def reregister(self, call: Call, nothing: Nothing) -> Revived:
        return await self._revive(steps.REREGISTER, call, nothing)

    @steps.RESUME.in_agent
    async def resume(self, call: Call, tables: IdTables) -> Revived:
        return await self._revive(steps.RESUME, call, tables)

    async def _revive(self, step: Step[A, Revived], call: Call, argument: A) -> Revived:
        try:
            return await self.step(step, call, argument)
        except RankLost as error:
            server = call.attempt.limits.server
            if not (server and server.protocol >= _KNOWS_OF_LOSS and _dump_counts(call)):
                raise
            return Revived(lost=True, note=str(error))

    @steps.UPLOAD.in_agent
    async def upload(self, call: Call, order: steps.UploadOrder) -> steps.Uploaded:
        attempt, image, node = call.attempt, Image.of(call.attempt), self.place(call)
        if order.paused:
            await self._demand_lease(call)
        if image.read().has_gpu_memory:
            await asyncio.to_thread(await_whole, image.gpu_memory)
        footprint = await asyncio.to_thread(saved_footprint, paths.tools(), image)
        await asyncio.to_thread(image.pool.empty)
        stay = (folder := JobFolder.of(call.keeper)).stay()
        like = folder.last_image() if stay.size > _MOST_SEARCHERS else None
        pages = image.pages_among(str(file.relative_to(image.folder)) for file in image.gpu_memory.glob("*"))
        async with self.progress() as progress:
            tree = await self.store.upload(
                attempt.operation,
                image.folder,
                progress,
                job=attempt.job,
                node=node,
                like=like,
                streamed=pages,
            )
        if order.paused:
            await self._demand_lease(call)
        note = f"{tree.stored_bytes:,} of {tree.size:,} bytes were new"
        saved = NodeImage(node=node, tree=tree, footprint=footprint, index=stay.index)
        return steps.Uploaded(image=saved, closing=image.read().closing, note=note)

    @steps.DROP_IMAGE.in_agent
    async def drop_image(self, call: Call, _: IdTables) -> Revived:
        await asyncio.to_thread(Image.of(call.attempt).remove)
        return Revived()

    @steps.REHEARSE.in_agent
    async def rehearse(self, call: Call, order: steps.Rehearsal) -> Done:
        await asyncio.to_thread(Image.of(call.attempt).pool.empty)
        # It has as long as a real restore. To end ahead of its own deadline keeps it from being repeated.
        seconds = min(call.attempt.limits.step_seconds, call.attempt.limits.transfer_seconds * 0.6)
        with tempfile.NamedTemporaryFile(dir=paths.node_dir(), prefix="rehearsal-", suffix=".log") as file:
            log, operation = Path(file.name), call.attempt.operation
            async with criu_log_kept(self.store, log, operation, self.place(call), steps.REHEARSE):
                done = await self._stage.rehearse(Image.of(call.attempt), order.placement, log, seconds)
        if order.paused:
            await self._demand_lease(call)
        return done

    async def _demand_lease(self, call: Call) -> None:
        try:
            await self.step(CONFIRM, call, Nothing())
        except RankLost:
            if not _dump_counts(call):
                raise

    @steps.STOP.in_agent
    async def stop(self, call: Call, dismissal: steps.Dismissal) -> steps.Presence:
        return await self.dismiss(call, dismissal)

    @steps.RETIRE_IMAGE.in_agent
    async def retire_image(self, call: Call, tree: Tree) -> Done:
        """After a checkpoint or a restore that has succeeded."""
        image = Image.of(call.attempt)
        JobFolder.of(call.keeper).write_last_image(tree)
        if self.settings.keep_warm_seconds:
            await asyncio.to_thread(warm.keep, image, tree)
        await asyncio.to_thread(image.remove)
        return Done()

    @steps.EXCHANGE_KEYS.in_agent
    async def exchange_keys(self, call: Call, order: steps.KeyRound) -> steps.KeyStanding:
        try:
            return await keepers.ask(call.keeper, steps.EXCHANGE_KEYS, order)
        except keepers.KeeperGone:
            return steps.KeyStanding()


def _dump_counts(call: Call) -> bool:
    return JobFolder.of(call.keeper).passed_barrier(call.attempt)
