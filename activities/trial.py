"""What a node does for `doctor --trial`."""

import asyncio

from ranksnap.activities.durable import durable
from ranksnap.activities.errands import facts_of
from ranksnap.model.trial import RankAnswer, TrialNode, TrialOrders, TrialStart
from ranksnap.node.agent import host
from ranksnap.node.agent.agent import Agent
from ranksnap.node.agent.trials import Trials
from ranksnap.settings import Settings


class TrialErrands:
    def __init__(self, settings: Settings, agent: Agent) -> None:
        self._settings = settings
        self._trials = Trials(settings, agent)

    @durable
    async def survey_for_trial(self, gpu_mib: int) -> TrialNode:
        self._trials.demand_allowed()
        here = await asyncio.to_thread(host.describe, self._settings, gpus=True)
        obstacles = {gpu.uuid: "; ".join(here.gpu.problems) for gpu in here.gpu.gpus}
        if here.gpu.capture:
            obstacles = await asyncio.to_thread(self._trials.obstacles, gpu_mib)
        facts = facts_of(here)
        return TrialNode(
            node=here.node, facts=facts, address=here.address, ports=here.rdma, obstacles=obstacles
        )

    @durable
    async def start_trial(self, start: TrialStart) -> None:
        await self._trials.start(start)

    @durable
    async def tell_trial(self, orders: TrialOrders) -> list[RankAnswer]:
        return await self._trials.tell(orders)

    @durable
    async def end_plain_trial(self, start: TrialStart) -> None:
        await self._trials.end_plain(start.name)
