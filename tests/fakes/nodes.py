"""Many nodes in one process, for a scale that no lab has.

Each has its own task queue and folder, and runs the agent's real worker, activities, upload and lease
renewal. What is simulated is the job: its keeper has the real lease, but steps that take no time.
"""

import asyncio
import gc
import os
import resource
import secrets
import socket
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from contextvars import ContextVar
from datetime import UTC, datetime
from functools import cache
from unittest.mock import patch

from ranksnap import paths
from ranksnap.activities.renewal import Renewals
from ranksnap.ledger import Ledger
from ranksnap.model import steps
from ranksnap.model.bandwidth import Samples
from ranksnap.model.cut import CutReport
from ranksnap.model.errors import RanksnapError, StepError
from ranksnap.model.events import NewEvent, NodeJoined
from ranksnap.model.gpu import GpuUse
from ranksnap.model.host import Footprint, Host
from ranksnap.model.job import Member
from ranksnap.model.rdma import DrainReport, RdmaUse
from ranksnap.node.agent import bandwidth, checkpoint_steps, keepers
from ranksnap.node.keeper.lease import Lease
from ranksnap.node.linux import wire
from ranksnap.node.linux.caller import identify
from ranksnap.node.state.image import Image, SavedJob
from ranksnap.node.state.job_folder import JobFolder, Stay
from ranksnap.node.state.keeper_protocol import BY_VERB, Census, Launch, LeaseState, Reply, Request
from ranksnap.settings import Settings
from ranksnap.storage import Store
from ranksnap.temporal.agent import node_worker
from ranksnap.temporal.connection import connect

_node_dir = ContextVar("node_dir")
_PAUSING = ("quiesce", "drain", "cuda_checkpoint", "dump")


class SimulatedKeeper:
    def __init__(self, node):
        self.member = Member(node=node, keeper=secrets.token_hex(8), user="root")
        self.lease = Lease()
        self.asked = Counter()
        self.undone = []
        self.fails = None
        """The step that it fails."""
        self.loses = None
        """The step that it leaves unanswered, once."""
        self.dump_seconds = 0
        self.rdma = RdmaUse()
        self._memory = os.urandom(4096)
        self.lapses = 0
        """How often its lease ran out before any rollback reached it."""

    def tick(self):
        held = self.lease.holding
        self.lease.tick()
        self.lapses += held and not self.lease.holding and "ran out" in self.lease._closed

    async def serve(self, reader, writer):
        try:
            _, size = wire.HEADER.unpack(await reader.readexactly(wire.HEADER.size))
        except asyncio.IncompleteReadError:
            writer.close()  # a renewal that the next step has cancelled
            return
        request = Request.model_validate_json(await reader.readexactly(size))
        self.asked[request.verb] += 1
        if request.verb == self.loses:
            self.loses = None
            await reader.read()
            writer.close()
            return
        if request.verb == "dump":
            await asyncio.sleep(self.dump_seconds)
        try:
            reply = Reply.of(self._answer(request))
        except RanksnapError as error:
            reply = Reply.of(error)
        data = reply.model_dump_json().encode()
        writer.write(wire.HEADER.pack(wire.MESSAGE, len(data)) + data)
        writer.close()

    def _answer(self, request):
        match request.verb:
            case "census":
                return Census()
            case "renew":
                return LeaseState(held=self.lease.renew(request.attempt))
            case "undo":
                self.undo(request.attempt, steps.BY_NAME[request.argument["step"]])
                return steps.Revived(pause_seconds=self.lease.pause_seconds)
        key = f"{request.verb} {request.argument}"
        return self.lease.step(request.attempt, key, lambda: self._step(request))

    def undo(self, attempt, step):
        self.lease.undo(attempt, lambda: self.lease.unwind(step))

    def _step(self, request):
        verb = request.verb
        if verb in _PAUSING:
            self.lease.will_undo(BY_VERB[verb], lambda: self.undone.append(verb))
            self.lease.start_pause()
        if verb == self.fails:
            raise StepError("an injected fault")
        match verb:
            case "preflight":
                host = Host.model_validate(request.argument)
                self._footprint = Footprint(
                    host=host, user="root", gpu=GpuUse(), rdma=self.rdma, memory_bytes=4096
                )
                return steps.Surveyed(footprint=self._footprint)
            case "quiesce":
                return steps.Quiesced(cut=CutReport(), locked=True)
            case "drain":
                return steps.Drained(report=DrainReport())
            case "dump":
                self._dump(Image.of(request.attempt))
            case "resume":
                self.lease.unwind()
                self.lease.finish()
                return steps.Revived(pause_seconds=self.lease.pause_seconds)
        return steps.Done()

    def _dump(self, image):
        image.create()
        (image.criu / "pages-1.img").write_bytes(self._memory)
        image.write(SavedJob(footprint=self._footprint, **_origin()))


@cache
def _origin():
    ours, theirs = socket.socketpair()
    with ours, theirs:
        launch = Launch(job="simulated", size=1, detach=True, argv=["true"], env={}, cwd="/")
        return {"launch": launch, "caller": identify(ours).remote()}


async def _no_traffic(*_):
    return Samples(idle=True)


async def _no_rehearsal(*_):
    return steps.Done(skipped=True, note="the job is simulated")


@asynccontextmanager
async def simulated_job(cluster, job, size, kind=SimulatedKeeper):
    """Gives the keepers of a job that has joined on `size` nodes. The cluster's server must be up."""
    endpoints, store = cluster.services.endpoints, Store(cluster.services.store)
    settings = Settings(temporal=endpoints.temporal, store=cluster.services.store)
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(8))
    client = await connect(settings, store, lazy=False)
    all_keepers = [kind(f"{job}-{number}") for number in range(size)]
    workers = []

    async def run_node(keeper):
        name = keeper.member.node
        _node_dir.set(cluster.home / "nodes" / name)  # which every task of this node inherits
        paths.node_dir().mkdir(parents=True)
        (folder := JobFolder.of(keeper.member.keeper)).claim()
        folder.write_stay(
            Stay(job=job, size=size, **keeper.member.model_dump(include={"node", "keeper", "user"}))
        )
        own = settings.model_copy(update={"node": name})
        workers.append(worker := node_worker(client, own, store, None, Renewals(client)))
        async with await asyncio.start_server(keeper.serve, sock=keepers.listen(folder)):
            await worker.run()

    async def watch_leases():
        while True:
            await asyncio.sleep(1)
            for keeper in all_keepers:
                keeper.tick()

    async with AsyncExitStack() as stack:
        with suppress(PermissionError):  # One thread serves every node, and other labs' services are at -10.
            usual = os.getpriority(os.PRIO_PROCESS, 0)
            os.setpriority(os.PRIO_PROCESS, 0, -10)
            stack.callback(os.setpriority, os.PRIO_PROCESS, 0, usual)
        stack.enter_context(patch.object(paths, "node_dir", _node_dir.get))
        stack.enter_context(patch.object(bandwidth, "sample_traffic", _no_traffic))
        stack.enter_context(patch.object(checkpoint_steps.Stage, "rehearse", _no_rehearsal))
        stack.enter_context(
            patch.object(checkpoint_steps, "saved_footprint", lambda _, i: i.read().footprint)
        )
        nodes = [asyncio.create_task(run_node(keeper)) for keeper in all_keepers]
        stack.callback(asyncio.create_task(watch_leases()).cancel)
        try:
            await _join(endpoints.database, job, [keeper.member for keeper in all_keepers])
            while not (len(workers) == size and all(worker.is_running for worker in workers)):
                for ended in filter(asyncio.Task.done, nodes):
                    ended.result()
                await asyncio.sleep(0.1)
            gc.freeze()  # A real agent does not scan a thousand others' objects.
            stack.callback(gc.unfreeze)
            yield all_keepers
        finally:
            for node in nodes:
                node.cancel()
            await asyncio.gather(*nodes, return_exceptions=True)


async def _join(database, job, members):
    ledger, now = Ledger(database), datetime.now(UTC)
    bodies = (NodeJoined(member=member, size=len(members), program="simulated") for member in members)
    try:
        await ledger.append(
            [
                NewEvent(key=f"{b.member.keeper}/joined", job=job, time=now, actor="root", body=b)
                for b in bodies
            ]
        )
    finally:
        await ledger.close()
