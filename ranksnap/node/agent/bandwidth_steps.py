"""The steps that measure a running job's bandwidth."""

from ranksnap.model import steps
from ranksnap.model.attempt import Call
from ranksnap.model.bandwidth import ProbeAddress
from ranksnap.node.agent import bandwidth, host, keepers
from ranksnap.node.agent.relay import Relay
from ranksnap.node.linux import network_namespace
from ranksnap.node.network import interfaces
from ranksnap.node.state.keeper_protocol import Census


class BandwidthSteps(Relay):
    @steps.SAMPLE_TRAFFIC.in_agent
    async def sample_traffic(self, call: Call, order: steps.WatchOrder) -> steps.Watched:
        job, seconds = await keepers.census(call.keeper), call.attempt.limits.bandwidth_seconds
        traffic = await bandwidth.sample_traffic(job.processes, job.devices, seconds, job.network)
        if not (order.serve_probe and job.processes):
            return steps.Watched(traffic=traffic, probe=None)
        probe = await bandwidth.open_probe(self._address(job), job.devices, job.network)
        return steps.Watched(traffic=traffic, probe=probe)

    @steps.PROBE.in_agent
    async def probe(self, call: Call, peer: ProbeAddress) -> steps.Probed:
        job, seconds = await keepers.census(call.keeper), call.attempt.limits.bandwidth_seconds
        there, back = await bandwidth.run_both_ways(
            peer, self._address(job), job.devices, seconds, job.network
        )
        return steps.Probed(samples=there, back=back)

    def _address(self, job: Census) -> str:
        """A pod's traffic goes its own way, which is the one to measure."""
        with network_namespace.beside(job.network):
            return interfaces.main_address() if job.network else host.own_address(self.settings)
