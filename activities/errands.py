"""What a node does outside any operation."""

import asyncio
import hashlib

from ranksnap import release
from ranksnap.activities.durable import durable
from ranksnap.model.errors import NotFound, Refused, StepError, Unavailable
from ranksnap.model.host import Host
from ranksnap.model.nodes import LaunchOrder, LogOrder, NodeFacts
from ranksnap.model.recovery import Roll, RollCall
from ranksnap.node.agent import host, roll
from ranksnap.node.agent.agent import Agent
from ranksnap.node.sandbox.streams import read_log
from ranksnap.node.state.job_folder import KEPT_DAYS, JobFolder
from ranksnap.node.state.keeper_protocol import RemoteLaunch
from ranksnap.node.state.log_tail import read_since
from ranksnap.settings import Settings
from ranksnap.storage import Store

_STORE_SECONDS = 2.0


def facts_of(here: Host) -> NodeFacts:
    return NodeFacts(
        release=release.RUNNING,
        machine=here.machine,
        kernel=here.kernel,
        criu=here.criu,
        gpu=here.gpu,
        rdma=tuple(dict.fromkeys(device.name for device in here.rdma)),
    )


class Errands:
    def __init__(self, settings: Settings, store: Store, agent: Agent) -> None:
        self._settings = settings
        self._store = store
        self._agent = agent

    @durable
    async def describe_node(self) -> NodeFacts:
        facts = facts_of(await asyncio.to_thread(host.describe, self._settings, gpus=True))
        try:
            held, _ = await asyncio.wait_for(self._store.keys.standing(), _STORE_SECONDS)
        except (Refused, StepError) as error:
            return facts.replace(key_problem=str(error))
        except (Unavailable, TimeoutError):
            return facts
        return facts.replace(newest_key=held[-1] if held else None)

    @durable
    async def answer_roll(self, call: RollCall) -> Roll:
        return await asyncio.to_thread(roll.answer, call)

    @durable
    async def export_log(self, order: LogOrder) -> None:
        folder = JobFolder.of(order.keeper)
        if not folder.path.exists():
            raise NotFound(
                f"the node no longer has this log. It keeps one for {KEPT_DAYS} days after its end."
            )
        if order.after is None:
            data = await asyncio.to_thread(read_log, folder.log)
        else:
            growing = not folder.departure()
            data = order.pack(*await asyncio.to_thread(read_since, folder.log, order.after, growing=growing))
        await self._store.put_blob(order.blob, data)

    @durable
    async def launch(self, order: LaunchOrder) -> None:
        data = await self._store.get_blob(order.blob)
        if hashlib.sha256(data).hexdigest() != order.sha256:
            raise StepError("the command was altered in the store")
        await self._agent.launch_for(RemoteLaunch.model_validate_json(data))
